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
        self._weights = weights = Weights(header, placement)
        self.vocabulary, self.kernels = weights.vocabulary, weights.kernels
        self.width: int = api.llama_model_n_embd_out(weights.handle)
        params, rows = api.llama_context_default_params(), max(placement.window, MOST_TEXTS)
        # A text cannot be split: its first tokens attend to its last.
        params.n_ctx = params.n_batch = params.n_ubatch = rows
        params.n_seq_max, params.n_threads, params.n_threads_batch = MOST_TEXTS, placement.threads, placement.threads
        params.embeddings = params.kv_unified = params.no_perf = True
        params.pooling_type = header.setting("pooling_type") or api.LLAMA_POOLING_TYPE_MEAN
        runtime.forget_errors()
        with runtime.loading, self.kernels.loading():
            self._context = api.llama_init_from_model(weights.handle, params)
        if not self._context:
            weights.close()
            raise ModelError(f"cannot open {header.path.name} ({runtime.first_error()}); lower --ctx")
        self._batch = Batch(1, self.vocabulary.stored_size, rows)
        self._rows = rows if placement.offloaded else min(rows, CPU_ROWS)

    def batches(self, texts: Sequence[list[int]]) -> Iterator[list[list[int]]]:
        batch, rows = list[list[int]](), 0
        for text in texts:
            if batch and (rows + len(text) > self._rows or len(batch) == MOST_TEXTS):
                yield batch
                batch, rows = [], 0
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
            raise ModelError(
                f"llama.cpp failed on {self._weights.header.path.name} ({status}): {runtime.first_error()}"
            )
        return np.vstack(
            [floats(api.llama_get_embeddings_seq(self._context, i), 1, self.width) for i in range(len(batch))]
        )

    def close(self) -> None:
        if self._context:
            api.llama_free(self._context)
        self._context = None
        self._weights.close()
