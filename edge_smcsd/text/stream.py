"""A reply's tokens as text: whole characters, cut at a stop string."""

import codecs
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from .tokenizer import Tokenizer, hidden_controls


class Split(NamedTuple):
    length: int  # of the text before the first marker; or if there is none, before one might yet start
    found: bool


def split_at(text: str, markers: Iterable[str]) -> Split:
    starts = []
    undecided = len(text)
    for marker in markers:
        if marker in text:
            starts.append(text.index(marker))
        undecided = min(undecided, _unfinished_from(text, marker))
    return Split(min(starts), found=True) if starts else Split(undecided, found=False)


def _unfinished_from(text: str, marker: str) -> int:
    """The earliest place from which the text's end is the marker's beginning; the end, if there is none."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0:
        if marker.startswith(text[start:]):
            return start
        start = text.find(marker[0], start + 1)
    return len(text)


class Decoder:
    """Takes one token at a time, so the result does not depend on how many a round commits."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], markers: Collection[str] = ()) -> None:
        """A control token shows in the text only if it is part of these markers."""
        self._tokenizer = tokenizer
        self._stops = stops
        self._stop_bytes = [stop.encode() for stop in stops]
        self._longest_stop = max(map(len, self._stop_bytes), default=0)
        self._hidden = set(hidden_controls(tokenizer, markers))
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._starts: deque[int] = deque()  # where each token that is held back begins in `_held`
        self.released_tokens = 0  # those that began in the text given out so far
        self.stopped = False
        self.stop: str | None = None  # the string at which it did

    def would_stop(self, backwards: Iterable[int]) -> bool:
        """Whether a branch's last token completes a stop string. It changes nothing, so any branch may ask."""
        if not self._stops:
            return False
        tokens = iter(backwards)
        last = next(tokens, None)
        if last is None:
            return False
        tail = self._tokenizer.piece(last)
        if last in self._hidden:
            return tail in self._stop_bytes
        needed = len(tail) + self._longest_stop
        for token in tokens:
            if token not in self._hidden:
                tail = self._tokenizer.piece(token) + tail
            if len(tail) >= needed:
                break
        return any(stop in tail for stop in self._stop_bytes)

    def whole(self, tokens: Iterable[int], is_finished: bool) -> str:
        """What pushing all these would give, and flushing if they are finished. It changes nothing."""
        shown = [token for token in tokens if token not in self._hidden and token not in self._tokenizer.ends]
        data = b"".join(map(self._tokenizer.piece, shown))
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(data)
        split = split_at(text, self._stops)
        return text if is_finished and not split.found else text[: split.length]

    def push(self, token: int) -> str:
        piece = self._tokenizer.piece(token)
        if token in self._hidden:
            # It shows nothing, but a client may name it as a stop string.
            spelling = piece.decode(errors="replace")
            if spelling in self._stops:
                text = self.flush()
                self.stopped = True
                self.stop = spelling
                return text
            piece = b""
        self._starts.append(len(self._held))
        self._held += self._utf8.decode(piece)
        split = split_at(self._held, self._stops)
        self.stopped = split.found
        if split.found:
            self.stop = next(stop for stop in self._stops if self._held.startswith(stop, split.length))
        return self._release(split.length)

    def flush(self) -> str:
        """The rest. Bytes that never formed a character are dropped."""
        if self.stopped:
            return ""
        text = self._release(len(self._held))
        self.released_tokens += len(self._starts)
        self._starts.clear()
        return text

    def _release(self, length: int) -> str:
        text = self._held[:length]
        self._held = self._held[length:]
        remaining = deque(start - length for start in self._starts if start >= length)
        self.released_tokens += len(self._starts) - len(remaining)
        self._starts = remaining
        return text
