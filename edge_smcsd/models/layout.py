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
from ..llama.gguf.header import MTP, Header
from ..llama.gguf.pairing import is_head_of
from ..llama.gguf.projector import FIXED_TOKENS, ProjectorFile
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
CHECKPOINTED = 3  # conversations: the two in the prompt cache, and one under way
FLOAT_BYTES = 4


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
    projector: ProjectorFile | None = None
    asked_image_tokens: int | None = None

    @property
    def image_tokens(self) -> int:
        """The most for one picture."""
        usual = self.projector.usual_tokens(self.window) if self.projector else 0
        return min(self.asked_image_tokens or usual, self.window)

    @property
    def headers(self) -> list[Header]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def headed(self) -> bool:
        return bool(self.draft and is_head_of(self.target, self.draft))

    @property
    def head(self) -> str | None:
        """Its kind, if the draft is one."""
        if self.draft and self.headed:
            return self.draft.sidecar or MTP
        return None

    def placement(self, gpus: Sequence[Device], threads: int = 1, kernels: bool = False) -> Placement:
        shared = {name: getattr(self, name) for name in _PLACED}
        if self.projector:
            shared["piece_rows"] = max(self.image_tokens, FIXED_TOKENS)
            shared["pieces_in_one_pass"] = self.projector.attends_both_ways
        return Placement(threads=threads, devices=tuple(gpus), kernels=kernels, **shared)


def layout_of(models: Sequence[LlamaModel]) -> Layout:
    placement = models[0].placement
    draft = models[1].header if len(models) > 1 else None
    shared = {name: getattr(placement, name) for name in _PLACED}
    return Layout(target=models[0].header, draft=draft, remote_target=placement.remote, **shared)


def wanted_layout(
    headers: Sequence[Header],
    own_ctx: int | None = None,
    given: Mapping[str, Any] = {},
    projector: ProjectorFile | None = None,
) -> Layout:
    """For a target and perhaps a draft. Options that are `given` come before the model's own, and the defaults last."""
    target = headers[0]
    effective = {**DEFAULTS, **given}
    usual_ctx = EMBEDDING_WINDOW if target.pools else DEFAULTS["ctx"]
    return Layout(
        target=target,
        draft=headers[1] if len(headers) > 1 else None,
        window=target.window(given.get("ctx") or own_ctx or usual_ctx),
        kv_type=effective["kv_type"],
        gpu_layers=effective["gpu_layers"],
        parallel=effective["parallel"],
        rollback=_affordable_rollback(target, effective["parallel"]),
        projector=projector,
        asked_image_tokens=effective["image_tokens"],
    )


def _affordable_rollback(target: Header, parallel: int) -> int:
    bytes_a_row = slots_for(parallel) * state_bytes(target)
    return next((rows for rows in ROLLBACKS if rows * bytes_a_row <= SNAPSHOT_SHARE * target.size), ROLLBACKS[-1])


def _recurrent_layers(header: Header) -> int:
    """A file marks them as layers without KV heads, or says that every nth has attention."""
    heads = header.setting("attention.head_count_kv", header.setting("attention.head_count"))
    if isinstance(heads, list):
        return heads[: header.layers].count(0) or header.layers
    interval = header.setting("full_attention_interval")
    attention_layers = header.layers // interval if interval else 0
    return int(header.layers - attention_layers)


def state_bytes(header: Header) -> int:
    """One sequence's recurrent state: Mamba's or a delta net's, LFM2's convolutions, or RWKV's."""
    inner = header.setting("ssm.inner_size")
    size = header.setting("ssm.state_size")
    channels = inner + 2 * header.setting("ssm.group_count") * size
    state_space = size * inner + max(0, header.setting("ssm.conv_kernel") - 1) * channels
    width = header.setting("embedding_length")
    short_convolution = max(0, header.setting("shortconv.l_cache") - 1) * width
    rwkv = header.setting("wkv.head_size") * width
    return int(FLOAT_BYTES * (state_space + short_convolution + rwkv) * _recurrent_layers(header))


def gpu_crash(layout: Layout, gpus: Sequence[Device]) -> Crash | None:
    """`needs` opens the GPUs in this process, which a faulty driver would end. So a child does that first."""
    placement = replace(layout.placement(gpus), simulated=True)
    return rehearse(layout.headers, placement) if placement.offloaded and not layout.target.pools else None


def sound_gpus(layout: Layout) -> list[Device]:
    gpus = runtime.gpus()
    return [] if gpu_crash(layout, gpus) else gpus


def _simulated(layout: Layout, placement: Placement) -> list[Memory]:
    vet(layout.target.path)
    if layout.draft:
        if layout.headed:
            vet_head(layout.target, layout.draft)
        else:
            vet(layout.draft.path)
    models: list[LlamaModel] = []
    found = []
    with contextlib.ExitStack() as stack, runtime.recording() as log:
        for model in open_pair(layout.target, layout.draft, placement):
            stack.callback(model.close)
            # A head inside the target's file has no weights of its own.
            has_weights = all(model.weights is not earlier.weights for earlier in models)
            found.append(memory_of(model, "".join(log), has_weights))
            models.append(model)
            log.clear()
    return found


def needs(layout: Layout, gpus: Sequence[Device]) -> list[Memory]:
    """Of the target and any draft, with their checkpoints. llama.cpp is asked once, and its answer is kept."""
    placement = replace(layout.placement(gpus), simulated=True)
    headers = layout.headers
    key = {
        "files": [header.identity for header in headers],
        "placement": replace(placement, devices=()),  # their free memory changes
        "gpus": [gpu.description for gpu in gpus],
        "llama.cpp": runtime.build_id(),
        "LLAMA_KV_ROWS_DISABLE": os.environ.get("LLAMA_KV_ROWS_DISABLE"),
    }
    memo = files.Memo(files.cache_folder() / "needs", key, VERSION)
    try:
        saved = memo.read()["models"]
        found = [Memory(*map(int, saved[i])) for i in range(len(headers))]
    except (LookupError, TypeError, ValueError, OverflowError):
        found = _simulated(layout, placement)
        memo.write({"models": found})
    with_states = [layout.target] if layout.headed else headers
    for i, header in enumerate(with_states):
        checkpoints = CHECKPOINTED * MOST_CHECKPOINTS * state_bytes(header)
        found[i] = Memory(host=found[i].host + checkpoints, gpu=found[i].gpu, held=found[i].held + checkpoints)
    beside = sum(adapter.path.stat().st_size for adapter in layout.target.adapters)
    if layout.projector:  # though it loads only at the first picture
        beside += layout.projector.memory(layout.image_tokens)
    on_gpu = beside if placement.offloaded else 0
    found[0] = Memory(host=found[0].host + beside - on_gpu, gpu=found[0].gpu + on_gpu, held=found[0].held + beside)
    return found
