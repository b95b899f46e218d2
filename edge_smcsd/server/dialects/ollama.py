"""Ollama's routes for generating."""

import asyncio
import dataclasses
import math
import re
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...api.llm import LLM
from ...api.reply import Chunk, Reply
from ...errors import InputError
from ...settings import from_ollama
from ..service import Exchange, Service, Stream
from ..wire import Speculation, encode, error_body, json_response, read_body, validated
from .ollama_models import timestamp
from .openai import describe_logprob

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


class Common(Speculation):
    model: str | None = None
    stream: bool = True
    options: dict[str, Any] = {}
    format: Literal["", "json"] | dict[str, Any] = ""
    keep_alive: float | str | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def settings(self, defaults: dict[str, Any]) -> dict[str, Any]:
        # Some clients write every number as a float.
        options = {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in self.options.items()}
        settings = (
            defaults | from_ollama(options) | validated(Speculation, options).pick(Speculation) | self.pick(Speculation)
        )
        settings |= {"schema": self.format or None, "logprobs": self.top_logprobs if self.logprobs else None}
        return settings if self.think is None else {**settings, "think": bool(self.think)}


class Chat(Common):
    messages: list[Any] = []
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None

    @property
    def empty(self) -> bool:
        return not self.messages

    def start(self, llm: LLM, settings: dict[str, Any]) -> Reply:
        return llm.chat(self.messages, tools=self.tools, tool_choice=self.tool_choice, **settings)

    def content(self, text: str, **extras: Any) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, **extras}}


class Generate(Common):
    prompt: str = ""
    system: str | None = None
    suffix: str = ""
    raw: bool = False
    images: Any = None
    template: Any = None
    context: Any = None

    @property
    def empty(self) -> bool:
        return not (self.prompt or self.suffix)

    def start(self, llm: LLM, settings: dict[str, Any]) -> Reply:
        if name := next((name for name in ("images", "template", "context") if getattr(self, name)), None):
            raise InputError(f"{name} is not supported", name)
        if self.raw or self.suffix or not llm.info.chat_template:
            return llm.complete(self.prompt, suffix=self.suffix, **{k: v for k, v in settings.items() if k != "think"})
        return llm.chat([{"role": "user", "content": self.prompt}], system=self.system or None, **settings)

    def content(self, text: str, **extras: Any) -> dict[str, Any]:
        return {"response": text, **extras}


def _line(
    body: Chat | Generate, chunk: Chunk, calls: list[dict[str, Any]] | None = None, **ending: Any
) -> dict[str, Any]:
    extras = {key: value for key, value in (("thinking", chunk.reasoning), ("tool_calls", calls)) if value}
    logprobs = {"logprobs": list(map(describe_logprob, chunk.logprobs))} if chunk.logprobs else {}
    head = {"model": body.model, "created_at": timestamp(time.time())}
    return {**head, **body.content(chunk.text, **extras), **logprobs, "done": bool(ending), **ending}


def _calls(reply: Reply) -> list[dict[str, Any]]:
    return [
        {"id": c.id, "function": {"index": i, "name": c.name, "arguments": c.arguments}}
        for i, c in enumerate(reply.tool_calls)
    ]


def _ending(exchange: Exchange, reply: Reply) -> dict[str, Any]:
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
        "stats": dataclasses.asdict(stats),
    }


async def _lines(body: Chat | Generate, exchange: Exchange) -> AsyncIterator[str]:
    reply, unsent = exchange.replies[0], []
    async for chunk in exchange.chunks(reply):
        unsent += chunk.logprobs if chunk else []
        # LiteLLM fails on an empty line that is not the last.
        if chunk and (chunk.text or chunk.reasoning):
            yield encode(_line(body, chunk._replace(logprobs=unsent))) + "\n"
            unsent = []
    if reply.tool_calls:
        yield encode(_line(body, Chunk("", "", []), _calls(reply))) + "\n"
    yield encode(_line(body, Chunk("", "", unsent), **_ending(exchange, reply))) + "\n"


async def _answer(request: Request, body: Chat | Generate) -> Response:
    service: Service = request.app.state.service
    keep_alive, settings = duration(body.keep_alive), body.settings(service.defaults)

    def start(llm: LLM) -> Iterator[Reply]:
        body.model = body.model or llm.info.name
        if not body.empty:
            yield body.start(llm, settings)

    def status(reason: str) -> Response:
        return Response(
            encode(_line(body, Chunk("", "", []), done_reason=reason)) + "\n", media_type="application/json"
        )

    if body.empty and keep_alive == 0:
        await asyncio.to_thread(lambda: service.registry.expire(service.registry.find(body.model)))
        return status("unload")
    exchange = await service.open(request, body.model, start, keep_alive)
    if body.empty:
        return await exchange.whole(lambda: status("load"))
    if body.stream:
        return Stream(
            exchange,
            _lines(body, exchange),
            "application/x-ndjson",
            lambda error: encode(error_body(error, True)) + "\n",
        )
    reply = exchange.replies[0]
    return await exchange.whole(
        lambda: json_response(
            _line(body, Chunk(reply.text, reply.reasoning, reply.logprobs), _calls(reply), **_ending(exchange, reply))
        )
    )


@router.post("/chat")
async def chat(request: Request) -> Response:
    return await _answer(request, await read_body(request, Chat))


@router.post("/generate")
async def generate(request: Request) -> Response:
    return await _answer(request, await read_body(request, Generate))
