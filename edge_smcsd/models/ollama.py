"""The models in Ollama's store, with the system prompt, parameters and adapters of their manifests."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..settings import OLLAMA_OPTIONS, from_ollama
from ..smc.method import resolve
from .found import Found

_LAYER = "application/vnd.ollama.image."
_RUNNERS = ("llamacpp", "ggml")  # whose manifests hold GGUFs, the best first
Layers = dict[str, list[Path]]  # their files, by their kind


def _roots() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    usual = (Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models"))
    return [root for root in usual if root.is_absolute()]  # on Windows the second is not, and anybody could make it


def _name(parts: tuple[str, ...]) -> str:
    """As Ollama shows it: without its own registry and library."""
    host, namespace, model, tag = parts
    if host != "ollama.com" and not host.endswith(".ollama.ai"):
        return f"{host}/{namespace}/{model}:{tag}"
    if namespace != "library":
        return f"{namespace}/{model}:{tag}"
    return f"{model}:{tag}"


def _blob(root: Path, entry: dict[str, str]) -> Path:
    if not re.fullmatch(r"sha256[:-]\w+", entry["digest"]):
        raise ValueError("a digest is malformed")
    return root / "blobs" / entry["digest"].replace(":", "-")


def _layers(root: Path, path: Path) -> Layers:
    manifest = json.loads(path.read_bytes())
    if "manifests" not in manifest:
        return _listed(root, path)
    # It lists one for each runner, of which only some are downloaded.
    blobs = (_blob(root, one) for runner in _RUNNERS for one in manifest["manifests"] if one.get("runner") == runner)
    for blob in blobs:
        layers = _listed(root, blob) if blob.is_file() else {}
        if "model" in layers:
            return layers
    return {}


def _listed(root: Path, manifest: Path) -> Layers:
    layers: Layers = {}
    for layer in json.loads(manifest.read_bytes())["layers"]:
        layers.setdefault(layer["mediaType"].removeprefix(_LAYER), []).append(_blob(root, layer))
    return layers


def _notices(name: str, options: dict[str, Any], layers: Layers) -> Iterator[str]:
    if ignored := sorted(options.keys() - OLLAMA_OPTIONS.keys() - {"num_ctx"}):
        yield f"{name} sets {', '.join(ignored)}, which edge-smcsd does not have."
    if "messages" in layers:
        yield f"{name} has a messages layer, which edge-smcsd does not use."


def _read(root: Path, manifest: Path, name: str) -> Found:
    layers = _layers(root, manifest)
    last = {kind: paths[-1] for kind, paths in layers.items()}
    if "model" not in last or not last["model"].is_file():
        raise ValueError("it has no GGUF on the disk")
    options: dict[str, Any] = dict(json.loads(last["params"].read_bytes())) if "params" in last else {}
    stored = from_ollama(options)
    resolve(stored)
    if "system" in last:
        stored["system"] = last["system"].read_text("utf-8")
    if options.get("num_ctx", 0) >= 8:
        stored["ctx"] = int(options["num_ctx"])
    if "adapter" in layers:
        stored["lora"] = [str(path.absolute()) for path in layers["adapter"]]
    return Found(
        name=name,
        path=last["model"],
        owner="Ollama",
        stored=stored,
        notices=tuple(_notices(name, options, layers)),
        draft=last.get("draft"),
        projector=last.get("projector"),
    )


def _manifests(root: Path) -> dict[str, Path]:
    """By their models' names. The newer tree wins."""
    paths = [path for tree in ("manifests", "manifests-v2") for path in sorted(root.glob(f"{tree}/*/*/*/[!.]*"))]
    return {_name(path.parts[-4:]): path for path in paths}


def ollama_models(skipped: list[str]) -> Iterator[Found]:
    for root in _roots():
        try:
            manifests = _manifests(root)
        except OSError as error:
            skipped.append(f"{root}: {error.strerror}")
            continue
        for name, manifest in manifests.items():
            try:
                yield _read(root, manifest, name)
            except (OSError, InputError, ValueError, LookupError, TypeError, AttributeError) as error:
                skipped.append(f"Ollama's {name} is damaged or incomplete: {error}")
