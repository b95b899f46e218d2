"""What the engine needs from a model."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

MAX_PARTICLES = 64
CACHED_CONVERSATIONS = 8
RECURRENT_CONVERSATIONS = 2  # each holds a whole state
PADDING_SLOTS = 8
SLOTS = MAX_PARTICLES + CACHED_CONVERSATIONS + PADDING_SLOTS  # llama.cpp's sequence ids
MAX_ROWS = 1024


class Embedded(NamedTuple):
    """A piece of a picture or a sound, as a model reads it."""

    rows: np.ndarray  # (count, width) float32
    planes: np.ndarray  # (4, count): the rows' positions. M-RoPE uses all four, and any other model the first
    causal: bool  # or else its rows all attend to each other


class Row(NamedTuple):
    """One token of a batch. All its sequences must hold the same cells before it."""

    token: int
    position: int
    sequences: list[int]
    wants_logits: bool
    state: np.ndarray | None = None  # what a draft head reads beside the token: a hidden state of the target's
    guessed: bool = False  # the state is the head's own guess at that
    short: bool = False  # only the logits of the model's short list are needed
    piece: Callable[[], Embedded] | None = None  # on the first row of one, which then is the whole batch


class BatchShape(NamedTuple):
    """llama.cpp keeps a batch's graph for the next one only if these stay the same."""

    rows: int
    slots: int  # distinct sequence ids


Meanwhile = Callable[[], None]  # work for the host while a device computes. It must leave the model's logits alone


def nothing() -> None:
    pass


class CacheFull(Exception):
    """The batch found no room, and the cache is unchanged."""


class Interrupted(Exception):
    """The batch's reply was cancelled while its piece was being encoded, and the cache is unchanged."""


class Model(Protocol):
    """A model with one pool of KV cells, shared by all its sequences."""

    window: int  # positions that one sequence may use
    cells: int
    slots: int = SLOTS
    most_outputs: int = MAX_ROWS  # rows of a batch that may want logits
    short_list: int = 0  # if it is cheaper to score only its first tokens, which are the frequent ones: how many
    states: np.ndarray | None = None  # if a draft head reads them: the hidden state after each row of the last batch

    def joins(self, rows: Sequence[Row]) -> bool:
        """Whether these rows of several replies should be one batch."""
        if any(row.piece for row in rows):
            return False
        return len(rows) <= MAX_ROWS and sum(row.wants_logits for row in rows) <= self.most_outputs

    def run(self, rows: Sequence[Row], meanwhile: Meanwhile = nothing) -> np.ndarray:
        """The logits of the rows that want them, valid until the next call. Parents come before children.

        `meanwhile` is called between submitting the batch and collecting it.
        """

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        """Tag the source's cells at the positions [start, stop) with the destination too."""

    def trim(self, sequence: int, start: int) -> None:
        """Drop the sequence's cells from the position `start` on."""

    def export(self, sequence: int) -> np.ndarray:
        """All that it holds, as bytes."""
        raise NotImplementedError

    def adopt(self, sequence: int, data: np.ndarray) -> bool:
        """Fill an empty sequence from an export, if there is room."""
        raise NotImplementedError


Checkpoint = np.ndarray  # a recurrent state, as bytes


@runtime_checkable
class Recurrent(Model, Protocol):
    """It also sums each sequence up in a state, which can only be dropped whole. Sequences share no row's work."""

    rollback: int  # rows that it can take back; 0 if its architecture cannot

    def can_rewind(self, lengths: Collection[int]) -> bool:
        """Whether chains of these lengths can be rewound after their batch."""

    def rewind(self, sequence: int, length: int) -> bool:
        """Go back to a length that the sequence passed through in the last batch, if that can still be done."""

    def fork(self, source: int, destination: int) -> None:
        """Make an empty sequence the equal of another."""

    def save(self, sequence: int) -> Checkpoint: ...

    def restore(self, sequence: int, checkpoint: Checkpoint, length: int) -> bool:
        """Go back to a checkpoint of its first `length` tokens. If that fails, the sequence is left empty."""
