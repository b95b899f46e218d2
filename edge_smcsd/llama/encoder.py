"""An embedding model: a context that reads whole texts, and pools each into a vector."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import ModelError
from . import runtime
from .batch import Batch, floats
from .gguf.header import Header
from .runtime import api
from .weights import Placement, Weights

MOST_TEXTS = 64  # in a batch
# Attention runs over a whole batch and masks the other texts, so on a CPU a larger one gains little.
CPU_ROWS = 256


class Encoder:
    def __init__(self, header: Header, placement: Placement) -> None:
        weights = Weights(header, placement)
        self._weights = weights
        self.vocabulary = weights.vocabulary
        self.kernels = weights.kernels
        self.width: int = api.llama_model_n_embd_out(weights.handle)
        rows = max(placement.window, MOST_TEXTS)
        params = api.llama_context_default_params()
        # A text cannot be split: its first tokens attend to its last.
        params.n_ctx = params.n_batch = params.n_ubatch = rows
        params.n_seq_max = MOST_TEXTS
        params.n_threads = params.n_threads_batch = placement.threads
        params.embeddings = True
        params.kv_unified = True
        params.no_perf = True
        params.pooling_type = header.setting("pooling_type") or api.LLAMA_POOLING_TYPE_MEAN
        runtime.forget_errors()
        with runtime.loading, self.kernels.loading():
            self._context = api.llama_init_from_model(weights.handle, params)
        if not self._context:
            weights.close()
            raise ModelError(f"cannot open {header.path.name} ({runtime.first_error()}); lower --ctx")
        self._batch = Batch(ids=1, vocabulary_size=self.vocabulary.stored_size, most_rows=rows)
        self._rows = rows if placement.offloaded else min(rows, CPU_ROWS)

    def batches(self, texts: Sequence[list[int]]) -> Iterator[list[list[int]]]:
        batch: list[list[int]] = []
        rows = 0
        for text in texts:
            if batch and (rows + len(text) > self._rows or len(batch) == MOST_TEXTS):
                yield batch
                batch = []
                rows = 0
            batch.append(text)
            rows += len(text)
        if batch:
            yield batch

    def pooled(self, batch: Sequence[list[int]]) -> np.ndarray:
        if not self._context:
            raise ModelError("this model has been closed")
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        runtime.forget_errors()
        if status := api.llama_decode(self._context, self._batch.of_texts(batch)):
            name = self._weights.header.path.name
            raise ModelError(f"llama.cpp failed on {name} ({status}): {runtime.first_error()}")
        vectors = [api.llama_get_embeddings_seq(self._context, sequence) for sequence in range(len(batch))]
        return np.vstack([floats(vector, 1, self.width) for vector in vectors])

    def close(self) -> None:
        if self._context:
            api.llama_free(self._context)
        self._context = None
        self._weights.close()
