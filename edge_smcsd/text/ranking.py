"""A query and a text as the one input that a reranker reads."""

import re
from typing import NamedTuple

from .tokenizer import Tokenizer

_PLACES = re.compile(r"\{(query|document)\}")


class Framed(NamedTuple):
    tokens: list[int]
    second: int  # where the text's part starts


class Frame(NamedTuple):
    """The tokens around the two, as BERT and its kin have them."""

    opening: list[int]
    middle: list[int]
    closing: list[int]

    def __call__(self, query: list[int], text: list[int]) -> Framed:
        first = [*self.opening, *query, *self.middle]
        return Framed([*first, *text, *self.closing], second=len(first))


class Template:
    """A prompt with {query} and {document} in it, as Qwen3's rerankers have."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        longest_first = sorted(tokenizer.controls, key=len, reverse=True)
        # Split before it is filled, so that nothing in the query or the text can become a control token.
        self._parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if longest_first else [text]

    def __call__(self, query: list[int], text: list[int]) -> Framed:
        """They are tokenized again, since the template's spaces join their first words."""
        tokenizer = self._tokenizer
        words = {"query": self._decoded(query), "document": self._decoded(text)}
        tokens = []
        for part in self._parts:
            if part in tokenizer.controls:
                tokens.append(tokenizer.controls[part])
            else:
                tokens += tokenizer.encode(_PLACES.sub(lambda place: words[place[1]], part))
        return Framed(tokens, second=len(tokens))

    def _decoded(self, tokens: list[int]) -> str:
        return b"".join(map(self._tokenizer.piece, tokens)).decode(errors="ignore")
