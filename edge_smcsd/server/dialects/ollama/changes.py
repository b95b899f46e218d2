"""The routes that pull models, and that make, copy and delete names. None takes a path or deletes a model's file."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import AliasChoices, Field

from ....errors import InputError
from ....models import creation, resolve
from ....models.modelfile import UNUSED, from_parameters
from ...journal import Visit
from ...pulling import Download, Pull
from ...registry import ModelRegistry
from ...service import Service
from ...wire import Body, Json, Refusal, json_response, read_body
from .framing import FRAMING, frame

REPORT_SECONDS = 0.25
_SUCCESS = {"status": "success"}
router = APIRouter()


class NameBody(Body):
    model: str = Field(validation_alias=AliasChoices("model", "name"))  # older clients say the second
    stream: bool = True


def _allowed(request: Request) -> Service:
    service: Service = request.app.state.service
    service.pulls.check()
    return service


def _progress(download: Download, done: int) -> Json:
    # Clients keep a bar for each digest.
    digest = hashlib.sha256(repr(download).encode()).hexdigest()
    return {
        "status": f"pulling {download.file}",
        "digest": f"sha256:{digest}",
        "total": download.size,
        "completed": done,
    }


async def _lines(pull: Pull, visit: Visit) -> AsyncIterator[str]:
    yield frame({"status": "pulling"})
    told: dict[Download, int] = {}
    is_over = False
    while not is_over:
        await asyncio.wait([asyncio.wrap_future(pull.done)], timeout=REPORT_SECONDS)
        is_over = pull.done.done()  # first, so that the last counts are told
        news = [(download, done) for download, done in list(pull.arrived.items()) if told.get(download) != done]
        told.update(news)
        for download, done in news:
            yield frame(_progress(download, done))
        if not news and not is_over:  # a client gives up on a silent server
            yield frame(_progress(*list(told.items())[-1]) if told else {"status": "pulling"})
    visit.reason = pull.done.result() or ""
    yield frame({"error": visit.reason} if visit.reason else _SUCCESS)


@router.post("/pull")
async def pull(request: Request) -> Response:
    service = _allowed(request)
    body = await read_body(request, NameBody)
    started = service.pulls.start(body.model)
    visit = Visit.of(request.scope)
    visit.model = started.name
    if body.stream:
        return StreamingResponse(_lines(started, visit), media_type=FRAMING.stream_type)
    if problem := await asyncio.shield(asyncio.wrap_future(started.done)):
        raise Refusal(502, problem)
    return json_response(_SUCCESS)


class CreateBody(NameBody):
    base: str | None = Field(None, alias="from")
    system: str | None = None
    parameters: Json = {}
    think: bool | None = None  # our own

    def create(self, registry: ModelRegistry) -> list[str]:
        """Gives notices of what is not used."""
        extra = self.model_extra or {}
        needing_files = (
            "files",
            "adapters",
            "draft_files",
            "quantize",
            "quantization",
            "modelfile",
            "path",
            "remote_host",
        )
        self.refuse(**{name: extra.get(name) for name in needing_files})
        recipe = from_parameters(self.parameters)
        if for_operator := recipe.values.keys() & {"threads", "gpu_layers"}:
            raise InputError(f"parameters: {min(for_operator)} is the server's to choose", "parameters")
        own = {"system": self.system, "think": self.think}
        values: dict[str, Any] = recipe.values | {key: value for key, value in own.items() if value is not None}
        if not self.base:
            raise InputError("from must name one of this server's models", "from")
        creation.create(self.model, values | registry.names.source_of(self.base))
        unused = [keyword for keyword in UNUSED if extra.get(keyword.lower()) or extra.get(f"{keyword.lower()}s")]
        return [*(f"{keyword} is not used: {UNUSED[keyword]}." for keyword in unused), *recipe.notices]


@router.post("/create")
async def create(request: Request) -> Response:
    service = _allowed(request)
    body = await read_body(request, CreateBody)
    notices = await asyncio.to_thread(body.create, service.registry)
    Visit.of(request.scope).model = body.model
    if not body.stream:
        return json_response({**_SUCCESS, "notices": notices})
    lines = [*({"status": notice} for notice in notices), _SUCCESS]
    return Response("".join(map(frame, lines)), media_type=FRAMING.stream_type)


class CopyBody(Body):
    source: str = Field(min_length=1)
    destination: str


@router.post("/copy")
async def copy(request: Request) -> Response:
    service = _allowed(request)
    body = await read_body(request, CopyBody)
    await asyncio.to_thread(lambda: creation.create(body.destination, service.registry.names.source_of(body.source)))
    Visit.of(request.scope).model = body.destination
    return Response()


def _delete(registry: ModelRegistry, name: str) -> None:
    if resolve.simplified(name) == resolve.simplified(registry.names.first_name):
        raise InputError(f"{registry.names.first_name} is the model that this server was started with", "model")
    if not creation.delete(name):
        entry = registry.names.find(name)
        problem = f"{entry.name} is no named set-up, and a request deletes no model's files"
        raise Refusal(400, f"{problem}; use `edge-smcsd rm` on the server's machine")
    registry.retire(name)


@router.delete("/delete")
async def delete(request: Request) -> Response:
    service = _allowed(request)
    body = await read_body(request, NameBody)
    await asyncio.to_thread(_delete, service.registry, body.model)
    Visit.of(request.scope).model = body.model
    return Response()
