"""Ollama's routes for describing models."""

import asyncio
import hashlib
import json
import time
from datetime import datetime, timezone
from typing import Any

from fastapi import APIRouter, Request, Response

from ...models.inventory import Entry
from ...text.reasoning import block_of
from ..registry import ModelRegistry
from ..wire import Body, Refusal, json_response, read_body

API_VERSION = "0.12.11"  # clients switch features on by Ollama's version, so this is the one whose routes we speak
CENTURY = 100 * 365 * 86400
router = APIRouter(prefix="/api")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _details(entry: Entry) -> dict[str, Any]:
    target = entry.headers[0]
    size = f"{target.parameters / 1e9:.1f}B" if target.parameters >= 1e9 else f"{target.parameters / 1e6:.0f}M"
    family = {"family": target.architecture, "families": [target.architecture]}
    return {
        "parent_model": "",
        "format": "gguf",
        **family,
        "parameter_size": size,
        "quantization_level": target.quantization,
    }


def _summary(name: str, entry: Entry) -> dict[str, Any]:
    tagged = name if ":" in name else f"{name}:latest"
    digest = hashlib.sha256(ascii((entry.name, entry.size, entry.modified)).encode()).hexdigest()
    facts = {"modified_at": timestamp(entry.modified), "size": entry.size, "digest": digest, "details": _details(entry)}
    return {"name": tagged, "model": tagged, **facts}


@router.get("/version")
async def version() -> Response:
    return json_response({"version": API_VERSION})


@router.get("/tags")
def tags(request: Request) -> Response:
    return json_response({"models": [_summary(*item) for item in request.app.state.service.registry.offered().items()]})


@router.get("/ps")
async def running(request: Request) -> Response:
    models = [
        {
            **_summary(loaded.entry.name, loaded.entry),
            "size_vram": loaded.entry.size if loaded.llm.info.gpu_layers else 0,
            "context_length": loaded.llm.info.ctx,
            "expires_at": timestamp(time.time() + min(CENTURY, loaded.expires - time.monotonic())),
        }
        for loaded in request.app.state.service.registry.loaded()
    ]
    return json_response({"models": models})


class Show(Body):
    model: str | None = None
    name: str | None = None


def _show(registry: ModelRegistry, name: str | None) -> dict[str, Any]:
    entry = registry.find(name)
    target, window = entry.headers[0], registry.window(entry)
    template, fills = str(target.metadata.get("tokenizer.chat_template", "")), entry.fills_in_the_middle()
    stops = [f"stop {json.dumps(stop)}" for stop in entry.found.settings.get("stop", ())]
    capabilities = {"completion": True, "tools": True, "insert": fills, "thinking": block_of(template)}
    return {
        "modified_at": timestamp(entry.modified),
        # Clients look for these words in the template.
        "template": template + "{# tools" + " .Suffix" * fills + " #}",
        "system": entry.found.system or "",
        "parameters": "\n".join([f"num_ctx {window}", *stops]),
        "details": _details(entry),
        "capabilities": [name for name, present in capabilities.items() if present],
        "model_info": {
            "general.architecture": target.architecture,
            "general.parameter_count": target.parameters,
            f"{target.architecture}.context_length": window,
        },
    }


@router.post("/show")
async def show(request: Request) -> Response:
    body = await read_body(request, Show)
    return json_response(await asyncio.to_thread(_show, request.app.state.service.registry, body.model or body.name))


@router.post("/pull")
async def pull() -> Response:
    raise Refusal(403, "requests cannot download models; run `edge-smcsd pull NAME` on the server")
