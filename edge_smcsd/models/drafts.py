"""Choose a draft for a target that came without one."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from ..errors import ModelError
from ..llama.gguf.header import Header, read_header
from ..llama.gguf.pairing import mismatch
from .finder import HEAD_PREFIXES, is_head_file, is_main_file, on_disk
from .found import Found
from .layout import state_bytes

# Of the target's bytes.
LARGEST_SHARE = 0.5
BEST_SHARE = 0.1
SMALLEST_TARGET = 1.5e9  # parameters: for a smaller one no draft is advised
MOST_NEIGHBOURS = 32
# By the target's architecture and pre-tokenizer.
FAMILY_DRAFTS = {
    ("llama", "smollm"): "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0",
    ("llama", "llama-bpe"): "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M",
    ("qwen2", "qwen2"): "Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0",
    ("qwen3", "qwen2"): "Qwen/Qwen3-0.6B-GGUF:Q8_0",
    ("qwen3moe", "qwen2"): "Qwen/Qwen3-0.6B-GGUF:Q8_0",
    ("gemma3", "default"): "ggml-org/gemma-3-270m-it-GGUF:Q8_0",
}


def _beside(target: Header, *patterns: str) -> list[Found]:
    """Heads come first, so that a crowded folder does not hide them."""
    paths = [path for pattern in patterns for path in sorted(target.path.parent.glob(pattern))]
    paths = [path for path in paths if is_main_file(path.name)]
    paths.sort(key=is_head_file, reverse=True)
    return [Found(path.stem, path) for path in paths[:MOST_NEIGHBOURS]]


def _headers(models: Iterable[Found], largest: float) -> Iterator[tuple[Found, Header]]:
    for model in models:
        with contextlib.suppress(ModelError, OSError):
            if model.path.stat().st_size <= largest:
                yield model, read_header(model.path)


def _heads(target: Header) -> list[Found]:
    """A head is trained for one model, so only those beside it count, and the one with the likest name is first."""
    own = [Found("its own MTP layer", target.path)] if target.has_mtp else []
    # Publishers put large quantizations, and some of their heads, in folders of their own.
    near = _beside(target, "*.gguf", "MTP/*.gguf", *(f"../{prefix}*.gguf" for prefix in (*HEAD_PREFIXES, "MTP/")))
    fitting = [one for one, header in _headers(near, target.size) if header.sidecar and not mismatch(target, header)]

    def likeness(head: Found) -> float:
        return SequenceMatcher(None, head.name.lower(), target.path.stem.lower()).ratio()

    return own + sorted(fitting, key=likeness, reverse=True)


def _can_draft(target: Header, draft: Header) -> bool:
    if draft.size > LARGEST_SHARE * target.size or draft.parameters >= target.parameters or draft.other_purpose:
        return False
    if state_bytes(draft) and not state_bytes(target):
        return False  # it would keep the target to one branch
    return mismatch(target, draft) is None


class _Rank(NamedTuple):
    """The lowest is best."""

    unlike: bool  # a chat model is drafted best by a chat model
    distance: float  # from the best size


def _rank(target: Header, draft: Header) -> _Rank:
    key = "tokenizer.chat_template"
    return _Rank(
        unlike=(key in draft.metadata) != (key in target.metadata),
        distance=abs(math.log(draft.size / target.size / BEST_SHARE)),
    )


def _models(target: Header) -> list[Found]:
    models: dict[Path, Found] = {}  # one file may have several names
    ranks: dict[Path, _Rank] = {}
    for model, header in _headers((*on_disk(), *_beside(target, "*.gguf")), LARGEST_SHARE * target.size):
        path = model.path.resolve()
        if path not in models and _can_draft(target, header):
            models[path] = model
            ranks[path] = _rank(target, header)
    return [models[path] for path in sorted(models, key=ranks.__getitem__)]


def candidates(target: Header, stored: Path | None = None) -> list[Found]:
    """The compatible heads and models on the disk, likeliest to be fastest first. A store may have named one."""
    named = [Found("the draft that came with it", stored)] if stored else []
    return [*named, *_heads(target), *_models(target)]


def advice(target: Header) -> str:
    pre_tokenizer = str(target.metadata.get("tokenizer.ggml.pre", "default"))
    draft = FAMILY_DRAFTS.get((target.architecture, pre_tokenizer))
    hint = f" For more speed: edge-smcsd pull {draft}" if draft and target.parameters > SMALLEST_TARGET else ""
    return f"No draft for this model is on the disk, so it drafts from the context alone.{hint}"
