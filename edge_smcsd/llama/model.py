"""One loaded GGUF with its KV cache: the `Model` that the engine runs."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..caches.attention import AttentionView
from ..caches.model import MAX_ROWS, SLOTS, CacheFull, Row
from ..caches.recurrent import RecurrentView
from ..errors import ModelError
from . import runtime
from .header import Header
from .kernels.choose import Kernels, plugged_in
from .runtime import api
from .vocabulary import Vocabulary

SPARE_CELLS = 256  # beyond the window, for the branches of a reply that nearly fills it
_NO_ROOM = 1


def cells_for(window: int) -> int:
    return -(-window // 256) * 256 + SPARE_CELLS  # llama.cpp rounds up to 256


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs."""

    window: int
    threads: int
    kv_type: str = "f16"
    gpu_layers: int = 0  # negative: all
    devices: tuple[runtime.Device, ...] = ()
    kernels: bool = True
    parallel: int = 1

    @property
    def offloaded(self) -> bool:
        return bool(self.devices) and self.gpu_layers != 0


class LlamaModel:
    def __init__(self, header: Header, placement: Placement) -> None:
        self.header, self.placement, self.window = header, placement, placement.window
        self._context: Any = None
        with runtime.loading:
            self.kernels = _kernels_for(placement)
            with self.kernels.loading():
                self._model = self._load()
        try:
            recurrent = (
                api.llama_model_is_recurrent(self._model)
                or api.llama_model_is_hybrid(self._model)
                or header.architecture.startswith("deepseek4")  # aborts on a ranged copy
            )
            self.cache = RecurrentView if recurrent else AttentionView
            # A sliding window recycles old cells that only one id holds, and a rewind would miss them.
            # So each id has a twin that holds the same cells.
            self._twins = (0, SLOTS) if not recurrent and api.llama_model_n_swa(self._model) > 0 else (0,)
            # A recurrent model pays for each id in advance.
            self._ids = placement.parallel + self.cache.conversations if recurrent else SLOTS
            with runtime.loading, self.kernels.loading():
                self._context = self._open_context()
            self.vocabulary = Vocabulary(self._model)
        except BaseException:
            self.close()
            raise
        self.cells: int = api.llama_n_ctx(self._context)
        self._memory = api.llama_get_memory(self._context)
        self._make_batch()

    def _load(self) -> Any:
        placement = self.placement
        handles = [device.handle for device in placement.devices] if placement.offloaded else []
        self._devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
        params = api.llama_model_default_params()
        params.devices = ctypes.cast(self._devices, ctypes.c_void_p)
        params.n_gpu_layers = placement.gpu_layers if handles else 0
        if not handles and not self.kernels.plugin and "REPACK = 1" in runtime.system_info() and _repacked(self.header):
            params.load_mode = api.LLAMA_LOAD_MODE_NONE  # a mapping would stay resident beside the repacked copy
        runtime.forget_errors()
        model = api.llama_model_load_from_file(bytes(self.header.path), params)
        if not model:
            raise ModelError(f"llama.cpp cannot load {self.header.path}: {runtime.first_error()}")
        return model

    def _open_context(self) -> Any:
        placement, params = self.placement, api.llama_context_default_params()
        if api.llama_model_has_encoder(self._model) or api.llama_model_is_diffusion(self._model):
            raise ModelError(f"{self.header.path} is not a decoder-only text model")
        params.n_ctx = cells_for(self.window)
        params.n_batch, params.n_ubatch = MAX_ROWS, 512 if placement.offloaded else 128
        params.n_seq_max = self._ids * len(self._twins)
        params.n_threads = params.n_threads_batch = placement.threads
        params.type_k = params.type_v = getattr(api, f"GGML_TYPE_{placement.kv_type.upper()}")
        params.kv_unified = params.swa_full = params.no_perf = True
        runtime.forget_errors()
        context = api.llama_init_from_model(self._model, params)
        if not context:
            raise ModelError(
                f"cannot make a {self.window}-token {placement.kv_type} cache for {self.header.path.name} "
                f"({runtime.first_error()}); lower --ctx or change --kv-type"
            )
        return context

    def _make_batch(self) -> None:
        self._tokens, self._positions, self._counts = np.zeros((3, MAX_ROWS), np.int32)
        self._wanted = np.zeros(MAX_ROWS, np.int8)
        self._sequences = np.zeros((MAX_ROWS, self._ids * len(self._twins)), np.int32)
        offsets = self._sequences.strides[0] * np.arange(MAX_ROWS, dtype=np.uintp)
        self._sequence_rows = self._sequences.ctypes.data + offsets
        self._batch = api.llama_batch()
        arrays: tuple[Any, ...] = (self._tokens, self._positions, self._counts, self._sequence_rows, self._wanted)
        for name, array in zip(("token", "pos", "n_seq_id", "seq_id", "logits"), arrays):
            setattr(self._batch, name, ctypes.cast(array.ctypes.data, type(getattr(self._batch, name))))

    def _with_twins(self, sequences: Sequence[int]) -> list[int]:
        if not sequences or min(sequences) < 0 or max(sequences) >= self._ids:
            raise ValueError(f"sequence ids {sequences} are out of range")
        return [sequence + twin for twin in self._twins for sequence in sequences]

    def run(self, rows: Sequence[Row]) -> np.ndarray:
        if len(rows) > min(MAX_ROWS, self.cells):
            raise CacheFull
        size, outputs = self.vocabulary.stored_size, 0
        for i, (token, position, sequences, wants_logits) in enumerate(rows):
            ids = self._with_twins(sequences)
            # A draft may lack the target's last few tokens; it guesses on without them.
            self._tokens[i], self._positions[i], self._wanted[i] = token if token < size else 0, position, wants_logits
            self._counts[i], self._sequences[i, : len(ids)] = len(ids), ids
            outputs += wants_logits
        self._batch.n_tokens = len(rows)
        runtime.forget_errors()
        status = api.llama_decode(self._context, self._batch)
        if status == _NO_ROOM:
            raise CacheFull
        if status:
            raise ModelError(f"llama.cpp failed on {self.header.path.name} ({status}): {runtime.first_error()}")
        if not outputs:
            api.llama_synchronize(self._context)
            return np.empty((0, self.vocabulary.size), np.float32)
        address = ctypes.addressof(api.llama_get_logits(self._context).contents)
        logits = np.frombuffer(memoryview((ctypes.c_float * (outputs * size)).from_address(address)), np.float32)
        return logits.reshape(outputs, size)[:, : self.vocabulary.size]

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        for twin in self._with_twins([destination]):
            api.llama_memory_seq_cp(self._memory, self._with_twins([source])[0], twin, start, stop)

    def trim(self, sequence: int, start: int) -> None:
        for twin in self._with_twins([sequence]):
            if not api.llama_memory_seq_rm(self._memory, twin, start or -1, -1):
                raise ModelError(f"{self.header.path.name} cannot rewind its cache")

    def replicate(self, sequence: int, copies: int, spare: int) -> int:
        """Add copies of a sequence's cells to it, through an empty `spare` one; gives how many llama.cpp could make.

        Their positions repeat, so this is good for timing alone.
        """
        state = (ctypes.c_uint8 * api.llama_state_seq_get_size(self._context, sequence))()
        size = api.llama_state_seq_get_data(self._context, state, len(state), sequence)
        for made in range(copies):
            if not api.llama_state_seq_set_data(self._context, state, size, spare):
                return made
            self.share(spare, sequence, -1, -1)
            self.trim(spare, 0)
        return copies

    def held(self, sequence: int) -> int:
        """How many positions a sequence holds, by llama.cpp's own account."""
        return int(api.llama_memory_seq_pos_max(self._memory, self._with_twins([sequence])[0])) + 1

    def close(self) -> None:
        if self._context:
            api.llama_free(self._context)
        if self._model:
            api.llama_model_free(self._model)
        self._context = self._model = None


def _kernels_for(placement: Placement) -> Kernels:
    """No native code of ours runs until a model wants it."""
    if placement.offloaded and placement.gpu_layers < 0:
        return Kernels(None, "every layer is offloaded")
    return plugged_in() if placement.kernels else Kernels(None, "ours are switched off")


def _repacked(header: Header) -> bool:
    return header.quantization.startswith(("Q4_0", "Q4_K", "IQ4_NL", "MXFP4"))
