"""A loaded embedding model."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral

import numpy as np

from ..engine.thread import engine
from ..errors import ContextError, InputError, ModelError
from ..llama.encoder import Encoder
from .loaded import Info, Loaded
from .reply import Embeddings

SHORTEST_VECTOR = 1e-30  # a zero vector is not divided by its length


class Embedder(Loaded):
    def __init__(self, info: Info, encoder: Encoder) -> None:
        super().__init__(info, [info.target], encoder.close)
        self._encoder = encoder
        self._opening, self._closing = encoder.vocabulary.frame()

    def embed(self, texts: Sequence[str], *, dimensions: int | None, truncate: bool, normalize: bool) -> Embeddings:
        width = self._encoder.width
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
            raise InputError("the input must be a text or a list of texts", "input")
        if dimensions is not None and not (isinstance(dimensions, Integral) and 1 <= dimensions <= width):
            raise InputError(f"dimensions must be a whole number from 1 to {width}", "dimensions")
        with self.held():
            tokens = [self._tokens(number, text, truncate) for number, text in enumerate(texts)]

        pooled = [np.empty((0, width), np.float32)]
        # One batch at a time, so that other models' replies go on between them, and `close` is not kept waiting.
        for batch in self._encoder.batches(tokens):
            with self.held():
                pooled.append(engine.call(partial(self._encoder.pooled, batch)))
        vectors = np.vstack(pooled)[:, :dimensions]
        if not np.isfinite(vectors).all():
            raise ModelError("the model produced vectors that are not numbers; its file may be damaged")
        if normalize:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(SHORTEST_VECTOR)
        return Embeddings(vectors=vectors, tokens=sum(map(len, tokens)))

    def _tokens(self, number: int, text: str, truncate: bool) -> list[int]:
        vocabulary = self._encoder.vocabulary
        room = self.info.ctx - len(self._opening) - len(self._closing)
        most_characters = (room + 1) * vocabulary.longest_token  # any more could not fit, so they are never read
        tokens = vocabulary.encode(text[:most_characters])
        if not truncate and (len(tokens) > room or len(text) > most_characters):
            problem = f"this model's maximum context length is {self.info.ctx} tokens, and input {number} has more"
            raise ContextError(f"{problem}; shorten it or set truncate", "input")
        return [*self._opening, *tokens[:room], *self._closing] or vocabulary.encode(" ")
