"""Choose a draft for a target that came without one."""

import math
from pathlib import Path

from ..errors import ModelError
from ..llama.header import Header, read_header
from ..llama.pairing import mismatch
from .finder import is_main_file, on_disk
from .found import Found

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


def _recurrent(header: Header) -> bool:
    return any(f".{part}." in key for key in header.metadata for part in ("ssm", "wkv", "shortconv"))


def candidates(target: Header) -> list[Found]:
    """The compatible models on the disk and beside the target, likeliest to be fastest first."""
    beside = [Found(path.stem, path) for path in sorted(target.path.parent.glob("*.gguf")) if is_main_file(path.name)]
    ranked: dict[Path, tuple[bool, float, Found]] = {}
    for model in () if _recurrent(target) else (*on_disk(), *beside[:MOST_NEIGHBOURS]):
        try:
            if model.problem or model.path.stat().st_size > LARGEST_SHARE * target.size:
                continue
            header = read_header(model.path)
            smaller = header.size <= LARGEST_SHARE * target.size and header.parameters < target.parameters
            if smaller and not (header.other_purpose or _recurrent(header) or mismatch(target, header)):
                # A chat model is drafted best by a chat model.
                unlike = len({"tokenizer.chat_template" in one.metadata for one in (header, target)}) > 1
                distance = abs(math.log(header.size / target.size / BEST_SHARE))
                ranked.setdefault(model.path.resolve(), (unlike, distance, model))
        except (ModelError, OSError):
            continue
    return [model for *_, model in sorted(ranked.values(), key=lambda entry: entry[:2])]


def advice(target: Header) -> str | None:
    if _recurrent(target):
        return None
    draft = FAMILY_DRAFTS.get((target.architecture, str(target.metadata.get("tokenizer.ggml.pre", "default"))))
    hint = f" For more speed: edge-smcsd pull {draft}" if draft and target.parameters > 1.5e9 else ""
    return f"No draft for this model is on the disk, so it drafts from the context alone.{hint}"
