"""What `show` tells of a model. A server tells it too, so it names files without their folders."""

import os
from typing import Any

from ..media.medium import AUDIO, IMAGE
from ..text.templates import traits
from .inventory import Entry


def template_of(entry: Entry) -> str:
    return str(entry.headers[0].metadata.get("tokenizer.chat_template", ""))


def capabilities(entry: Entry) -> list[str]:
    """In Ollama's words."""
    target = entry.headers[0]
    if target.pools:
        return ["embedding" if target.embeds else "reranking"]
    able = {"completion": True, "insert": entry.fills_in_the_middle(), **traits.capabilities(template_of(entry))}
    able |= {"vision": IMAGE in entry.inputs, "audio": AUDIO in entry.inputs}
    return [name for name, present in able.items() if present]


def parameters_text(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"


def description(entry: Entry, window: int) -> dict[str, Any]:
    target = entry.headers[0]
    options = {name: str(value) if value == float("inf") else value for name, value in entry.found.options.items()}
    if "lora" in options:
        options["lora"] = list(map(os.path.basename, options["lora"]))
    for name in ("chat_template", "mmproj"):
        if os.path.isabs(options.get(name, "")):
            options[name] = os.path.basename(options[name])
    return {
        "name": entry.name,
        "files": [header.path.name for header in entry.headers],
        "projector": entry.projector.header.path.name if entry.projector else None,
        "size": entry.size,
        "architecture": target.architecture,
        "parameters": parameters_text(target.parameters),
        "quantization": target.quantization,
        "context": window,
        "trained_context": target.setting("context_length"),
        "capabilities": capabilities(entry),
        "set_up": options,
    }
