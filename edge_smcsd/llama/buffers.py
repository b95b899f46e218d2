"""llama.cpp's special buffers. Each takes some weights from the CPU's plain buffer, for kernels of its own."""

import ctypes
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_void_p
from typing import Any

from . import runtime

# As the buffer types name themselves.
PLAIN = "CPU"
REPACK = "CPU_REPACK"
OURS = "CPU_FEW_ROWS"


def _offered() -> Any:
    """The array from which a loading model takes its buffer types, best first. A null ends it."""
    list_extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)
    return list_extras(runtime.offered("CPU", "ggml_backend_dev_get_extra_bufts"))(None)


def _listed(array: Any) -> list[int]:
    return list(itertools.takewhile(bool, array))


def _name(kind: int) -> str:
    return str(runtime.function("ggml_backend_buft_name", c_char_p, c_void_p)(kind).decode())


def special() -> dict[str, int]:
    """llama.cpp's own, by name, in its order of preference."""
    with runtime.loading:
        return {_name(kind): kind for kind in _listed(_offered()) if _name(kind) != OURS}


@contextmanager
def avoiding(names: Collection[str]) -> Iterator[None]:
    """Models that load meanwhile put no weight into these. llama.cpp's own switch would take ours away too."""

    def offer(kinds: list[int]) -> None:
        for place, kind in enumerate([*kinds, None]):
            array[place] = kind

    with runtime.loading:
        array = _offered()
        usual = _listed(array)
        offer([kind for kind in usual if _name(kind) not in names])
        try:
            yield
        finally:
            offer(usual)


def described(name: str) -> str:
    """What a message calls one."""
    return f"llama.cpp's {name.removeprefix('CPU_')} kernels"
