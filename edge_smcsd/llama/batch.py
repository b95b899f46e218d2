"""llama.cpp's batch, over arrays of our own."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..caches.model import MAX_ROWS, Row
from .runtime import api

POSITION_PLANES = 4  # M-RoPE, for rows without tokens: time, height, width, and one unused


def floats(pointer: Any, rows: int, width: int) -> np.ndarray:
    """llama.cpp's own memory, valid until the context's next batch."""
    memory = (ctypes.c_float * (rows * width)).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(memory), np.float32).reshape(rows, width)


def address(data: np.ndarray) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


class Batch:
    def __init__(self, ids: int, vocabulary_size: int, most_rows: int = MAX_ROWS) -> None:
        """`ids` is the most sequence ids that one row may have."""
        self._vocabulary_size = vocabulary_size
        self._tokens = np.zeros(most_rows, np.int32)
        self._positions = np.zeros(POSITION_PLANES * most_rows, np.int32)
        self._wanted = np.zeros(most_rows, np.int8)
        self._id_counts = np.zeros(most_rows, np.int32)
        self._ids = np.zeros((most_rows, ids), np.int32)
        # llama.cpp takes a pointer to each row's ids.
        self._id_pointers = self._ids.ctypes.data + self._ids.strides[0] * np.arange(most_rows, dtype=np.uintp)
        self._batch = api.llama_batch()
        self._point(pos=self._positions, n_seq_id=self._id_counts, seq_id=self._id_pointers, logits=self._wanted)

    def _point(self, **arrays: np.ndarray | None) -> None:
        for name, array in arrays.items():
            start = 0 if array is None else array.ctypes.data
            pointer_type = type(getattr(self._batch, name))
            setattr(self._batch, name, ctypes.cast(start, pointer_type))

    def of_texts(self, texts: Sequence[Sequence[int]]) -> Any:
        """Each from its start, as a sequence of its own, with an output at every row."""
        lengths = list(map(len, texts))
        rows = sum(lengths)
        self._tokens[:rows] = np.concatenate(texts)
        self._positions[:rows] = np.concatenate([np.arange(length) for length in lengths])
        self._ids[:rows, 0] = np.repeat(range(len(texts)), lengths)
        self._id_counts[:rows] = 1
        self._wanted[:rows] = True
        self._batch.n_tokens = rows
        self._point(token=self._tokens)
        return self._batch

    def of(
        self,
        rows: Sequence[Row],
        ids_of: Callable[[Sequence[int]], list[int]],
        states: np.ndarray | None = None,
        tokens: bool = True,
    ) -> Any:
        """`states` has a contiguous float32 row for each, and must outlive the batch's use."""
        for i, row in enumerate(rows):
            ids = ids_of(row.sequences)
            # A draft may lack the target's last few tokens; it guesses on without them.
            self._tokens[i] = row.token if row.token < self._vocabulary_size else 0
            self._positions[i] = row.position
            self._wanted[i] = row.wants_logits
            self._id_counts[i] = len(ids)
            self._ids[i, : len(ids)] = ids
        if not tokens:
            planes = self._positions[: POSITION_PLANES * len(rows)].reshape(POSITION_PLANES, -1)
            planes[1:-1] = planes[0]
            planes[-1] = 0
        self._batch.n_tokens = len(rows)
        self._point(token=self._tokens if tokens else None, embd=states)
        return self._batch
