"""One loaded GGUF, on which contexts are opened."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ModelError
from . import buffers, contexts, runtime
from .gguf.header import EXPERTS, Header
from .kernels.choose import Kernels, plugged_in
from .runtime import api
from .vocabulary import Vocabulary

REPACKED = ("Q4_0", "Q4_K", "IQ4_NL", "MXFP4")  # the formats of which llama.cpp makes a copy for its own kernels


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
    rollback: int = 0  # rows that a recurrent model should be able to take back
    cpu_experts: int = 0  # the first layers, whose experts stay on the CPU
    simulated: bool = False  # allocate nothing: good only for asking what would be
    mapped: bool = False  # leave the weights in their file, which is slow and takes no memory
    avoided: tuple[str, ...] = ()  # llama.cpp's special buffers that must get no weights
    piece_rows: int = 0  # the most of a picture that it must read in one batch
    pieces_in_one_pass: bool = False

    @property
    def offloaded(self) -> bool:
        return bool(self.devices) and self.gpu_layers != 0

    @property
    def remote(self) -> bool:
        return any(device.name.startswith("RPC") for device in self.devices)

    @property
    def uses_cpu(self) -> bool:
        """Whether any layer's weights stay with the CPU."""
        return not self.offloaded or self.gpu_layers >= 0 or self.cpu_experts > 0


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _experts_on_cpu(layers: int) -> Any:
    """A list of overrides, which an empty one ends."""
    numbers = "|".join(map(str, range(layers)))
    pattern = rf"blk\.({numbers}){EXPERTS}"
    return (_Override * 2)(_Override(pattern=pattern.encode(), buffer_type=runtime.plain_buffer_type()))


def _naming_pre_tokenizer(name: str) -> Any:
    """A list of overrides, which an empty key ends."""
    overrides = (api.llama_model_kv_override * 2)()
    overrides[0].key = b"tokenizer.ggml.pre"
    overrides[0].tag = api.LLAMA_KV_OVERRIDE_TYPE_STR
    overrides[0].value.val_str = name.encode()
    return overrides


class Weights:
    def __init__(self, header: Header, placement: Placement, mtp: bool = False) -> None:
        """With `mtp`, the file's own draft layer is loaded too."""
        self.header = header
        with runtime.loading:
            self.kernels = kernels_for(placement)
            with self.kernels.loading(placement.threads), buffers.avoiding(placement.avoided):
                self.handle = self._load(placement, mtp)
        try:
            self.vocabulary = Vocabulary(self.handle)
            # Without weights there is nothing to put them beside.
            self._adapters = [] if placement.simulated else [self._adapter(one.path) for one in header.adapters]
        except BaseException:
            self.close()
            raise
        self.recurrent = bool(
            api.llama_model_is_recurrent(self.handle)
            or api.llama_model_is_hybrid(self.handle)
            or header.architecture.startswith("deepseek4")  # aborts on a ranged copy
        )

    def _load(self, placement: Placement, mtp: bool) -> Any:
        handles = [device.handle for device in placement.devices] if placement.offloaded else []
        self._devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
        params = api.llama_model_default_params()
        params.devices = ctypes.cast(self._devices, ctypes.c_void_p)
        params.load_mtp = mtp
        params.n_gpu_layers = placement.gpu_layers if handles else 0
        params.use_extra_bufts = not placement.mapped
        params.no_host = bool(self.kernels.plugin)  # a GPU's pinned buffer would take the weights before ours could
        params.no_alloc = placement.simulated
        # A mapping would stay resident beside llama.cpp's repacked copy.
        may_repack = not (handles or placement.mapped or self.kernels.plugin)
        if placement.simulated or (may_repack and _repacked(self.header)):
            params.load_mode = api.LLAMA_LOAD_MODE_NONE
        if handles and placement.cpu_experts:
            self._moved = _experts_on_cpu(placement.cpu_experts)
            params.tensor_buft_overrides = ctypes.addressof(self._moved)
        if pre_tokenizer := self.header.implied_pre_tokenizer:
            params.kv_overrides = _naming_pre_tokenizer(pre_tokenizer)
        runtime.forget_errors()
        handle = api.llama_model_load_from_file(bytes(self.header.path), params)
        if not handle:
            raise ModelError(f"llama.cpp cannot load {self.header.path}: {runtime.first_error()}")
        return handle

    def _adapter(self, path: Path) -> Any:
        """llama.cpp frees it with the model."""
        runtime.forget_errors()
        with runtime.loading:
            adapter = api.llama_adapter_lora_init(self.handle, bytes(path))
        if not adapter:
            raise ModelError(runtime.first_error())
        return adapter

    def new_context(self, params: Any) -> Any:
        """With the adapters applied. It is null if llama.cpp refuses."""
        runtime.forget_errors()
        with runtime.loading, self.kernels.loading():
            context = contexts.new_context(self.handle, params)
        count = len(self._adapters)
        if context and count:
            adapters = (api.llama_adapter_lora_p_ctypes * count)(*self._adapters)
            scales = (ctypes.c_float * count)(*(adapter.scale for adapter in self.header.adapters))
            api.llama_set_adapters_lora(context, adapters, count, scales)
        return context

    def close(self) -> None:
        if self.handle:
            api.llama_model_free(self.handle)
        self.handle = None


def kernels_for(placement: Placement) -> Kernels:
    """No native code of ours runs until a model wants it."""
    if not placement.uses_cpu:
        return Kernels(None, "every layer is offloaded")
    return plugged_in() if placement.kernels else Kernels(None, "ours are switched off")


def _repacked(header: Header) -> bool:
    return buffers.REPACK in buffers.special() and header.quantization.startswith(REPACKED)
