"""A compiled library of our kernels, plugged into llama.cpp."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import runtime

# Our classes stand in for llama.cpp's, which takes the C++ ABI of GCC and clang. This name is of that ABI.
_EXTRA_BUFFER_TYPES = "_Z39ggml_backend_cpu_get_extra_buffer_typesv"


def can_plug_in() -> bool:
    """Not into a llama.cpp that MSVC built."""
    return all(hasattr(runtime.cpu_library(), name) for name in (_EXTRA_BUFFER_TYPES, "ggml_barrier"))


def _host() -> ctypes.Array[ctypes.c_void_p]:
    """As `Host` in interface.h."""
    library = runtime.cpu_library()
    barrier = ctypes.cast(library.ggml_barrier, ctypes.c_void_p)
    extra_buffer_types = ctypes.cast(library[_EXTRA_BUFFER_TYPES], ctypes.c_void_p)
    registry = runtime.registry("CPU")
    device_at = runtime.function("ggml_backend_reg_dev_get", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    device = device_at(registry, 0)
    return (ctypes.c_void_p * 5)(barrier, extra_buffer_types, registry, device, runtime.plain_buffer_type())


class Operation(IntEnum):
    """As in plugin.cpp."""

    PRODUCTS = 0
    EXPERT_PRODUCTS = 1
    ATTENTION = 2
    RECURRENCE = 3


class Counts(NamedTuple):
    """Operations that have run on our kernels, in the whole process."""

    products: int
    expert_products: int
    attentions: int
    recurrences: int


class Plugin:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.few_rows_install.restype = ctypes.c_void_p
        self._library.few_rows_accept.argtypes = (ctypes.c_bool, ctypes.c_bool, ctypes.c_int)
        self._library.few_rows_cut.argtypes = (ctypes.c_int64, ctypes.c_int64)
        self._library.few_rows_count.restype = ctypes.c_int64
        self._library.few_rows_read.argtypes = (ctypes.c_void_p, ctypes.c_int64)
        self._library.few_rows_multiply.argtypes = (ctypes.c_int64,)
        self.buffer_type: int = self._library.few_rows_install(_host())

    def refuse(self, operation: Operation, kind: str) -> None:
        """Leave this operation to llama.cpp for weights or caches of this format. Call it before any model loads."""
        self._library.few_rows_refuse(operation, getattr(runtime.api, f"GGML_TYPE_{kind}"))

    @contextmanager
    def accepting(self, release_file: bool = False, threads: int = 1) -> Iterator[None]:
        """Weights, KV caches and encoders that this thread makes meanwhile run on our kernels, and no others do.

        `release_file` drops each weight's source pages once it is repacked, so they must be a file's mapping.
        """
        self._library.few_rows_accept(True, release_file, threads)
        try:
            yield
        finally:
            self._library.few_rows_accept(False, False, 1)

    @contextmanager
    def cutting(self, vocabulary: int, short_list: int) -> Iterator[None]:
        """Output layers of this size score only their first tokens meanwhile, in the whole process."""
        self._library.few_rows_cut(vocabulary, short_list)
        try:
            yield
        finally:
            self._library.few_rows_cut(0, 0)

    def counts(self) -> Counts:
        return Counts(*map(self._library.few_rows_count, Operation))

    def read(self, memory: np.ndarray) -> None:
        """As fast as one thread can, for timing. Its size is a multiple of 4096."""
        self._library.few_rows_read(memory.ctypes.data, memory.nbytes)

    def multiply(self, count: int) -> None:
        """Do so many multiply-adds as fast as one thread can, for timing."""
        self._library.few_rows_multiply(count)
