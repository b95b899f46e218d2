"""Choose a draft for a target that came without one."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from pathlib import Path

from ..errors import ModelError
from ..llama.gguf.header import Header, read_header
from ..llama.gguf.pairing import mismatch
from .finder import HEAD_PREFIXES, is_head_file, is_main_file, on_disk
from .found import Found
from .layout import state_bytes

LARGEST_SHARE, BEST_SHARE = 0.5, 0.1  # of the target's bytes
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
    paths = [
        path for pattern in patterns for path in sorted(target.path.parent.glob(pattern)) if is_main_file(path.name)
    ]
    return [Found(path.stem, path) for path in sorted(paths, key=lambda path: not is_head_file(path))[:MOST_NEIGHBOURS]]


def _headers(models: Iterable[Found], largest: float) -> Iterator[tuple[Found, Header]]:
    for model in models:
        with contextlib.suppress(ModelError, OSError):
            if not model.problem and model.path.stat().st_size <= largest:
                yield model, read_header(model.path)


def _heads(target: Header) -> list[Found]:
    """A head is trained for one model, so only those beside it count, and the one with the likest name is first."""
    own = [Found("its own MTP layer", target.path)] if target.has_mtp else []
    # Publishers put large quantizations, and some of their heads, in folders of their own.
    near = _beside(target, "*.gguf", "MTP/*.gguf", *(f"../{prefix}*.gguf" for prefix in (*HEAD_PREFIXES, "MTP/")))
    fitting = [one for one, header in _headers(near, target.size) if header.sidecar and not mismatch(target, header)]
    return own + sorted(
        fitting, key=lambda one: -SequenceMatcher(None, one.name.lower(), target.path.stem.lower()).ratio()
    )


def candidates(target: Header, stored: Path | None = None) -> list[Found]:
    """The compatible heads and models on the disk, likeliest to be fastest first. A store may have named one."""
    ranked: dict[Path, tuple[bool, float, Found]] = {}
    for model, header in _headers((*on_disk(), *_beside(target, "*.gguf")), LARGEST_SHARE * target.size):
        smaller = header.size <= LARGEST_SHARE * target.size and header.parameters < target.parameters
        costly = state_bytes(header) and not state_bytes(target)  # it would keep the target to one branch
        if smaller and not (header.other_purpose or costly or mismatch(target, header)):
            # A chat model is drafted best by a chat model.
            unlike = len({"tokenizer.chat_template" in one.metadata for one in (header, target)}) > 1
            distance = abs(math.log(header.size / target.size / BEST_SHARE))
            ranked.setdefault(model.path.resolve(), (unlike, distance, model))
    models = [model for *_, model in sorted(ranked.values(), key=lambda entry: entry[:2])]
    return [*([Found("the draft that came with it", stored)] if stored else []), *_heads(target), *models]


def advice(target: Header) -> str:
    draft = FAMILY_DRAFTS.get((target.architecture, str(target.metadata.get("tokenizer.ggml.pre", "default"))))
    hint = f" For more speed: edge-smcsd pull {draft}" if draft and target.parameters > 1.5e9 else ""
    return f"No draft for this model is on the disk, so it drafts from the context alone.{hint}"
