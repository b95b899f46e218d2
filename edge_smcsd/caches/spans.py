"""Pictures and sounds in a prompt. An encoder makes their rows a piece at a time, such as a tile.

In place of a token, each row has an id that is hashed from the content. So prefixes are compared as ever, and two
pictures share no cell. A piece is read, shared and dropped only whole: its rows may attend to each other, and under
M-RoPE they all have one position, by which llama.cpp could not tell them apart.
"""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from .model import Embedded

# The bits of an id.
_IS_ROW = 1 << 30  # which lifts it above any vocabulary
_GOES_ON = 1 << 29  # its piece has a further row
_STALLS = 1 << 28  # it takes a cell but no position. Such rows come first in their piece
_HASH = _STALLS - 1


@dataclass
class Viewer:
    """One reply, as an encoder sees it."""

    cache: bool = True
    cancelled: threading.Event = field(default_factory=threading.Event)
    encoded_rows: int = 0
    rows_under_way: int = 0  # the share of a piece that is done, for showing progress


class Piece(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def positions(self) -> int:
        """Those that it takes up."""

    def embedded(self, viewer: Viewer, position: int) -> Embedded:
        """It is encoded now, unless it has been before. Raises `Interrupted` if the viewer is cancelled meanwhile."""


class Span(NamedTuple):
    """One picture or sound, with the tokens that frame it."""

    tokens: list[int]
    pieces: Mapping[int, Piece]  # by the place of their first row among those


def ids_of(piece: Piece, content: str) -> list[int]:
    hashed = hashlib.shake_256(content.encode()).digest(4 * piece.rows)
    ids = np.frombuffer(hashed, "<i4") & _HASH | _IS_ROW
    ids[:-1] |= _GOES_ON
    ids[: piece.rows - piece.positions] |= _STALLS
    return list(ids.tolist())


def is_row(token: int) -> bool:
    return token >= _IS_ROW


def goes_on(token: int) -> bool:
    """Whether a text that ended with this would end within a piece."""
    return token >= _IS_ROW | _GOES_ON


def whole_length(tokens: np.ndarray, length: int) -> int:
    """The most of the first `length` tokens that ends within no piece."""
    if length == 0 or not goes_on(tokens[length - 1]):
        return length
    ends = np.flatnonzero(tokens[:length] < _IS_ROW | _GOES_ON)
    return int(ends[-1]) + 1 if len(ends) else 0


def cuts(tokens: np.ndarray, stride: int) -> list[int]:
    """The lengths that are multiples of `stride` and lie within no piece, and those at a piece's edges."""
    lengths = np.arange(1, len(tokens) + 1)
    rows = tokens >= _IS_ROW
    at_an_edge = rows | np.roll(rows, -1) & (lengths < len(tokens))
    is_whole = tokens < _IS_ROW | _GOES_ON
    return list(lengths[is_whole & (at_an_edge | (lengths % stride == 0))].tolist())


def positions_by_length(tokens: np.ndarray) -> list[int]:
    """The positions that the first 0, 1, 2 … tokens take up."""
    stalls = (tokens >= _IS_ROW) & (tokens & _STALLS != 0)
    return [0, *np.cumsum(~stalls).tolist()]


class Media:
    """All of one prompt's."""

    def __init__(self, spans: Sequence[tuple[int, Span]] = ()) -> None:
        """Each with the place at which it starts, in order."""
        self.extents = tuple(range(start, start + len(span.tokens)) for start, span in spans)
        self.pieces = {start + offset: piece for start, span in spans for offset, piece in span.pieces.items()}
        stalled = (range(start, start + piece.rows - piece.positions) for start, piece in self.pieces.items())
        self.stalled = tuple(filter(None, stalled))

    def __bool__(self) -> bool:
        return bool(self.extents)

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces.values())

    def stride(self, place: int, most: int) -> int:
        """The rows to read at once from here: a whole piece, or at most so many tokens before the next."""
        if place in self.pieces:
            return self.pieces[place].rows
        return min([most, *(start - place for start in self.pieces if start > place)])

    def left_out(self, tokens: list[int]) -> list[int]:
        kept = list(tokens)
        for extent in reversed(self.extents):
            del kept[extent.start : extent.stop]
        return kept
