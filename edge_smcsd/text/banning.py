"""Find banned strings in a reply's tokens, in any case, however they are split."""

import bisect
import codecs
import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..smc.node import Node
from .tokenizer import Tokenizer

_CONTINUATION = range(0x80, 0xC0)  # UTF-8's bytes that begin no character


class _Tail(NamedTuple):
    """The end of a reply."""

    text: str  # without case
    nodes: list[Node]
    ends: list[int]  # of each one's text

    def place(self, offset: int) -> int:
        """Of the node that completes the character there."""
        return bisect.bisect(self.ends, offset)


def silent_tokens(tokenizer: Tokenizer, markers: Collection[str]) -> set[int]:
    """Those that are no text. So a ban on "think" leaves a model its way out of reasoning."""
    spelled = [tokenizer.encode(marker, controls=True) for marker in markers if marker in tokenizer.user_defined]
    return {*tokenizer.ends, *tokenizer.controls.values(), *(tokens[-1] for tokens in spelled)}


def _without_extensions(strings: Iterable[str]) -> list[str]:
    """In order. Then only the last that is not after a text can begin it."""
    kept: list[str] = []
    for string in sorted(strings):
        if not kept or not string.startswith(kept[-1]):
            kept.append(string)
    return kept


class BannedStrings:
    """A `Censor` for one reply."""

    def __init__(self, strings: Iterable[str], tokenizer: Tokenizer, silent: Collection[int], start: int) -> None:
        """The `silent` tokens are never shown as text. The reply begins at position `start`."""
        self._strings = _without_extensions(string.casefold() for string in strings)
        self._longest = max(map(len, self._strings))
        self._tokenizer = tokenizer
        self._silent = silent
        self._start = start

    def _piece(self, token: int) -> bytes:
        return b"" if token in self._silent else self._tokenizer.piece(token)

    def tokens(self) -> list[int]:
        """Those that hold a banned string by themselves. Drawing them only to take them back would waste rounds."""
        pieces = [self._piece(token).decode(errors="ignore").casefold() for token in range(self._tokenizer.size)]
        ends = list(itertools.accumulate(len(piece) + 1 for piece in pieces))
        vocabulary = "\0".join(pieces)
        found = set()
        for string in self._strings:
            offset = vocabulary.find(string)
            while offset >= 0:
                token = bisect.bisect(ends, offset)
                if string in pieces[token]:
                    found.add(token)
                offset = vocabulary.find(string, ends[token])
        return sorted(found)

    def _tail(self, tip: Node, position: int) -> _Tail:
        """From early enough for any banned string that goes on after this position."""
        nodes = []
        characters = 0
        for node in tip.back_to(self._start):
            nodes.append(node)
            if node.position <= position:
                characters += sum(byte not in _CONTINUATION for byte in self._piece(node.token))
            if characters > self._longest:
                break
        nodes.reverse()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [decoder.decode(self._piece(node.token)).casefold() for node in nodes]
        return _Tail(text="".join(pieces), nodes=nodes, ends=list(itertools.accumulate(map(len, pieces))))

    def offence(self, root: Node, end: Node) -> list[Node]:
        """Of two that one token completes, the one that began first."""
        tail = self._tail(end, root.position)
        spans = []
        for start in range(len(tail.text)):
            rest = tail.text[start : start + self._longest]
            string = self._strings[bisect.bisect(self._strings, rest) - 1]
            if rest.startswith(string):
                spans.append(slice(tail.place(start), tail.place(start + len(string) - 1) + 1))
        return tail.nodes[min(spans, key=lambda span: span.stop)] if spans else []

    def cleared(self, tip: Node) -> Node:
        tail = self._tail(tip, tip.position)
        for start in range(max(0, len(tail.text) - self._longest), len(tail.text)):
            rest = tail.text[start:]
            following = self._strings[bisect.bisect_left(self._strings, rest) :][:1]
            if following and following[0].startswith(rest):
                return tip.ancestor(tail.nodes[tail.place(start)].position - 1)
        return tip
