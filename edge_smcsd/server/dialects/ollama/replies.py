"""/api/chat and /api/generate."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ....api.llm import LLM
from ....api.reply import Chunk, Logprob, Reply
from ....errors import InputError
from ....media.medium import from_inline
from ....settings import Constraints, Rules, Speculation, from_ollama
from ....text.templates import traits
from ....text.trimming import trimmed
from ... import fields
from ...journal import Visit
from ...service import Exchange, Service, Stream
from ...wire import (
    MOST_CHAT_BYTES,
    Body,
    Json,
    describe_logprob,
    json_response,
    read_body,
    remarks,
)
from .framing import FRAMING, duration, frame, timestamp

OWN_SETTINGS = {
    *(name for group in (Speculation, Constraints, Rules) for name in group.__annotations__),
    *fields.OTHER_NAMES,
    "cache",
    "logit_bias",
}
PROGRESS_SECONDS = 0.3
_NOTHING = Chunk(text="", reasoning="", logprobs=[])
router = APIRouter()


class Common(Body):
    most_bytes = MOST_CHAT_BYTES
    model: str | None = None
    stream: bool = True
    options: Json = {}
    format: Literal["", "json"] | Json = ""
    keep_alive: float | str | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    return_progress: bool = False  # llama-server's
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def settings(self) -> Json:
        fields.OLLAMA_OPTIONS.check(self.options)
        given = self.options | (self.model_extra or {})  # ours may stand in either place
        own = {name: value for name, value in given.items() if name in OWN_SETTINGS}
        settings = self.own_settings(own) | from_ollama(self.options)
        settings["schema"] = self.format or None
        settings["logprobs"] = self.top_logprobs if self.logprobs else None
        if self.think is not None:
            settings["think"] = bool(self.think)
        return settings

    @property
    def ctx(self) -> int | None:
        asked = self.options.get("num_ctx")
        return int(asked) if isinstance(asked, int | float) and 8 <= asked <= 2**24 else None

    @property
    def variables(self) -> Json:
        return traits.effort(self.think if isinstance(self.think, str) else None)


class ChatBody(Common):
    messages: list[Any] = []
    tools: list[Any] | None = None
    tool_choice: str | Json | None = None
    truncate: bool = True
    system: str | None = None  # our own. An empty one sets a name's aside
    _dropped = 0

    @property
    def empty(self) -> bool:
        return not self.messages

    def start(self, llm: LLM, settings: Json) -> Reply:
        if (self.model_extra or {}).get("images"):
            raise InputError("images belong in the message that they go with", "images")
        shaping: Json = {"system": self.system, "tools": self.tools, "chat_template_kwargs": self.variables}
        window = min(self.ctx or llm.info.ctx, llm.info.ctx)
        messages = self.messages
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


class GenerateBody(Common):
    prompt: str = ""
    system: str | None = None
    suffix: str = ""
    raw: bool = False
    context: Any = None
    images: list[str] = []
    _raw = False

    @property
    def empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def start(self, llm: LLM, settings: Json) -> Reply:
        self._raw = bool(self.raw or self.suffix or not llm.info.chat_template)
        if self._raw:
            if self.context or self.images:
                name = "context" if self.context else "images"
                raise InputError(f"{name} must go through the chat template, and so not with raw or suffix", name)
            arguments = {name: value for name, value in settings.items() if name != "think"}
            return llm.complete(self.prompt, suffix=self.suffix, **arguments)
        return llm.chat(
            [
                {
                    "role": "user",
                    "content": self.prompt,
                    "images": [from_inline(image, "images") for image in self.images],
                }
            ],
            system=self.system or None,
            chat_template_kwargs=self.variables,
            context=self.context,
            **settings,
        )

    def summary(self, reply: Reply) -> Json:
        return {} if self._raw else {"context": reply.context}

    def content(self, text: str, **extras: Any) -> Json:
        return {"response": text, **extras}


def _line(body: ChatBody | GenerateBody, chunk: Chunk, calls: list[Json] | None = None, **ending: Any) -> Json:
    """With an `ending` it is the last."""
    extras: Json = {}
    if chunk.reasoning:
        extras["thinking"] = chunk.reasoning
    if calls:
        extras["tool_calls"] = calls
    line: Json = {"model": body.model, "created_at": timestamp(time.time()), **body.content(chunk.text, **extras)}
    if chunk.logprobs:
        line["logprobs"] = list(map(describe_logprob, chunk.logprobs))
    return {**line, "done": bool(ending), **ending}


def _calls(reply: Reply) -> list[Json]:
    return [
        {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
        for index, call in enumerate(reply.tool_calls)
    ]


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by them


def _ending(body: ChatBody | GenerateBody, exchange: Exchange, reply: Reply) -> Json:
    stats = reply.stats
    return {
        "done_reason": "length" if reply.finish_reason == "length" else "stop",
        "prompt_eval_count": stats.prompt_tokens,
        "eval_count": stats.completion_tokens,
        "total_duration": _nanoseconds(time.perf_counter() - exchange.started),
        "load_duration": _nanoseconds(exchange.load_seconds),
        "prompt_eval_duration": _nanoseconds(stats.prefill_seconds),
        "eval_duration": _nanoseconds(stats.decode_seconds),
        **body.summary(reply),
        **remarks(reply),
    }


async def _lines(body: ChatBody | GenerateBody, exchange: Exchange) -> AsyncIterator[str]:
    reply = exchange.replies[0]
    unsent: list[Logprob] = []
    async for chunk in exchange.chunks(reply, silence=PROGRESS_SECONDS):
        if chunk is None:
            if body.return_progress and exchange.reading:
                done, total = exchange.reading
                yield frame(_line(body, _NOTHING) | {"prompt_progress": {"processed": done, "total": total}})
            continue
        unsent += chunk.logprobs
        # LiteLLM fails on an empty line that is not the last.
        if chunk.text or chunk.reasoning:
            yield frame(_line(body, chunk._replace(logprobs=unsent)))
            unsent = []
    if reply.tool_calls:
        yield frame(_line(body, _NOTHING, _calls(reply)))
    yield frame(_line(body, _NOTHING._replace(logprobs=unsent), **_ending(body, exchange, reply)))


async def _answer(request: Request, body: ChatBody | GenerateBody) -> Response:
    """A request without a prompt only loads its model, or unloads it."""
    service: Service = request.app.state.service
    keep_alive = duration(body.keep_alive)
    settings = body.settings()

    def start(exchange: Exchange) -> Iterator[Reply]:
        body.model = body.model or exchange.model
        if not body.empty:
            yield body.start(exchange.llm, exchange.defaults | settings)

    def status(reason: str) -> Response:
        return Response(frame(_line(body, _NOTHING, done_reason=reason)), media_type="application/json")

    if body.empty and keep_alive == 0:
        entry = await asyncio.to_thread(service.registry.names.find, body.model)
        Visit.of(request.scope).model = entry.name
        await asyncio.to_thread(service.registry.retire, entry.name)
        return status("unload")
    exchange = await service.open(request, body.model, start, keep_alive, body.ctx)
    if body.empty:
        return await exchange.whole(lambda: status("load"))
    if body.stream:
        return Stream(exchange, _lines(body, exchange), FRAMING)

    def build() -> Response:
        reply = exchange.replies[0]
        whole = Chunk(text=reply.text, reasoning=reply.reasoning, logprobs=reply.logprobs)
        return json_response(_line(body, whole, _calls(reply), **_ending(body, exchange, reply)))

    return await exchange.whole(build)


@router.post("/chat")
async def chat(request: Request) -> Response:
    return await _answer(request, await read_body(request, ChatBody, fields.OLLAMA))


@router.post("/generate")
async def generate(request: Request) -> Response:
    return await _answer(request, await read_body(request, GenerateBody, fields.OLLAMA))
