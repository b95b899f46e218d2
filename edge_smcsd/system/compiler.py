"""The C++ compiler with which a library is built for this system."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from . import shell


def zig() -> str | None:
    """Of the ziglang package, which holds clang and libc++, and the headers of Windows and macOS."""
    package = find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    return str(Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig"))


def for_windows() -> list[str] | None:
    """As in scripts/setup/windows.cmake. Another may bring another C runtime than llama.cpp's, with its own heap."""
    program = zig()
    return [program, "c++", "-target", "x86_64-windows-gnu", "-g0"] if program else None


def find() -> list[str] | None:
    if os.environ.get("CXX"):
        candidates = [shell.split(os.environ["CXX"])]
    elif sys.platform == "win32":
        return for_windows()
    else:
        candidates = [["c++"], ["g++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), None)
