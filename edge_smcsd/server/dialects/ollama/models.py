"""The routes that list, describe and pull models."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from ....models.inventory import Entry
from ....text.templates import traits
from ...pulling import seconds_until
from ...registry import ModelRegistry, Resident
from ...service import Service
from ...wire import Body, Json, Refusal, json_response, read_body
from .framing import FRAMING, frame, timestamp

API_VERSION = "0.14.0"  # clients switch features on by Ollama's version. This one has Responses and Messages
CENTURY = 100 * 365 * 86400  # seconds: as Ollama says "never"
router = APIRouter()


def _details(entry: Entry) -> Json:
    target = entry.headers[0]
    size = f"{target.parameters / 1e9:.1f}B" if target.parameters >= 1e9 else f"{target.parameters / 1e6:.0f}M"
    return {
        "parent_model": "",
        "format": "gguf",
        "family": target.architecture,
        "families": [target.architecture],
        "parameter_size": size,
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
    }


@router.api_route("/version", methods=["GET", "HEAD"])
async def version() -> Response:
    return json_response({"version": API_VERSION})


@router.api_route("/tags", methods=["GET", "HEAD"])
def tags(request: Request) -> Response:
    offered = request.app.state.service.registry.listed()
    return json_response({"models": [_summary(name, entry) for name, entry in offered.items()]})


def _running(loaded: Resident) -> Json:
    seconds_left = min(CENTURY, loaded.expires - time.monotonic())
    return {
        **_summary(loaded.entry.name, loaded.entry),
        "size_vram": loaded.entry.size if loaded.llm.info.gpu_layers else 0,
        "context_length": loaded.llm.info.ctx,
        "expires_at": timestamp(time.time() + seconds_left),
    }


@router.get("/ps")
async def running(request: Request) -> Response:
    return json_response({"models": list(map(_running, request.app.state.service.registry.loaded()))})


class ShowBody(Body):
    model: str | None = None
    name: str | None = None  # of older clients


def _capabilities(entry: Entry, template: str) -> list[str]:
    if entry.headers[0].embeds:
        return ["embedding"]
    able = {"completion": True, "insert": entry.fills_in_the_middle(), **traits.capabilities(template)}
    return [name for name, present in able.items() if present]


def _with_hints(template: str, capabilities: list[str]) -> str:
    """Clients look for these words in the template, so a comment holds them."""
    hints = ""
    if "tools" in capabilities:
        hints += " tools"
    if "insert" in capabilities:
        hints += " .Suffix"
    return template + "{#" + hints + " #}"


def _show(registry: ModelRegistry, name: str | None) -> Json:
    entry = registry.find(name)
    target = entry.headers[0]
    window = registry.window(entry)
    template = str(target.metadata.get("tokenizer.chat_template", ""))
    capabilities = _capabilities(entry, template)
    stops = [f"stop {json.dumps(stop)}" for stop in entry.found.settings.get("stop", ())]
    return {
        "modified_at": timestamp(entry.modified),
        "template": _with_hints(template, capabilities),
        "system": entry.found.system or "",
        "parameters": "\n".join([f"num_ctx {window}", *stops]),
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
    return json_response(await asyncio.to_thread(_show, request.app.state.service.registry, body.model or body.name))


class PullBody(ShowBody):
    stream: bool = True


@router.post("/pull")
async def pull(request: Request) -> Response:
    service: Service = request.app.state.service
    service.pulls.check()
    body = await read_body(request, PullBody)
    done = service.pulls.start(body.model or body.name or "")

    async def lines() -> AsyncIterator[str]:
        async for _ in seconds_until(done):
            yield frame({"status": "pulling"})
        problem = done.result()
        yield frame({"error": problem} if problem else {"status": "success"})

    if body.stream:
        return StreamingResponse(lines(), media_type=FRAMING.stream_type)
    if problem := await asyncio.shield(asyncio.wrap_future(done)):
        raise Refusal(502, problem)
    return json_response({"status": "success"})
