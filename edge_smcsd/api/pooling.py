"""What embedding models and rerankers have in common: they read whole texts, and give a few numbers for each."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..engine.thread import engine
from ..errors import ModelError
from ..llama.encoder import Encoder
from ..progress import Progress
from .loaded import Info, Loaded


class Beginning(NamedTuple):
    tokens: list[int]
    is_whole: bool


class Pooling(Loaded):
    def __init__(self, info: Info, encoder: Encoder) -> None:
        super().__init__(info, encoder.vocabulary, encoder.header.paths, encoder.close)
        self._encoder = encoder
        self._limit = f"this model's maximum context length is {info.ctx} tokens"

    def _first_tokens(self, text: str) -> Beginning:
        """Characters that could not fit are never read."""
        most_characters = (self.info.ctx + 1) * self.vocabulary.longest_token
        return Beginning(self.vocabulary.encode(text[:most_characters]), is_whole=len(text) <= most_characters)

    def _pooled(self, texts: Sequence[list[int]], progress: Progress | None, seconds: Sequence[int] = ()) -> np.ndarray:
        """A row for each text. `seconds` are as `Encoder.pooled` takes them."""
        pooled = [np.empty((0, self._encoder.width), np.float32)]
        done = 0
        # One batch at a time, so that other models' replies go on between them, and `close` is not kept waiting.
        for batch in self._encoder.batches(texts):
            if progress:
                progress(done, len(texts))
            with self.held():
                pooled.append(engine.call(partial(self._encoder.pooled, batch, seconds[done : done + len(batch)])))
            done += len(batch)
        rows = np.vstack(pooled)
        if not np.isfinite(rows).all():
            raise ModelError("the model produced values that are not numbers; its file may be damaged")
        return rows
