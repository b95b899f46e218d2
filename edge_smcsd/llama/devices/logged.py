"""A model's memory, worked out from what llama.cpp logs as it opens it. That is the same with every compiler."""

import re
from collections.abc import Iterator

from ..gguf.header import tensor_places
from ..model import LlamaModel
from ..weights import REPACKED
from .breakdown import Usage

MEBIBYTE = 2**20
_LAYER = re.compile(r"load_tensors: layer +(\d+) assigned to device ([^,]+),")
_TENSOR = re.compile(r"create_tensor: loading tensor (\S+)")
_MOVED = re.compile(r"tensor (\S+) \(.*\) buffer type overridden to")
_CACHE = re.compile(r"layer +\d+: dev = (\S+)|: size = +([\d.]+) MiB \( *\d+ cells")
_SCRATCH = re.compile(r"(\S+) compute buffer size = +([\d.]+) MiB")
_INPUTS = ("token_embd.", "token_types.", "position_embd.", "per_layer_token_embd.")  # the CPU looks rows up in these


def _is_gpu(name: str) -> bool:
    """Of a device or a buffer type."""
    return not (name.startswith("CPU") or name.endswith("_Host") or name == "BLAS")


def _weights(model: LlamaModel, log: str) -> Iterator[Usage]:
    from gguf import GGMLQuantizationType

    places = tensor_places(model.header)
    on_gpu = {int(layer): _is_gpu(device) for layer, device in _LAYER.findall(log)}
    output_layer = max(on_gpu, default=0)
    moved = set(_MOVED.findall(log))
    loaded: set[tuple[str, bool]] = set()
    for name in _TENSOR.findall(log):
        if name not in places:  # it is optional
            continue
        is_first_use = (name, False) not in loaded
        stays = name in moved or (name.startswith(_INPUTS) and is_first_use)
        block = re.match(r"blk\.(\d+)\.", name)
        offloaded = not stays and on_gpu.get(int(block[1]) if block else output_layer, False)
        # An output layer that is tied to the input's shares its memory, unless it is repacked.
        kind = GGMLQuantizationType(places[name].kind).name
        is_repacked = kind in REPACKED or (model.kernels.plugin and kind != "F32")
        if (name, offloaded) not in loaded or is_repacked:
            yield Usage(offloaded, weights=places[name].size)
        loaded.add((name, offloaded))


def _caches(log: str) -> Iterator[Usage]:
    """Each lists its layers' devices, and then its size. One that lists none uses another's memory."""
    devices: list[str] = []
    for device, mebibytes in _CACHE.findall(log):
        if device:
            devices.append(device)
            continue
        for holder in devices:
            yield Usage(_is_gpu(holder), caches=round(float(mebibytes) * MEBIBYTE / len(devices)))
        devices = []


def _scratch(log: str) -> Iterator[Usage]:
    latest = dict(_SCRATCH.findall(log))
    for buffer_type, mebibytes in latest.items():
        yield Usage(_is_gpu(buffer_type), scratch=round(float(mebibytes) * MEBIBYTE))


def through_log(model: LlamaModel, log: str) -> list[Usage]:
    return [*_weights(model, log), *_caches(log), *_scratch(log)]
