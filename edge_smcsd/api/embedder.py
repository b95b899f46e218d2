"""A loaded embedding model."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

from ..errors import ContextError, InputError
from ..llama.encoder import Encoder
from ..progress import Progress
from ..text.tokenizer import check_tokens
from .loaded import Info
from .pooling import Pooling
from .reply import Embeddings

SHORTEST_VECTOR = 1e-30  # a zero vector is not divided by its length
_FOREIGN_TOKENS = "; LangChain sends another model's unless check_embedding_ctx_length=False"


class Embedder(Pooling):
    def __init__(self, info: Info, encoder: Encoder) -> None:
        super().__init__(info, encoder)
        self._opening, self._closing = encoder.vocabulary.frame()

    def embed(
        self,
        texts: Sequence[str | list[int]],
        *,
        dimensions: int | None,
        truncate: bool,
        normalize: bool,
        progress: Progress | None,
    ) -> Embeddings:
        width = self._encoder.width
        if not isinstance(texts, Sequence) or not all(isinstance(text, str | list) for text in texts):
            raise InputError("the input must be a text, or a list of texts or of lists of tokens", "input")
        if dimensions is not None and not (isinstance(dimensions, Integral) and 1 <= dimensions <= width):
            raise InputError(f"dimensions must be a whole number from 1 to {width}", "dimensions")
        with self.held():
            tokens = [self._tokens(number, text, truncate) for number, text in enumerate(texts)]

        vectors = self._pooled(tokens, progress)[:, :dimensions]
        if normalize:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(SHORTEST_VECTOR)
        return Embeddings(vectors=vectors, tokens=sum(map(len, tokens)))

    def _unframed(self, tokens: list[int]) -> list[int]:
        """A caller's tokens may or may not have those that open and close every text."""
        check_tokens(tokens, self.vocabulary, "input", _FOREIGN_TOKENS)
        start = len(self._opening) if tokens[: len(self._opening)] == list(self._opening) else 0
        stop = len(tokens) - len(self._closing)
        return tokens[start:stop] if tokens[stop:] == list(self._closing) else tokens[start:]

    def _tokens(self, number: int, text: str | list[int], truncate: bool) -> list[int]:
        room = self.info.ctx - len(self._opening) - len(self._closing)
        tokens, is_whole = self._first_tokens(text) if isinstance(text, str) else (self._unframed(text), True)
        if not truncate and (len(tokens) > room or not is_whole):
            raise ContextError(f"{self._limit}, and input {number} has more; shorten it or set truncate", "input")
        return [*self._opening, *tokens[:room], *self._closing] or self.vocabulary.encode(" ")
