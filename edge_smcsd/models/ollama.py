"""The models in Ollama's store, with the system prompt and parameters of their manifests."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..settings import OLLAMA_OPTIONS, from_ollama, resolve
from .found import Found

_LAYER = "application/vnd.ollama.image."


def _roots() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]


def _name(parts: tuple[str, ...]) -> str:
    host, namespace, model, tag = parts
    prefix = [host, namespace] if not host.endswith(".ollama.ai") else [] if namespace == "library" else [namespace]
    return "/".join([*prefix, f"{model}:{tag}"])


def _read(root: Path, manifest: Path, name: str) -> Found:
    layers: dict[str, Path] = {}
    for layer in json.loads(manifest.read_bytes())["layers"]:
        if not re.fullmatch(r"sha256[:-]\w+", layer["digest"]):
            raise ValueError("a layer's digest is malformed")
        layers[layer["mediaType"].removeprefix(_LAYER)] = root / "blobs" / layer["digest"].replace(":", "-")
    if "model" not in layers or not layers["model"].is_file():
        raise ValueError("it has no GGUF on the disk")
    options: dict[str, Any] = dict(json.loads(layers["params"].read_bytes())) if "params" in layers else {}
    settings, notices = from_ollama(options), []
    resolve(settings)
    if ignored := sorted(options.keys() - OLLAMA_OPTIONS.keys() - {"num_ctx"}):
        notices.append(f"{name} sets {', '.join(ignored)}, which edge-smcsd does not have.")
    notices += [
        f"{name} has a {kind} layer, which edge-smcsd does not use."
        for kind in ("projector", "messages")
        if kind in layers
    ]
    return Found(
        name,
        layers["model"],
        "Ollama",
        system=layers["system"].read_text("utf-8") if "system" in layers else None,
        ctx=int(options["num_ctx"]) if options.get("num_ctx", 0) >= 8 else None,
        settings=settings,
        notices=tuple(notices),
        problem="needs its adapter, which edge-smcsd cannot apply; merge it into the base model"
        if "adapter" in layers
        else None,
    )


def ollama_models(skipped: list[str]) -> Iterator[Found]:
    for root in _roots():
        try:
            manifests = sorted(root.glob("manifests/*/*/*/[!.]*"))
        except OSError as error:
            skipped.append(f"{root}: {error.strerror}")
            continue
        for manifest in manifests:
            name = _name(manifest.parts[-4:])
            try:
                yield _read(root, manifest, name)
            except (OSError, InputError, ValueError, LookupError, TypeError, AttributeError) as error:
                skipped.append(f"Ollama's {name} is damaged or incomplete: {error}")
