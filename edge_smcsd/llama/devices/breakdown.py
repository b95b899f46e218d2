"""llama.cpp's own account of a context's memory. Only C++ can read it, so our builds add a function that does."""

import ctypes
from ctypes import c_size_t, c_void_p
from typing import Any, NamedTuple

from .. import runtime

MOST_BUFFER_TYPES = 256


class Usage(NamedTuple):
    """Bytes in one kind of memory."""

    on_gpu: bool
    weights: int = 0
    caches: int = 0
    scratch: int = 0


class _Entry(ctypes.Structure):
    """As `Usage` in scripts/setup/accounting.cpp."""

    _fields_ = (("buffer_type", c_void_p), ("weights", c_size_t), ("caches", c_size_t), ("scratch", c_size_t))


def through_shim(context: Any) -> list[Usage] | None:
    """None unless our scripts built the binding."""
    try:
        list_entries = runtime.function("edge_smcsd_memory_breakdown", c_size_t, c_void_p, c_void_p, c_size_t)
    except AttributeError:
        return None
    entries = (_Entry * MOST_BUFFER_TYPES)()
    return [
        Usage(runtime.on_gpu(entry.buffer_type), weights=entry.weights, caches=entry.caches, scratch=entry.scratch)
        for entry in entries[: list_entries(context, entries, MOST_BUFFER_TYPES)]
    ]
