"""A compiled library of our kernels, plugged into llama.cpp."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .. import runtime  # noqa: F401 (the library links against llama.cpp's, which must be loaded first)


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
        self._library.few_rows_accept.argtypes = (ctypes.c_bool, ctypes.c_bool)
        self._library.few_rows_cut.argtypes = (ctypes.c_int64, ctypes.c_int64)
        self._library.few_rows_count.restype = ctypes.c_int64
        self.buffer_type: int = self._library.few_rows_install()

    @contextmanager
    def accepting(self, release_file: bool = False) -> Iterator[None]:
        """Weights and KV caches that this thread makes meanwhile run on our kernels, and no others do.

        `release_file` drops each weight's source pages once it is repacked, so they must be a file's mapping.
        """
        self._library.few_rows_accept(True, release_file)
        try:
            yield
        finally:
            self._library.few_rows_accept(False, False)

    @contextmanager
    def cutting(self, vocabulary: int, short_list: int) -> Iterator[None]:
        """Output layers of this size score only their first tokens meanwhile, in the whole process."""
        self._library.few_rows_cut(vocabulary, short_list)
        try:
            yield
        finally:
            self._library.few_rows_cut(0, 0)

    def counts(self) -> Counts:
        return Counts(*map(self._library.few_rows_count, range(len(Counts._fields))))
