"""An embedding model or a reranker: a context that reads whole texts, and pools each into a vector or a score."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import ModelError
from ..system import last_words
from . import runtime
from .batch import Batch, floats
from .contexts import free_context
from .gguf.header import Header
from .runtime import api
from .weights import Placement, Weights

MOST_TEXTS = 64  # in a batch
# Attention runs over a whole batch and masks the other texts, so on a CPU a larger one gains little.
CPU_ROWS = 256
_TYPES = "token_types.weight"


class _TokenTypes:
    """A BERT tells its second text by the tokens' type, which llama.cpp fixes at 0. So it is given vectors instead."""

    def __init__(self, header: Header) -> None:
        from .gguf.lookup import Lookup

        width = header.setting("embedding_length")
        self._words = Lookup(header, "token_embd.weight", width)
        first, second = Lookup(header, _TYPES, width)([0, 1])
        self._shift = second - first  # llama.cpp adds the first itself

    def vectors(self, batch: Sequence[list[int]], seconds: Sequence[int]) -> np.ndarray:
        vectors = self._words([token for text in batch for token in text])
        start = 0
        for text, second in zip(batch, seconds):
            vectors[start + second : start + len(text)] += self._shift
            start += len(text)
        return vectors


class Encoder:
    def __init__(self, header: Header, placement: Placement) -> None:
        weights = Weights(header, placement)
        self._weights = weights
        self.vocabulary = weights.vocabulary
        self.kernels = weights.kernels
        self.header = header
        width_of = api.llama_model_n_cls_out if header.ranks else api.llama_model_n_embd_out
        self.width: int = width_of(weights.handle)
        has_types = header.ranks and header.metadata.get("tokenizer.ggml.token_type_count") == 2
        self._types = _TokenTypes(header) if has_types and _TYPES in header.tensors else None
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
        self._context = weights.new_context(params)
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

    def pooled(self, batch: Sequence[list[int]], seconds: Sequence[int] = ()) -> np.ndarray:
        """Where the texts are pairs, `seconds` says where each one's second part starts."""
        if not self._context:
            raise ModelError("this model has been closed")
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        runtime.forget_errors()
        inputs = self._types.vectors(batch, seconds) if self._types and seconds else None
        if status := last_words.call(api.llama_decode, self._context, self._batch.of_texts(batch, inputs)):
            raise ModelError(f"llama.cpp failed on {self.header.path.name} ({status}): {runtime.first_error()}")
        vectors = [api.llama_get_embeddings_seq(self._context, sequence) for sequence in range(len(batch))]
        return np.vstack([floats(vector, 1, self.width) for vector in vectors])

    def close(self) -> None:
        if self._context:
            free_context(self._context)
        self._context = None
        self._weights.close()
