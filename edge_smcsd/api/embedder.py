"""A loaded embedding model."""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ..engine.thread import engine
from ..errors import ContextError, InputError, ModelError
from ..llama.encoder import Encoder
from ..llama.mapped import Mapped
from .llm import CLOSED, LLM, Info
from .reply import Embeddings


class Embedder(LLM):
    """What `load` gives for an embedding model: `embed` works, and all that would write text is refused."""

    def __init__(self, info: Info, encoder: Encoder) -> None:
        self.info, self.defaults, self._encoder, self._frame = info, {}, encoder, encoder.vocabulary.frame()
        self._lock, self._files = threading.RLock(), Mapped([info.target])
        self._finalizer = weakref.finalize(self, engine.post, partial(encoder.close))

    @property
    def kv_cells(self) -> int:
        return 0

    def _open(self) -> Any:
        raise InputError(f"{self.info.name} is an embedding model, and writes no text", "model")

    def _tokens(self, number: int, text: str, truncate: bool) -> list[int]:
        (before, after), vocabulary = self._frame, self._encoder.vocabulary
        room = self.info.ctx - len(before) - len(after)
        with self._lock:
            if not self._finalizer.alive:
                raise ModelError(CLOSED)
            tokens = vocabulary.encode(text[: (longest := (room + 1) * vocabulary.longest_token)])
        if not truncate and (len(tokens) > room or len(text) > longest):
            problem = f"this model's maximum context length is {self.info.ctx} tokens, and input {number} has more"
            raise ContextError(f"{problem}; shorten it or set truncate", "input")
        return [*before, *tokens[:room], *after] or vocabulary.encode(" ")

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        dimensions: int | None = None,
        truncate: bool = True,
        normalize: bool = True,
    ) -> Embeddings:
        engine.check()
        self._files.check()
        texts, encoder = [texts] if isinstance(texts, str) else texts, self._encoder
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
            raise InputError("the input must be a text or a list of texts", "input")
        if dimensions is not None and not (isinstance(dimensions, Integral) and 1 <= dimensions <= encoder.width):
            raise InputError(f"dimensions must be a whole number from 1 to {encoder.width}", "dimensions")
        tokens = [self._tokens(number, text, truncate) for number, text in enumerate(texts)]
        # One batch at a time, so that other models' replies go on between them.
        pooled = [engine.call(partial(encoder.pooled, batch)) for batch in encoder.batches(tokens)]
        vectors = np.vstack([np.empty((0, encoder.width), np.float32), *pooled])[:, :dimensions]
        if not np.isfinite(vectors).all():
            raise ModelError("the model produced vectors that are not numbers; its file may be damaged")
        if normalize:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
        return Embeddings(vectors, sum(map(len, tokens)))

    def close(self) -> None:
        with self._lock:
            if not engine.forked and self._finalizer.detach():
                engine.call(self._encoder.close)
