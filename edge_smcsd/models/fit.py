"""Estimate a pair's memory before loading it, and give up the least to make it fit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import machine
from ..caches.recurrent import MOST_CHECKPOINTS
from ..errors import ModelError
from ..files import size_text
from ..llama import runtime
from ..llama.header import ASSISTANT, MTP, Header
from ..llama.model import cells_for
from ..llama.pairing import is_head_of
from ..llama.recurrent import slots_for
from ..llama.runtime import Device
from ..settings import DEFAULTS

KV_BYTES = {"f16": 2.0, "q8_0": 34 / 32, "q4_0": 18 / 32}
HOST_OVERHEAD = 300_000_000  # Python, numba, logits and llama.cpp's work buffers
GPU_OVERHEAD = 400_000_000
SMALLEST_WINDOW = 1024
ROLLBACKS = (15, 7, 3)  # rows. The shortest covers what is cheap on a CPU
SNAPSHOT_SHARE = 0.25  # of the file's size, which a longer one may take


@dataclass(frozen=True)
class Layout:
    target: Header
    draft: Header | None
    window: int
    kv_type: str
    gpu_layers: int  # negative: all
    remote_target: bool = False  # on RPC workers, whose memory is theirs to refuse
    parallel: int = 1
    rollback: int = 0

    @property
    def headed(self) -> bool:
        return bool(self.draft and is_head_of(self.target, self.draft))


def wanted_layout(headers: Sequence[Header], own_ctx: int | None = None, given: Mapping[str, Any] = {}) -> Layout:
    """For a target and perhaps a draft. Options that are `given` come before the model's own, and the defaults last."""
    chosen, (target, *draft) = {**DEFAULTS, "ctx": own_ctx or DEFAULTS["ctx"], **given}, headers
    window = window_of(target, chosen["ctx"])
    parallel, row = chosen["parallel"], slots_for(chosen["parallel"]) * state_bytes(target)
    rollback = next((rows for rows in ROLLBACKS if rows * row <= SNAPSHOT_SHARE * target.size), ROLLBACKS[-1])
    layout = Layout(target, next(iter(draft), None), window, chosen["kv_type"], chosen["gpu_layers"])
    return replace(layout, parallel=parallel, rollback=rollback)


def fits_now(layout: Layout) -> bool:
    return shortfall(layout, machine.available_memory(), runtime.gpus()) is None


def _head_sizes(header: Header) -> list[int]:
    heads = header.setting("attention.head_count")
    usual = header.setting("embedding_length") // max(1, max(heads) if isinstance(heads, list) else heads)
    return [header.setting(f"attention.{part}_length", usual) for part in ("key", "value")]


def _kv_heads(header: Header) -> list[int]:
    """By layer; 0 for a recurrent one."""
    heads = header.setting("attention.head_count_kv", header.setting("attention.head_count"))
    every = header.setting("full_attention_interval", 1) or 1
    return (
        heads if isinstance(heads, list) else [heads * (i % every == every - 1) for i in range(min(header.layers, 512))]
    )


def kv_bytes(header: Header, window: int, kv_type: str, heads: int | None = None) -> int:
    heads = sum(_kv_heads(header)) if heads is None else heads
    return int(cells_for(window_of(header, window)) * heads * sum(_head_sizes(header)) * KV_BYTES[kv_type])


def state_bytes(header: Header) -> int:
    """One sequence's recurrent state: Mamba's or a delta net's, LFM2's convolutions, or RWKV's."""
    names = ("conv_kernel", "inner_size", "state_size", "group_count")
    kernel, inner, size, groups = (header.setting(f"ssm.{name}") for name in names)
    columns = max(0, header.setting("shortconv.l_cache") - 1) + header.setting("wkv.head_size")
    floats = (
        size * inner + max(0, kernel - 1) * (inner + 2 * groups * size) + columns * header.setting("embedding_length")
    )
    return int(4 * floats * (_kv_heads(header)[: header.layers].count(0) or header.layers))


def sizes(layout: Layout) -> list[int]:
    """Of the target and the draft, each with its caches and checkpoints."""
    target, draft, slots = layout.target, layout.draft, slots_for(layout.parallel)

    def model(header: Header, rollback: int) -> int:
        states = slots * (1 + rollback) + 3 * MOST_CHECKPOINTS
        return header.size + kv_bytes(header, layout.window, layout.kv_type) + states * state_bytes(header)

    if not draft or not layout.headed:
        return [model(target, layout.rollback), *([model(draft, 0)] if draft else [])]
    heads = {MTP: max(_kv_heads(draft), default=0), ASSISTANT: 0}.get(draft.sidecar or MTP)
    head = draft.size * bool(draft.sidecar) + kv_bytes(draft, layout.window, layout.kv_type, heads)
    return [model(target, layout.rollback), head]


def window_of(header: Header, wanted: int) -> int:
    return int(min(wanted, header.setting("context_length") or wanted))


def shortfall(layout: Layout, host_free: int, gpus: Sequence[Device]) -> str | None:
    """What is needed against what is free, if it is too much."""
    host, gpu = float(HOST_OVERHEAD), 0.0
    for header, size in list(zip((layout.target, layout.draft or layout.target), sizes(layout)))[
        layout.remote_target :
    ]:
        layers = header.setting("block_count") + 1
        offloaded = 0 if not gpus else 1 if layout.gpu_layers < 0 else min(1, layout.gpu_layers / layers)
        host, gpu = host + size * (1 - offloaded), gpu + size * offloaded
    gpu += GPU_OVERHEAD * (gpu > 0)
    if any(device.shares_host_memory for device in gpus):
        # One pool, counted once. A Jetson's driver calls the file cache used, so only the GPU's total binds.
        limits = [(host + gpu, host_free, "memory"), (gpu, sum(device.total for device in gpus), "GPU memory")]
    else:
        limits = [(host, host_free, "memory"), (gpu, sum(device.free for device in gpus), "GPU memory")]
    return next(
        (f"{size_text(need)} of {name} with {size_text(free)} free" for need, free, name in limits if need > free), None
    )


def _retreats(layout: Layout, fixed: set[str], has_gpu: bool) -> Iterator[tuple[str, Layout]]:
    headers = filter(None, [layout.target, layout.draft])
    if "kv_type" not in fixed and all(size % 32 == 0 for header in headers for size in _head_sizes(header)):
        yield "kv", (layout := replace(layout, kv_type="q8_0"))
    if state_bytes(layout.target) > 2**20:
        yield "rollback", (layout := replace(layout, rollback=0))
    if layout.draft:
        yield "draft", (layout := replace(layout, draft=None))
    while "ctx" not in fixed and layout.window > SMALLEST_WINDOW:
        yield "ctx", (layout := replace(layout, window=max(SMALLEST_WINDOW, layout.window // 2)))
    if has_gpu and "gpu_layers" not in fixed:
        for layers in range(layout.target.setting("block_count"), -1, -1):
            yield "gpu", (layout := replace(layout, gpu_layers=layers))


def fit(layout: Layout, fixed: set[str], host_free: int, gpus: Sequence[Device]) -> tuple[Layout, str | None]:
    """A layout that fits, and a notice if it differs. Settings named in `fixed` were the user's own."""
    wanted = least = shortfall(layout, host_free, gpus)
    if wanted is None:
        return layout, None
    steps = {}
    for step, smaller in _retreats(layout, fixed, bool(gpus)):
        steps[step] = {
            "kv": "quantized the KV cache to q8_0",
            "rollback": "kept no recurrent states for rolling back",
            "draft": "dropped the draft",
            "ctx": f"shrank the context to {smaller.window} tokens",
            "gpu": f"kept {smaller.gpu_layers} layers on the GPU",
        }[step]
        if (least := shortfall(smaller, host_free, gpus)) is None:
            return smaller, f"This needs {wanted}, so edge-smcsd {', and '.join(steps.values())}."
    remedies = {"ctx": "lower --ctx, ", "kv_type": "set --kv-type q8_0, ", "gpu_layers": "lower --gpu-layers, "}
    advice = "".join(remedy for name, remedy in remedies.items() if name in fixed)
    raise ModelError(f"{layout.target.path.name} needs {least}; {advice}close other programs or use a smaller model")
