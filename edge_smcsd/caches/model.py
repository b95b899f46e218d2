"""What the engine needs from a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

MAX_PARTICLES = 64
CACHED_CONVERSATIONS = 8
SLOTS = MAX_PARTICLES + CACHED_CONVERSATIONS + 8  # llama.cpp's sequence ids; the last few carry padding rows
MAX_ROWS = 1024


class Row(NamedTuple):
    """One token of a batch. All its sequences must hold the same cells before it."""

    token: int
    position: int
    sequences: list[int]
    wants_logits: bool


class CacheFull(Exception):
    """The batch found no room, and the cache is unchanged."""


class Model(Protocol):
    """A model with one pool of KV cells, shared by `SLOTS` sequences."""

    window: int  # positions that one sequence may use
    cells: int

    def run(self, rows: Sequence[Row]) -> np.ndarray:
        """The logits of the rows that want them, valid until the next call. Parents come before children."""

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        """Tag the source's cells in [start, stop) with the destination too."""

    def trim(self, sequence: int, start: int) -> None:
        """Drop the sequence's cells from `start` on."""
