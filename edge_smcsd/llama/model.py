"""A context on loaded weights, with its KV cache: the `Model` that the engine runs."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..caches.attention import AttentionView
from ..caches.model import MAX_ROWS, SLOTS, CacheFull, Embedded, Meanwhile, Model, Row, nothing
from ..caches.view import CacheView
from ..errors import ModelError
from ..system import last_words
from . import runtime
from .batch import Batch, address, floats
from .contexts import free_context
from .runtime import api
from .weights import Placement, Weights

SPARE_CELLS = 256  # beyond the window, for the branches of a reply that nearly fills it
GPU_OUTPUTS = 192  # rows of logits to a batch. A GPU reserves room for them, and llama.cpp aborts past that
# The most rows in one pass over the weights. llama.cpp splits a larger batch.
CPU_PASS_ROWS = 128
GPU_PASS_ROWS = 512
_CELL_STEP = 256  # llama.cpp rounds a cache's size up to this
_NO_ROOM = 1  # a status of llama_decode


def cells_for(window: int) -> int:
    return math.ceil(window / _CELL_STEP) * _CELL_STEP + SPARE_CELLS


class LlamaModel(Model):
    cache: type[CacheView] = AttentionView

    def __init__(self, weights: Weights, placement: Placement) -> None:
        self.weights = weights
        self.placement = placement
        self.window = placement.window
        self.header = weights.header
        self.kernels = weights.kernels
        self.vocabulary = weights.vocabulary
        self.taps: Sequence[int] = ()
        self.native_seconds = 0.0  # that llama.cpp has taken to submit batches and to collect them
        self._layers: int = api.llama_model_n_layer(weights.handle)
        # A sliding window recycles old cells that only one id holds, and a rewind would miss them.
        # So each id has a twin that holds the same cells.
        self.sliding_window: int = api.llama_model_n_swa(weights.handle)
        self._has_twins = self.cache.shares_rows and self.sliding_window > 0
        self.most_outputs = GPU_OUTPUTS if placement.offloaded else MAX_ROWS
        if placement.offloaded and any(device.name.startswith("MTL") for device in placement.devices):
            os.environ["LLAMA_KV_ROWS_DISABLE"] = "1"  # or Metal reserves a copy of K and V for each sequence id
        params = self._parameters()
        self.context = weights.new_context(params)
        if not self.context:
            raise ModelError(
                f"cannot make a {self.window}-token {placement.kv_type} cache for {self.header.path.name} "
                f"({runtime.first_error()}); lower --ctx or change --kv-type"
            )
        self.cells = api.llama_n_ctx(self.context)
        self._pass_rows = api.llama_n_ubatch(self.context)
        self._memory = api.llama_get_memory(self.context)
        self._batch = Batch(params.n_seq_max, self.vocabulary.stored_size, params.n_batch)

    def _parameters(self) -> Any:
        placement = self.placement
        params = api.llama_context_default_params()
        params.n_ctx = cells_for(self.window)
        params.n_batch = max(MAX_ROWS, placement.piece_rows)
        params.n_ubatch = GPU_PASS_ROWS if placement.offloaded else CPU_PASS_ROWS
        if placement.pieces_in_one_pass:
            params.n_ubatch = max(params.n_ubatch, placement.piece_rows)
        params.n_seq_max = 2 * self.slots if self._has_twins else self.slots
        params.n_outputs_max = self.most_outputs
        params.n_threads = params.n_threads_batch = placement.threads
        params.type_k = params.type_v = getattr(api, f"GGML_TYPE_{placement.kv_type.upper()}")
        params.kv_unified = True  # one pool of cells, which sequences share
        params.swa_full = True  # so that any prefix can be reused
        params.no_perf = True
        return params

    def tap(self, layers: Sequence[int]) -> None:
        """From now on `states` holds these layers' inputs side by side. One past the last layer is the final state."""
        self.taps = layers
        for layer in layers:
            if layer == self._layers:
                api.llama_set_embeddings_nextn(self.context, True, False)
            else:
                api.llama_set_embeddings_layer_inp(self.context, layer, True)

    def _tapped(self, layer: int, rows: int) -> np.ndarray:
        handle = self.weights.handle
        if layer == self._layers:
            return floats(api.llama_get_embeddings_nextn(self.context), rows, api.llama_model_n_embd_out(handle))
        return floats(api.llama_get_embeddings_layer_inp(self.context, layer), rows, api.llama_model_n_embd(handle))

    def _check_ids(self, sequences: Sequence[int]) -> None:
        """llama.cpp would abort."""
        if not sequences or min(sequences) < 0 or max(sequences) >= self.slots:
            raise ValueError(f"sequence ids {sequences} are out of range")

    def _with_twins(self, sequences: Sequence[int]) -> Sequence[int]:
        self._check_ids(sequences)
        return [*sequences, *(sequence + SLOTS for sequence in sequences)] if self._has_twins else sequences

    @property
    def reused_graphs(self) -> int:
        """By llama.cpp's own count: the passes so far that needed no new graph."""
        return int(api.llama_perf_context(self.context).n_reused)

    def run(self, rows: Sequence[Row], meanwhile: Meanwhile = nothing) -> np.ndarray:
        piece = rows[0].piece if rows else None
        logits = self._read_piece(rows, piece()) if piece else self._decode(rows, meanwhile)
        if self.taps:
            self.states = np.hstack([self._tapped(layer, len(rows)) for layer in self.taps])
        return logits

    def longest_piece(self, causal: bool) -> int:
        """llama.cpp would abort on more rows."""
        return int(api.llama_n_batch(self.context) if causal else self._pass_rows)

    def _read_piece(self, rows: Sequence[Row], piece: Embedded) -> np.ndarray:
        if len(rows) != len(piece.rows) or len(rows) > self.longest_piece(piece.causal):
            raise ValueError(f"{len(rows)} rows cannot be read as a piece of {len(piece.rows)}")
        api.llama_set_causal_attn(self.context, piece.causal)
        try:
            self._call(api.llama_decode, self._batch.of_piece(rows, self._with_twins, piece))
            api.llama_synchronize(self.context)
        finally:
            api.llama_set_causal_attn(self.context, True)
        return np.empty((0, self.vocabulary.size), np.float32)

    def _decode(
        self, rows: Sequence[Row], meanwhile: Meanwhile, states: np.ndarray | None = None, tokens: bool = True
    ) -> np.ndarray:
        outputs = sum(row.wants_logits for row in rows)
        if len(rows) > min(MAX_ROWS, self.cells) or outputs > self.most_outputs:
            raise CacheFull
        self._call(api.llama_decode, self._batch.of(rows, self._with_twins, states, tokens))
        meanwhile()  # a CPU has finished by now, and a GPU has only begun
        started = time.perf_counter()
        api.llama_synchronize(self.context)
        self.native_seconds += time.perf_counter() - started
        if not outputs:
            return np.empty((0, self.vocabulary.size), np.float32)
        logits = floats(api.llama_get_logits(self.context), outputs, self.vocabulary.stored_size)
        return logits[:, : self.vocabulary.size]

    def _call(self, process: Any, batch: Any) -> None:
        runtime.forget_errors()
        started = time.perf_counter()
        status = last_words.call(process, self.context, batch)
        self.native_seconds += time.perf_counter() - started
        if status == _NO_ROOM:
            raise CacheFull
        if status:
            raise ModelError(f"llama.cpp failed on {self.header.path.name} ({status}): {runtime.first_error()}")

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        self._check_ids([source])
        for twin in self._with_twins([destination]):
            api.llama_memory_seq_cp(self._memory, source, twin, start, stop)

    def trim(self, sequence: int, start: int) -> None:
        for twin in self._with_twins([sequence]):
            if not api.llama_memory_seq_rm(self._memory, twin, start or -1, -1):
                raise ModelError(f"{self.header.path.name} cannot rewind its cache")

    def export(self, sequence: int) -> np.ndarray:
        """llama.cpp leaves out the cells that a sliding window no longer shows."""
        data = np.empty(api.llama_state_seq_get_size(self.context, sequence), np.uint8)
        written = api.llama_state_seq_get_data(self.context, address(data), len(data), sequence)
        return data[:written]

    def adopt(self, sequence: int, data: np.ndarray) -> bool:
        return bool(api.llama_state_seq_set_data(self.context, address(data), len(data), sequence))

    def replicate(self, sequence: int, copies: int, spare: int) -> int:
        """Add copies of a sequence's cells to it, through an empty `spare` one; gives how many llama.cpp could make.

        Their positions repeat, so this is good for timing alone.
        """
        state = self.export(sequence)
        for made in range(copies):
            if not self.adopt(spare, state):
                return made
            self.share(spare, sequence, -1, -1)
            self.trim(spare, 0)
        return copies

    def held(self, sequence: int) -> int:
        """How many positions a sequence holds, by llama.cpp's own account."""
        self._check_ids([sequence])
        return int(api.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def close(self) -> None:
        self._close_context()
        self.weights.close()

    def _close_context(self) -> None:
        if self.context:
            free_context(self.context)
        self.context = None
