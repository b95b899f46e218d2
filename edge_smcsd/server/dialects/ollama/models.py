"""The routes that list and describe models."""

import asyncio
import hashlib
import json
import time

from fastapi import APIRouter, Request, Response

from ....models.description import description, parameters_text, template_of
from ....models.inventory import Entry
from ....settings import OLLAMA_OPTIONS
from ...journal import Visit
from ...registry import ModelRegistry, Resident
from ...service import Service
from ...wire import Body, Json, json_response, read_body
from .framing import timestamp

API_VERSION = "0.14.0"  # clients switch features on by Ollama's version. This one has Responses and Messages
CENTURY = 100 * 365 * 86400  # seconds: as Ollama says "never"
router = APIRouter()


def _details(entry: Entry) -> Json:
    target = entry.headers[0]
    return {
        "parent_model": "",
        "format": "gguf",
        "family": target.architecture,
        "families": [target.architecture],
        "parameter_size": parameters_text(target.parameters),
        "quantization_level": target.quantization,
    }


def _summary(name: str, entry: Entry) -> Json:
    tagged = name if ":" in name else f"{name}:latest"
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": timestamp(entry.modified),
        "size": entry.size,
        "digest": hashlib.sha256(ascii((entry.name, entry.size, entry.modified)).encode()).hexdigest(),
        "details": _details(entry),
        "input_modalities": entry.inputs,  # our own
    }


@router.api_route("/version", methods=["GET", "HEAD"])
async def version() -> Response:
    return json_response({"version": API_VERSION})


@router.api_route("/tags", methods=["GET", "HEAD"])
def tags(request: Request) -> Response:
    offered = request.app.state.service.registry.names.listed()
    return json_response({"models": [_summary(name, entry) for name, entry in offered.items()]})


def _running(loaded: Resident, service: Service) -> Json:
    seconds_left = 0 if loaded.leaving else min(CENTURY, loaded.expires - time.monotonic())
    info = loaded.llm.info
    reading = filter(None, (exchange.reading for exchange in service.exchanges if exchange.loaded is loaded))
    holder = next((other for other in service.registry.loaded() if other.memory_key == loaded.memory_key), loaded)
    return {
        **_summary(loaded.entry.name, loaded.entry),
        "size_vram": loaded.entry.size if info.gpu_layers else 0,
        "context_length": info.ctx,
        "expires_at": timestamp(time.time() + seconds_left),
        # Our own.
        "memory": info.memory,
        "shares_memory_with": None if holder is loaded else holder.entry.name,
        "gpu_layers": info.gpu_layers,
        "requests": loaded.users,
        "reading": [{"processed": done, "total": total} for done, total in reading],
        "expires_in": None if seconds_left == CENTURY else max(0.0, seconds_left),
    }


@router.get("/ps")
async def running(request: Request) -> Response:
    service: Service = request.app.state.service
    return json_response({"models": [_running(loaded, service) for loaded in service.registry.loaded()]})


class ShowBody(Body):
    model: str | None = None
    name: str | None = None  # of older clients


def _with_hints(template: str, capabilities: list[str]) -> str:
    """Clients look for these words in the template, so a comment holds them."""
    hints = ""
    if "tools" in capabilities:
        hints += " tools"
    if "insert" in capabilities:
        hints += " .Suffix"
    return template + "{#" + hints + " #}"


def _show(registry: ModelRegistry, name: str | None) -> Json:
    entry = registry.names.find(name)
    target = entry.headers[0]
    window = registry.window(entry)
    described = description(entry, window)
    capabilities = described["capabilities"]
    options = entry.found.options
    parameters = [f"num_ctx {window}"]
    for theirs, ours in OLLAMA_OPTIONS.items():
        values = options.get(ours, []) if ours == "stop" else [options.get(ours)]
        parameters += [f"{theirs} {json.dumps(value)}" for value in values if value is not None]
    return {
        "modified_at": timestamp(entry.modified),
        "template": _with_hints(template_of(entry), capabilities),
        "system": options.get("system", ""),
        "parameters": "\n".join(parameters),
        "description": described,  # our own
        "details": _details(entry),
        "capabilities": capabilities,
        "model_info": {
            "general.architecture": target.architecture,
            "general.parameter_count": target.parameters,
            f"{target.architecture}.context_length": window,
            f"{target.architecture}.embedding_length": target.setting("embedding_length"),
        },
    }


@router.post("/show")
async def show(request: Request) -> Response:
    body = await read_body(request, ShowBody)
    shown = await asyncio.to_thread(_show, request.app.state.service.registry, body.model or body.name)
    Visit.of(request.scope).model = shown["description"]["name"]
    return json_response(shown)
