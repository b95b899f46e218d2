"""Native libraries: their names, and where their functions are found."""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_LONGEST_PATH = 32_768  # characters

if sys.platform == "win32":
    from ctypes import wintypes

    SUFFIX = ".dll"
    _BY_ADDRESS = 4
    _UNCHANGED_COUNT = 2

    def with_dependencies(library: Path, names: Sequence[str]) -> list[ctypes.CDLL]:
        """A loaded library, and these beside it: Windows does not search a library's dependencies for a function."""
        beside = (library.with_name(f"{name}.dll") for name in names)
        return [ctypes.CDLL(str(path)) for path in (library, *beside) if path.exists()]

    def holder_of(address: int) -> ctypes.CDLL:
        """The loaded library in which this address lies."""
        kernel = ctypes.WinDLL("kernel32")
        module = wintypes.HMODULE()
        kernel.GetModuleHandleExW(_BY_ADDRESS | _UNCHANGED_COUNT, ctypes.c_void_p(address), ctypes.byref(module))
        path = ctypes.create_unicode_buffer(_LONGEST_PATH)
        kernel.GetModuleFileNameW(module, path, len(path))
        return ctypes.CDLL(path.value)

else:
    SUFFIX = ".so"

    def with_dependencies(library: Path, names: Sequence[str]) -> list[ctypes.CDLL]:
        """Its handle finds their functions too. Opening them by name could load second copies."""
        return [ctypes.CDLL(str(library))]

    def holder_of(address: int) -> ctypes.CDLL:
        """The loaded library in which this address lies."""
        found = (ctypes.c_char_p * 4)()  # a Dl_info, which begins with the path
        ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
        return ctypes.CDLL(os.fsdecode(found[0] or b""))


def all_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.dll" if sys.platform == "win32" else "lib*"))
