"""llama.cpp's batch, over arrays of our own."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..caches.model import MAX_ROWS, Embedded, Row
from .runtime import api

POSITION_PLANES = 4  # M-RoPE, for rows without tokens: time, height, width, and one unused


def floats(pointer: Any, rows: int, width: int) -> np.ndarray:
    """llama.cpp's own memory, valid until the context's next batch."""
    return _floats_at(ctypes.addressof(pointer.contents), rows, width)


@functools.lru_cache(maxsize=256)
def _floats_at(start: int, rows: int, width: int) -> np.ndarray:
    """A view holds no more than these three numbers, and is slow to make."""
    memory = (ctypes.c_float * (rows * width)).from_address(start)
    return np.frombuffer(memoryview(memory), np.float32).reshape(rows, width)


def address(data: np.ndarray) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


class Batch:
    def __init__(self, ids: int, vocabulary_size: int, most_rows: int = MAX_ROWS) -> None:
        """`ids` is the most sequence ids that one row may have."""
        self._vocabulary_size = vocabulary_size
        # A few items go into these faster than into NumPy's.
        self._tokens = (ctypes.c_int32 * most_rows)()
        self._positions: Any = (ctypes.c_int32 * (POSITION_PLANES * most_rows))()
        self._wanted = (ctypes.c_int8 * most_rows)()
        self._id_counts = (ctypes.c_int32 * most_rows)()
        self._ids: list[Any] = [(ctypes.c_int32 * ids)() for _ in range(most_rows)]
        self._id_pointers = (ctypes.POINTER(ctypes.c_int32) * most_rows)(*self._ids)
        self._batch = api.llama_batch(
            pos=self._positions, n_seq_id=self._id_counts, seq_id=self._id_pointers, logits=self._wanted
        )

    def of_texts(self, texts: Sequence[Sequence[int]], vectors: np.ndarray | None = None) -> Any:
        """Each from its start, as a sequence of its own, with an output at every row. `vectors` replace the tokens."""
        rows = [
            Row(token, position, [sequence], wants_logits=True)
            for sequence, text in enumerate(texts)
            for position, token in enumerate(text)
        ]
        return self.of(rows, list, vectors, tokens=vectors is None)

    def of(
        self,
        rows: Sequence[Row],
        ids_of: Callable[[Sequence[int]], Sequence[int]],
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
            self._ids[i][: len(ids)] = ids
        count = len(rows)
        if not tokens:
            planes = self._positions[:count] * (POSITION_PLANES - 1) + [0] * count
            self._positions[: len(planes)] = planes
        self._batch.n_tokens = count
        self._batch.token = self._tokens if tokens else None
        self._batch.embd = None if states is None else states.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        return self._batch

    def of_piece(self, rows: Sequence[Row], ids_of: Callable[[Sequence[int]], Sequence[int]], piece: Embedded) -> Any:
        batch = self.of(rows, ids_of, piece.rows, tokens=False)
        self._positions[: piece.planes.size] = piece.planes.ravel().tolist()
        return batch
