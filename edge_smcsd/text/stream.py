"""A reply's tokens as text: whole characters, cut at a stop string."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence

from .tokenizer import Tokenizer


def split_at(text: str, markers: Iterable[str]) -> tuple[int, bool]:
    """Where the first marker starts, and True; else where one might yet start, and False."""
    undecided, found = len(text), []
    for marker in markers:
        if (start := text.find(marker)) >= 0:
            found.append(start)
        start = max(0, len(text) - len(marker) + 1)
        while 0 <= (start := text.find(marker[0], start)) < undecided:
            if marker.startswith(text[start:]):
                undecided = start
            start += 1
    return (min(found), True) if found else (undecided, False)


class Decoder:
    """Takes one token at a time, so the result does not depend on how many a round commits."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], shown_controls: Iterable[str] = ()) -> None:
        self._tokenizer, self._stops, self._stop_bytes = tokenizer, stops, [stop.encode() for stop in stops]
        shown = list(shown_controls)
        self._hidden = {
            token for word, token in tokenizer.controls.items() if not any(word in marker for marker in shown)
        }
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._starts: deque[int] = deque()  # where each token that is held back begins in `_held`
        self.released_tokens = 0  # those that began in the text given out so far
        self.stopped = False
        self.stop: str | None = None  # the string at which it did

    def would_stop(self, backwards: Iterable[int]) -> bool:
        """Whether a branch's last token completes a stop string. It changes nothing, so any branch may ask."""
        tail, needed = b"", 0
        for token in backwards if self._stop_bytes else ():
            piece = self._tokenizer.piece(token)
            if token in self._hidden and not needed:
                return piece in self._stop_bytes
            tail = tail if token in self._hidden else piece + tail
            if len(tail) >= (needed := needed or len(piece) + max(map(len, self._stop_bytes))):
                break
        return any(stop in tail for stop in self._stop_bytes)

    def push(self, token: int) -> str:
        piece = self._tokenizer.piece(token)
        self._starts.append(len(self._held))
        if token in self._hidden:
            # It shows nothing, but a client may name it as a stop string.
            if piece.decode(errors="replace") in self._stops:
                self._starts.pop()
                text, self.stopped, self.stop = self.flush(), True, piece.decode(errors="replace")
                return text
            piece = b""
        self._held += self._utf8.decode(piece)
        length, self.stopped = split_at(self._held, self._stops)
        if self.stopped:
            self.stop = next(stop for stop in self._stops if self._held.startswith(stop, length))
        return self._release(length)

    def flush(self) -> str:
        """The rest. Bytes that never formed a character are dropped."""
        if self.stopped:
            return ""
        text = self._release(len(self._held))
        self.released_tokens += len(self._starts)
        self._starts.clear()
        return text

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        remaining = deque(start - length for start in self._starts if start >= length)
        self.released_tokens += len(self._starts) - len(remaining)
        self._starts = remaining
        return text
