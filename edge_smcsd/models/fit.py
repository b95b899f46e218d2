"""Give up the least that makes a pair fit into memory."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import psutil

from .. import machine
from ..errors import ModelError
from ..files import size_text
from ..llama.devices.accounting import Memory
from ..llama.gguf.header import Header
from ..llama.model import LlamaModel
from ..llama.runtime import Device
from .layout import Layout, needs, sound_gpus, state_bytes

HOST_OVERHEAD = 300_000_000  # Python, numba, and our own copies of logits
GPU_OVERHEAD = 400_000_000  # the driver's context and pools
USEFUL_WINDOW = 4096  # layers leave the GPU before the context falls below this
SMALLEST_WINDOW = 1024
LARGE_STATE = 2**20  # bytes: to keep no copies of a smaller recurrent state would save nothing
Q8_0_BLOCK = 32  # numbers


class Estimate(NamedTuple):
    """The bytes that the whole process takes."""

    host: int
    gpu: int


class Fitted(NamedTuple):
    layout: Layout
    notice: str | None  # of what was given up


_promised: WeakKeyDictionary[LlamaModel, int] = WeakKeyDictionary()  # of the host's memory


def promise(models: Sequence[LlamaModel], need: Sequence[Memory]) -> None:
    _promised.update({model: memory.host for model, memory in zip(models, need)})


def free_memory() -> int:
    """A cache takes its pages as it fills, so what open models have yet to take is not free."""
    promised = sum(size for model, size in list(_promised.items()) if model.context)
    still_to_take = max(0, promised - psutil.Process().memory_info().rss)
    return max(0, machine.available_memory() - still_to_take)


def fits_now(layout: Layout) -> bool:
    if layout.target.pools:  # it keeps no cache between batches
        return layout.target.size + HOST_OVERHEAD <= free_memory()
    return shortfall(layout, free_memory(), sound_gpus(layout)) is None


def estimate(layout: Layout, gpus: Sequence[Device]) -> Estimate:
    local = needs(layout, gpus)
    if layout.remote_target:
        local = local[1:]
    gpu = sum(one.gpu for one in local)
    return Estimate(host=HOST_OVERHEAD + sum(one.host for one in local), gpu=GPU_OVERHEAD + gpu if gpu else 0)


def _gpu_room(gpus: Sequence[Device]) -> int:
    """A Jetson's driver calls the file cache used, so of a shared pool only the total binds."""
    return sum(gpu.total if gpu.shares_host_memory else gpu.free for gpu in gpus)


def shortfall(layout: Layout, host_free: int, gpus: Sequence[Device]) -> str | None:
    """What is needed against what is free, if it is too much."""
    host, gpu = estimate(layout, gpus)
    if any(device.shares_host_memory for device in gpus):
        host += gpu
    if host > host_free:
        return f"{size_text(host)} of memory with {size_text(host_free)} free"
    if gpu > _gpu_room(gpus):
        return f"{size_text(gpu)} of GPU memory with {size_text(_gpu_room(gpus))} free"
    return None


def _cache_can_be_quantized(header: Header) -> bool:
    """A head's keys and values must each be whole blocks."""
    heads = header.setting("attention.head_count")
    most_heads = max(heads) if isinstance(heads, list) else heads
    usual_size = header.setting("embedding_length") // max(1, most_heads)
    sizes = [header.setting(f"attention.{part}_length", usual_size) for part in ("key", "value")]
    return all(size % Q8_0_BLOCK == 0 for size in sizes)


def _within_gpus(layout: Layout, gpus: Sequence[Device]) -> Layout:
    """The most that the GPUs can hold. Experts leave first, since a token uses few of them."""
    layers = layout.target.setting("block_count")
    expert_layers = layers if layout.target.has_experts else 0
    steps = [replace(layout, cpu_experts=count) for count in range(expert_layers + 1)]
    steps += [replace(layout, cpu_experts=expert_layers, gpu_layers=count) for count in range(layers, -1, -1)]

    def fits(step: Layout) -> bool:
        return estimate(step, gpus).gpu <= _gpu_room(gpus)

    return steps[bisect.bisect_left(steps, True, hi=len(steps) - 1, key=fits)]


def _retreats(layout: Layout, fixed: set[str], gpus: Sequence[Device]) -> Iterator[Layout]:
    """Ever smaller ones, in the order of docs/devices.md."""
    if "kv_type" not in fixed and all(map(_cache_can_be_quantized, layout.headers)):
        layout = replace(layout, kv_type="q8_0")
        yield layout
    if layout.projector and not fixed & {"mmproj", "image_tokens"}:
        layout = replace(layout, projector=None)
        yield layout
    if state_bytes(layout.target) > LARGE_STATE:
        layout = replace(layout, rollback=0)
        yield layout
    if layout.draft:
        layout = replace(layout, draft=None)
        yield layout
    layers_may_leave = bool(gpus) and "gpu_layers" not in fixed
    while True:
        if layers_may_leave and ("ctx" in fixed or layout.window <= USEFUL_WINDOW):
            yield _within_gpus(layout, gpus)
        if "ctx" in fixed or layout.window <= SMALLEST_WINDOW:
            return
        least = USEFUL_WINDOW if layout.window > USEFUL_WINDOW else SMALLEST_WINDOW
        layout = replace(layout, window=max(least, layout.window // 2))
        yield layout


def _given_up(wanted: Layout, smaller: Layout) -> list[str]:
    steps = {
        "kv_type": "quantized the KV cache to q8_0",
        "projector": "left out the projector for pictures (--mmproj keeps it)",
        "rollback": "kept no recurrent states for rolling back",
        "draft": "dropped the draft",
        "window": f"shrank the context to {smaller.window} tokens",
        "cpu_experts": f"left the experts of {smaller.cpu_experts} layers to the CPU",
        "gpu_layers": f"kept {smaller.gpu_layers} layers on the GPU",
    }
    return [text for name, text in steps.items() if getattr(wanted, name) != getattr(smaller, name)]


def fit(layout: Layout, fixed: set[str], host_free: int, gpus: Sequence[Device]) -> Fitted:
    """Settings named in `fixed` were the user's own, and stay."""
    wanted = shortfall(layout, host_free, gpus)
    if wanted is None:
        return Fitted(layout, notice=None)
    least: str | None = wanted
    for smaller in _retreats(layout, fixed, gpus):
        least = shortfall(smaller, host_free, gpus)
        if least is None:
            return Fitted(smaller, f"This needs {wanted}, so edge-smcsd {', and '.join(_given_up(layout, smaller))}.")
    remedies = {"ctx": "lower --ctx, ", "kv_type": "set --kv-type q8_0, ", "gpu_layers": "lower --gpu-layers, "}
    advice = "".join(remedy for name, remedy in remedies.items() if name in fixed)
    raise ModelError(f"{layout.target.path.name} needs {least}; {advice}close other programs or use a smaller model")
