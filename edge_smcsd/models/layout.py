"""How a pair is laid out in memory, and what that takes."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import files
from ..caches.recurrent import MOST_CHECKPOINTS
from ..llama import runtime
from ..llama.devices.accounting import Memory, memory_of
from ..llama.gguf.header import Header
from ..llama.gguf.pairing import is_head_of
from ..llama.model import LlamaModel
from ..llama.opening import open_pair
from ..llama.recurrent import slots_for
from ..llama.runtime import Device
from ..llama.vetting.head_trial import vet_head
from ..llama.vetting.rehearsal import Crash, rehearse
from ..llama.vetting.trial import vet
from ..llama.weights import Placement
from ..settings import DEFAULTS

VERSION = 1  # of the saved needs
_PLACED = ("window", "kv_type", "gpu_layers", "parallel", "rollback", "cpu_experts")
EMBEDDING_WINDOW = 2048  # by default. A text is read in one pass, whose scratch grows with its square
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
    cpu_experts: int = 0

    @property
    def headers(self) -> list[Header]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def headed(self) -> bool:
        return bool(self.draft and is_head_of(self.target, self.draft))

    def placement(self, gpus: Sequence[Device], threads: int = 1, kernels: bool = False) -> Placement:
        shared = {name: getattr(self, name) for name in _PLACED}
        return Placement(threads=threads, devices=tuple(gpus), kernels=kernels, **shared)


def layout_of(models: Sequence[LlamaModel]) -> Layout:
    placement, draft = models[0].placement, next((model.header for model in models[1:]), None)
    remote = any(device.name.startswith("RPC") for device in placement.devices)
    return Layout(models[0].header, draft, remote_target=remote, **{name: getattr(placement, name) for name in _PLACED})


def wanted_layout(headers: Sequence[Header], own_ctx: int | None = None, given: Mapping[str, Any] = {}) -> Layout:
    """For a target and perhaps a draft. Options that are `given` come before the model's own, and the defaults last."""
    chosen, (target, *draft) = {**DEFAULTS, "ctx": own_ctx or DEFAULTS["ctx"], **given}, headers
    window = target.window(EMBEDDING_WINDOW if target.embeds and not (own_ctx or "ctx" in given) else chosen["ctx"])
    parallel, row = chosen["parallel"], slots_for(chosen["parallel"]) * state_bytes(target)
    rollback = next((rows for rows in ROLLBACKS if rows * row <= SNAPSHOT_SHARE * target.size), ROLLBACKS[-1])
    layout = Layout(target, next(iter(draft), None), window, chosen["kv_type"], chosen["gpu_layers"])
    return replace(layout, parallel=parallel, rollback=rollback)


def _recurrent_layers(header: Header) -> int:
    heads = header.setting("attention.head_count_kv", header.setting("attention.head_count"))
    if isinstance(heads, list):
        return heads[: header.layers].count(0) or header.layers
    return int(header.layers - header.layers // (header.setting("full_attention_interval") or header.layers + 1))


def state_bytes(header: Header) -> int:
    """One sequence's recurrent state: Mamba's or a delta net's, LFM2's convolutions, or RWKV's."""
    names = ("conv_kernel", "inner_size", "state_size", "group_count")
    kernel, inner, size, groups = (header.setting(f"ssm.{name}") for name in names)
    columns = max(0, header.setting("shortconv.l_cache") - 1) + header.setting("wkv.head_size")
    floats = (
        size * inner + max(0, kernel - 1) * (inner + 2 * groups * size) + columns * header.setting("embedding_length")
    )
    return int(4 * floats * _recurrent_layers(header))


def gpu_crash(layout: Layout, gpus: Sequence[Device]) -> Crash | None:
    """`needs` opens the GPUs in this process, which a faulty driver would end. So a child does that first."""
    placement = replace(layout.placement(gpus), simulated=True)
    return rehearse(layout.headers, placement) if placement.offloaded and not layout.target.embeds else None


def sound_gpus(layout: Layout) -> list[Device]:
    gpus = runtime.gpus()
    return [] if gpu_crash(layout, gpus) else gpus


def _simulated(layout: Layout, placement: Placement) -> list[Memory]:
    vet(layout.target.path)
    if layout.draft:
        vet_head(layout.target, layout.draft) if layout.headed else vet(layout.draft.path)
    with contextlib.ExitStack() as stack:
        pair = open_pair(layout.target, layout.draft, placement)
        target, *draft = (stack.enter_context(contextlib.closing(model)) for model in pair)
        return [memory_of(target), *(memory_of(one, one.weights is not target.weights) for one in draft)]


def needs(layout: Layout, gpus: Sequence[Device]) -> list[Memory]:
    """Of the target and any draft, with their checkpoints. llama.cpp is asked once, and its answer is kept."""
    placement = replace(layout.placement(gpus), simulated=True)
    headers = layout.headers
    key = [files.identity(header.path) for header in headers], replace(placement, devices=()), runtime.build_id()
    devices = [gpu.description for gpu in gpus], os.environ.get("LLAMA_KV_ROWS_DISABLE")
    memo = files.Memo(files.cache_folder() / "needs", (key, devices), VERSION)
    try:
        saved = memo.read()["models"]
        found = [Memory(*map(int, saved[i])) for i in range(len(headers))]
    except (LookupError, TypeError, ValueError, OverflowError):
        found = _simulated(layout, placement)
        memo.write({"models": found})
    for i, header in enumerate(headers[: 1 if layout.headed else 2]):
        checkpoints = 3 * MOST_CHECKPOINTS * state_bytes(header)
        found[i] = Memory(found[i].host + checkpoints, found[i].gpu, found[i].held + checkpoints)
    return found
