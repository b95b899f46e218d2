"""Give up the least that makes a pair fit into memory."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
USEFUL_WINDOW, SMALLEST_WINDOW = 4096, 1024  # layers leave the GPU before the context falls below the first


_promised: WeakKeyDictionary[LlamaModel, int] = WeakKeyDictionary()  # of the host's memory


def promise(models: Sequence[LlamaModel], need: Sequence[Memory]) -> None:
    _promised.update({model: memory.host for model, memory in zip(models, need)})


def free_memory() -> int:
    """A cache takes its pages as it fills, so what open models have yet to take is not free."""
    promised = sum(size for model, size in list(_promised.items()) if model.context)
    return max(0, machine.available_memory() - max(0, promised - psutil.Process().memory_info().rss))


def fits_now(layout: Layout) -> bool:
    if layout.target.embeds:  # it keeps no cache between batches
        return layout.target.size + HOST_OVERHEAD <= free_memory()
    return shortfall(layout, free_memory(), sound_gpus(layout)) is None


def estimate(layout: Layout, gpus: Sequence[Device]) -> tuple[int, int]:
    """The bytes that the whole process takes of the host, and of the GPUs."""
    local = needs(layout, gpus)[layout.remote_target :]
    gpu = sum(one.gpu for one in local)
    return HOST_OVERHEAD + sum(one.host for one in local), gpu + GPU_OVERHEAD * (gpu > 0)


def _gpu_room(gpus: Sequence[Device]) -> int:
    """A Jetson's driver calls the file cache used, so of a shared pool only the total binds."""
    return sum(gpu.total if gpu.shares_host_memory else gpu.free for gpu in gpus)


def shortfall(layout: Layout, host_free: int, gpus: Sequence[Device]) -> str | None:
    """What is needed against what is free, if it is too much."""
    host, gpu = estimate(layout, gpus)
    host += gpu * any(device.shares_host_memory for device in gpus)
    limits = [(host, host_free, "memory"), (gpu, _gpu_room(gpus), "GPU memory")]
    return next(
        (f"{size_text(need)} of {name} with {size_text(free)} free" for need, free, name in limits if need > free), None
    )


def _head_sizes(header: Header) -> list[int]:
    heads = header.setting("attention.head_count")
    usual = header.setting("embedding_length") // max(1, max(heads) if isinstance(heads, list) else heads)
    return [header.setting(f"attention.{part}_length", usual) for part in ("key", "value")]


def _within_gpus(layout: Layout, gpus: Sequence[Device]) -> Layout:
    """The most that the GPUs can hold. Experts leave first, since a token uses few of them."""
    layers = layout.target.setting("block_count")
    steps = [replace(layout, cpu_experts=count) for count in range(1 + layers * layout.target.has_experts)]
    steps += [replace(steps[-1], gpu_layers=count) for count in range(layers, -1, -1)]
    first = bisect.bisect_left(
        steps, True, hi=len(steps) - 1, key=lambda one: estimate(one, gpus)[1] <= _gpu_room(gpus)
    )
    return steps[first]


def _retreats(layout: Layout, fixed: set[str], gpus: Sequence[Device]) -> Iterator[Layout]:
    if "kv_type" not in fixed and all(size % 32 == 0 for header in layout.headers for size in _head_sizes(header)):
        yield (layout := replace(layout, kv_type="q8_0"))
    if state_bytes(layout.target) > 2**20:
        yield (layout := replace(layout, rollback=0))
    if layout.draft:
        yield (layout := replace(layout, draft=None))
    while True:
        if gpus and "gpu_layers" not in fixed and ("ctx" in fixed or layout.window <= USEFUL_WINDOW):
            yield _within_gpus(layout, gpus)
        if "ctx" in fixed or layout.window <= SMALLEST_WINDOW:
            return
        least = USEFUL_WINDOW if layout.window > USEFUL_WINDOW else SMALLEST_WINDOW
        yield (layout := replace(layout, window=max(least, layout.window // 2)))


def _given_up(wanted: Layout, smaller: Layout) -> list[str]:
    steps = {
        "kv_type": "quantized the KV cache to q8_0",
        "rollback": "kept no recurrent states for rolling back",
        "draft": "dropped the draft",
        "window": f"shrank the context to {smaller.window} tokens",
        "cpu_experts": f"left the experts of {smaller.cpu_experts} layers to the CPU",
        "gpu_layers": f"kept {smaller.gpu_layers} layers on the GPU",
    }
    return [text for name, text in steps.items() if getattr(wanted, name) != getattr(smaller, name)]


def fit(layout: Layout, fixed: set[str], host_free: int, gpus: Sequence[Device]) -> tuple[Layout, str | None]:
    """A layout that fits, and a notice if it differs. Settings named in `fixed` were the user's own."""
    wanted = least = shortfall(layout, host_free, gpus)
    if wanted is None:
        return layout, None
    for smaller in _retreats(layout, fixed, gpus):
        if (least := shortfall(smaller, host_free, gpus)) is None:
            return smaller, f"This needs {wanted}, so edge-smcsd {', and '.join(_given_up(layout, smaller))}."
    remedies = {"ctx": "lower --ctx, ", "kv_type": "set --kv-type q8_0, ", "gpu_layers": "lower --gpu-layers, "}
    advice = "".join(remedy for name, remedy in remedies.items() if name in fixed)
    raise ModelError(f"{layout.target.path.name} needs {least}; {advice}close other programs or use a smaller model")
