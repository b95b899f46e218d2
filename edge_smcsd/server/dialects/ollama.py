"""Ollama's routes."""

import asyncio
import dataclasses
import hashlib
import json
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Iterator
from datetime import datetime, timezone
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from ...api.llm import LLM
from ...api.reply import Chunk, Reply
from ...errors import InputError
from ...models.inventory import Entry
from ...settings import Settings, Speculation, from_ollama, pick
from ...text.templates import traits
from ...text.trimming import trimmed
from ..pulling import seconds_until
from ..registry import ModelRegistry
from ..service import Exchange, Service, Stream
from ..wire import (
    MOST_INPUTS,
    Body,
    Dialect,
    Json,
    Refusal,
    as_floats,
    describe_logprob,
    encode,
    json_response,
    read_body,
)

API_VERSION = "0.12.11"  # clients switch features on by Ollama's version, so this is the one whose routes we speak
CENTURY = 100 * 365 * 86400
OWN_SETTINGS = (*Speculation.__annotations__, "cache")
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_SPAN = rf"(\d+(?:\.\d+)?)({'|'.join(_UNITS)})"
router = APIRouter(prefix="/api")


def duration(value: float | str | None) -> float | None:
    """Seconds, from a number or from text such as "1h30m". Negative means for ever."""
    if isinstance(value, str):
        if len(value) > 40 or not re.fullmatch(rf"-?(?:(?:{_SPAN})+|\d+(?:\.\d+)?)", value):
            raise InputError('keep_alive must be seconds, or a duration such as "10m"', "keep_alive")
        spans = re.findall(_SPAN, value) or [(value.lstrip("-"), "s")]
        value = sum(float(number) * _UNITS[unit] for number, unit in spans) * (-1 if value[0] == "-" else 1)
    return value if value is None or value >= 0 else math.inf


class Common(Body):
    model: str | None = None
    stream: bool = True
    options: Json = {}
    format: Literal["", "json"] | Json = ""
    keep_alive: float | str | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def settings(self, defaults: Json) -> Json:
        own = {name: value for name, value in (self.options | (self.model_extra or {})).items() if name in OWN_SETTINGS}
        settings = defaults | from_ollama(self.options) | pick(Settings, own)
        settings |= {"schema": self.format or None, "logprobs": self.top_logprobs if self.logprobs else None}
        return settings if self.think is None else {**settings, "think": bool(self.think)}

    @property
    def ctx(self) -> int | None:
        asked = self.options.get("num_ctx")
        return int(asked) if isinstance(asked, int | float) and 8 <= asked <= 2**24 else None

    @property
    def variables(self) -> Json:
        return traits.effort(self.think if isinstance(self.think, str) else None)


class Chat(Common):
    messages: list[Any] = []
    tools: list[Any] | None = None
    tool_choice: str | Json | None = None
    truncate: bool = True
    _dropped = 0

    @property
    def empty(self) -> bool:
        return not self.messages

    def start(self, llm: LLM, settings: Json) -> Reply:
        shaping: Json = {"tools": self.tools, "chat_template_kwargs": self.variables}
        messages, window = self.messages, min(self.ctx or llm.info.ctx, llm.info.ctx)
        if self.truncate:
            messages = trimmed(messages, partial(llm.prompt_length, **shaping, think=settings.get("think")), window)
        if dropped := len(self.messages) - len(messages):
            self._dropped = dropped
            logging.getLogger("edge_smcsd").warning("Left %d old messages out, to fit %d tokens.", dropped, window)
        return llm.chat(messages, tool_choice=self.tool_choice, continue_final_message=True, **shaping, **settings)

    def summary(self, reply: Reply) -> Json:
        return {"dropped_messages": self._dropped} if self._dropped else {}

    def content(self, text: str, **extras: Any) -> Json:
        return {"message": {"role": "assistant", "content": text, **extras}}


class Generate(Common):
    prompt: str = ""
    system: str | None = None
    suffix: str = ""
    raw: bool = False
    images: Any = None
    template: Any = None
    context: Any = None
    _raw = False

    @property
    def empty(self) -> bool:
        return not (self.prompt or self.suffix)

    def start(self, llm: LLM, settings: Json) -> Reply:
        self.refuse(images=self.images, template=self.template)
        self._raw = bool(self.raw or self.suffix or not llm.info.chat_template)
        if self._raw:
            if self.context:
                raise InputError("context needs the chat template, so it cannot go with raw or suffix", "context")
            return llm.complete(self.prompt, suffix=self.suffix, **{k: v for k, v in settings.items() if k != "think"})
        return llm.chat(
            [{"role": "user", "content": self.prompt}],
            system=self.system or None,
            chat_template_kwargs=self.variables,
            context=self.context,
            **settings,
        )

    def summary(self, reply: Reply) -> Json:
        return {} if self._raw else {"context": reply.context}

    def content(self, text: str, **extras: Any) -> Json:
        return {"response": text, **extras}


def _line(body: Chat | Generate, chunk: Chunk, calls: list[Json] | None = None, **ending: Any) -> Json:
    extras = {key: value for key, value in (("thinking", chunk.reasoning), ("tool_calls", calls)) if value}
    logprobs = {"logprobs": list(map(describe_logprob, chunk.logprobs))} if chunk.logprobs else {}
    head = {"model": body.model, "created_at": timestamp(time.time())}
    return {**head, **body.content(chunk.text, **extras), **logprobs, "done": bool(ending), **ending}


def _frame(event: Any) -> str:
    return encode(event) + "\n"


def _calls(reply: Reply) -> list[Json]:
    calls = enumerate(reply.tool_calls)
    return [{"id": c.id, "function": {"index": i, "name": c.name, "arguments": c.arguments}} for i, c in calls]


def _ending(body: Chat | Generate, exchange: Exchange, reply: Reply) -> Json:
    stats = reply.stats
    seconds = {
        "total": time.perf_counter() - exchange.started,
        "load": exchange.load_seconds,
        "prompt_eval": stats.prefill_seconds,
        "eval": stats.decode_seconds,
    }
    return {
        "done_reason": "length" if reply.finish_reason == "length" else "stop",
        "prompt_eval_count": stats.prompt_tokens,
        "eval_count": stats.completion_tokens,
        **{f"{name}_duration": max(1, round(value * 1e9)) for name, value in seconds.items()},
        **body.summary(reply),
        "stats": dataclasses.asdict(stats),
    }


async def _lines(body: Chat | Generate, exchange: Exchange) -> AsyncIterator[str]:
    reply, unsent = exchange.replies[0], []
    async for chunk in exchange.chunks(reply):
        unsent += chunk.logprobs if chunk else []
        # LiteLLM fails on an empty line that is not the last.
        if chunk and (chunk.text or chunk.reasoning):
            yield _frame(_line(body, chunk._replace(logprobs=unsent)))
            unsent = []
    if reply.tool_calls:
        yield _frame(_line(body, Chunk("", "", []), _calls(reply)))
    yield _frame(_line(body, Chunk("", "", unsent), **_ending(body, exchange, reply)))


async def _answer(request: Request, body: Chat | Generate) -> Response:
    service: Service = request.app.state.service
    keep_alive, settings = duration(body.keep_alive), body.settings(service.defaults)

    def start(llm: LLM) -> Iterator[Reply]:
        body.model = body.model or llm.info.name
        if not body.empty:
            yield body.start(llm, settings)

    def status(reason: str) -> Response:
        return Response(_frame(_line(body, Chunk("", "", []), done_reason=reason)), media_type="application/json")

    if body.empty and keep_alive == 0:
        await asyncio.to_thread(lambda: service.registry.expire(service.registry.find(body.model)))
        return status("unload")
    exchange = await service.open(request, body.model, start, keep_alive, body.ctx)
    if body.empty:
        return await exchange.whole(lambda: status("load"))
    if body.stream:
        return Stream(exchange, _lines(body, exchange), DIALECT)

    def whole(reply: Reply) -> Json:
        chunk = Chunk(reply.text, reply.reasoning, reply.logprobs)
        return _line(body, chunk, _calls(reply), **_ending(body, exchange, reply))

    return await exchange.whole(lambda: json_response(whole(exchange.replies[0])))


@router.post("/chat")
async def chat(request: Request) -> Response:
    return await _answer(request, await read_body(request, Chat))


@router.post("/generate")
async def generate(request: Request) -> Response:
    return await _answer(request, await read_body(request, Generate))


class Embed(Body):
    model: str | None = None
    input: str | list[str] = []
    prompt: str = ""  # of the older route
    truncate: bool = True
    dimensions: int | None = None
    keep_alive: float | str | None = None


@router.post("/embed")
async def embed(request: Request) -> Response:
    service: Service = request.app.state.service
    body, started = await read_body(request, Embed), time.perf_counter_ns()
    if isinstance(body.input, list) and len(body.input) > MOST_INPUTS:
        raise InputError(f"input must hold at most {MOST_INPUTS} texts", "input")

    def answer(llm: LLM) -> Json:
        loaded = time.perf_counter_ns()
        vectors, tokens = llm.embed(body.input or [], dimensions=body.dimensions or None, truncate=body.truncate)
        times = {"total_duration": time.perf_counter_ns() - started, "load_duration": loaded - started}
        return {
            "model": body.model or llm.info.name,
            "embeddings": as_floats(vectors),
            **times,
            "prompt_eval_count": tokens,
        }

    return await service.compute(request, body.model, answer, duration(body.keep_alive))


@router.post("/embeddings")
async def embed_one(request: Request) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, Embed)

    def answer(llm: LLM) -> Json:
        return {"embedding": next(iter(as_floats(llm.embed(body.prompt or [], normalize=False).vectors)), [])}

    return await service.compute(request, body.model, answer, duration(body.keep_alive))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _details(entry: Entry) -> Json:
    target = entry.headers[0]
    size = f"{target.parameters / 1e9:.1f}B" if target.parameters >= 1e9 else f"{target.parameters / 1e6:.0f}M"
    details = {"parent_model": "", "format": "gguf", "family": target.architecture, "families": [target.architecture]}
    return {**details, "parameter_size": size, "quantization_level": target.quantization}


def _summary(name: str, entry: Entry) -> Json:
    tagged = name if ":" in name else f"{name}:latest"
    digest = hashlib.sha256(ascii((entry.name, entry.size, entry.modified)).encode()).hexdigest()
    facts = {"modified_at": timestamp(entry.modified), "size": entry.size, "digest": digest, "details": _details(entry)}
    return {"name": tagged, "model": tagged, **facts}


@router.api_route("/version", methods=["GET", "HEAD"])
async def version() -> Response:
    return json_response({"version": API_VERSION})


@router.api_route("/tags", methods=["GET", "HEAD"])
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


def _show(registry: ModelRegistry, name: str | None) -> Json:
    entry = registry.find(name)
    target, window = entry.headers[0], registry.window(entry)
    template, fills = str(target.metadata.get("tokenizer.chat_template", "")), entry.fills_in_the_middle()
    stops = [f"stop {json.dumps(stop)}" for stop in entry.found.settings.get("stop", ())]
    capabilities = {"completion": True, "insert": fills, **traits.capabilities(template)}
    if target.embeds:
        capabilities = dict.fromkeys(capabilities, False) | {"embedding": True}
    return {
        "modified_at": timestamp(entry.modified),
        # Clients look for these words in the template.
        "template": template + "{#" + " tools" * capabilities["tools"] + " .Suffix" * fills + " #}",
        "system": entry.found.system or "",
        "parameters": "\n".join([f"num_ctx {window}", *stops]),
        "details": _details(entry),
        "capabilities": [name for name, present in capabilities.items() if present],
        "model_info": {
            "general.architecture": target.architecture,
            "general.parameter_count": target.parameters,
            f"{target.architecture}.context_length": window,
            f"{target.architecture}.embedding_length": target.setting("embedding_length"),
        },
    }


@router.post("/show")
async def show(request: Request) -> Response:
    body = await read_body(request, Show)
    return json_response(await asyncio.to_thread(_show, request.app.state.service.registry, body.model or body.name))


class Pull(Show):
    stream: bool = True


@router.post("/pull")
async def pull(request: Request) -> Response:
    service: Service = request.app.state.service
    service.pulls.check()
    body = await read_body(request, Pull)
    done = service.pulls.start(body.model or body.name or "")

    async def lines() -> AsyncIterator[str]:
        async for _ in seconds_until(done):
            yield _frame({"status": "pulling"})
        yield _frame({"error": done.result()} if done.result() else {"status": "success"})

    if body.stream:
        return StreamingResponse(lines(), media_type=DIALECT.stream_type)
    if problem := await asyncio.shield(asyncio.wrap_future(done)):
        raise Refusal(502, problem)
    return json_response({"status": "success"})


_FIELDS = {"schema": "format", "max_tokens": "num_predict"}
DIALECT = Dialect(router, ("/api/",), _FIELDS, lambda refusal: {"error": str(refusal)}, "application/x-ndjson", _frame)
