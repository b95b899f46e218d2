"""Anthropic's Messages."""

import json
import re
import secrets
from collections.abc import AsyncIterator, Collection, Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from ...api.llm import LLM
from ...api.reply import Reply
from ...errors import ContextError, InputError
from ...media.medium import IMAGE, Medium, from_inline
from ...text.templates import traits
from .. import fields
from ..blocks import Block, block_events, whole_blocks
from ..service import Exchange, Service, Stream
from ..wire import (
    MOST_CHAT_BYTES,
    Body,
    Dialect,
    Json,
    Refusal,
    as_parts,
    content_of,
    failed_text,
    json_response,
    named_event,
    read_body,
    remarks,
)

SIGNATURE = "unsigned"  # clients send reasoning back only if it has one
# Claude Code opens its system prompt with a stamp that changes with each request, and would defeat the prompt cache.
_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?:\s*\w+=[^;\n]*;)*\s*")
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_WORDLESS_TYPES = ("thinking", "redacted_thinking", "tool_use", "tool_result")
_STOPS = {"length": "max_tokens", "tool_calls": "tool_use"}
router = APIRouter(prefix="/v1/messages")


class Text(Body):
    type: str
    text: str = ""


class Source(Body):
    """A document's, or an image's."""

    type: str = ""
    data: str = ""
    content: Annotated[list[Text], BeforeValidator(as_parts)] = []


def _or_left_out(text: str | None, kind: str) -> str:
    return f"[{kind} left out]" if text is None else text


class Inner(Text):
    source: Source | str = ""  # a search result's is its address
    title: str = ""
    context: str = ""
    tool_name: str = ""
    content: Annotated[list["Inner"], BeforeValidator(as_parts)] = []

    @property
    def words(self) -> str | None:
        """None for what is no text."""
        source = self.source
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return self.tool_name
        if self.type == "search_result" and isinstance(source, str):
            body = [source, *(_or_left_out(one.words, one.type) for one in self.content)]
        elif self.type == "document" and isinstance(source, Source) and source.type in ("text", "content"):
            body = [source.data, *(one.text or _or_left_out(None, one.type) for one in source.content)]
        else:
            return None
        return "\n".join(filter(None, [self.title, self.context, *body]))

    @property
    def is_inline_image(self) -> bool:
        return self.type == "image" and isinstance(self.source, Source) and self.source.type == "base64"

    @property
    def image(self) -> Medium:
        """Any source but inline data is refused."""
        return from_inline(self.source.data if isinstance(self.source, Source) else "", "messages")


class Part(Inner):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str = ""
    is_error: bool = False

    def result(self, sees: bool) -> str | list[Json]:
        """A tool may return a picture unasked, and refusing it would end the conversation."""
        parts = [
            one.image if sees and one.is_inline_image else _or_left_out(one.words, one.type) for one in self.content
        ]
        content = content_of(parts)
        if not self.is_error:
            return content
        return f"Error: {content}" if isinstance(content, str) else content_of(["Error:", *parts])


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Part], BeforeValidator(as_parts)] = []

    def _parts(self, kind: str) -> list[Part]:
        return [part for part in self.content if part.type == kind]

    def ours(self, sees: bool) -> Iterator[Json]:
        """Each tool's result is a message of its own, and comes before the words beside it."""
        own: list[str | Medium] = []
        for part in self.content:
            if part.words is not None:
                own.append(part.words)
            elif part.type == "image":
                own.append(part.image)
            elif part.type not in _WORDLESS_TYPES:
                but = " unless they are plain text" if part.type == "document" else ""
                raise InputError(f"messages: {part.type!r:.40} blocks are not supported{but}", "messages")
        results = self._parts("tool_result")
        for part in results:
            yield {"role": "tool", "tool_call_id": part.tool_use_id, "content": part.result(sees)}
        if results and not own:
            return
        yield {
            "role": self.role,
            "content": content_of(own),
            "reasoning_content": "".join(part.thinking for part in self._parts("thinking")),
            "tool_calls": [
                {"id": part.id, "function": {"name": part.name, "arguments": part.input}}
                for part in self._parts("tool_use")
            ],
        }


class Tool(Body):
    name: str = ""
    description: str = ""
    input_schema: Json | None = None  # Anthropic's own tools have none

    @property
    def ours(self) -> Json:
        return {"function": {"name": self.name, "description": self.description, "parameters": self.input_schema}}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def ours(self) -> str | Json:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class Format(Body):
    inline: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: Format | None = None


class Messages(Body):
    most_bytes = MOST_CHAT_BYTES
    model: str | None = None
    messages: list[Message]
    system: Annotated[list[Text], BeforeValidator(as_parts)] = []
    stream: bool = False
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    stop_sequences: list[str] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None

    def prompt(self, defaults: Json, inputs: Collection[str]) -> Json:
        """Reasoning is off unless asked for: clients look for the answer in the first block."""
        system = "\n\n".join(filter(None, (_STAMP.sub("", part.text) for part in self.system)))
        messages = [message for given in self.messages for message in given.ours(sees=IMAGE in inputs)]
        if system and messages:
            messages.insert(0, {"role": "system", "content": system})
        return {
            "messages": messages,
            "tools": [tool.ours for tool in self.tools if tool.input_schema is not None],
            "think": self.thinking.type != "disabled" if self.thinking else defaults.get("think", False),
            "chat_template_kwargs": traits.effort(self.output_config.effort),
        }

    def start(self, llm: LLM, defaults: Json) -> Iterator[Reply]:
        arguments = defaults | self.own_settings() | self.prompt(defaults, llm.info.inputs)
        wanted = self.output_config.format or self.output_format
        arguments["schema"] = wanted.inline if wanted else None
        arguments["tool_choice"] = self.tool_choice.ours
        if self.thinking and self.thinking.budget_tokens is not None:
            arguments["reasoning_budget"] = self.thinking.budget_tokens
        if self.stop_sequences is not None:
            arguments["stop"] = self.stop_sequences
        try:
            yield llm.chat(**arguments, continue_final_message=True)
        except ContextError as error:
            # By these words Claude Code knows to shorten its conversation.
            raise ContextError(f"prompt is too long: {error.tokens} tokens > {error.window - 1} maximum") from None


def _content(block: Block, whole: bool) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text) if whole else {}
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if whole else ""}
    return {"type": "text", "text": block.text}


def _delta(block: Block) -> Json:
    piece = block.pieces[-1]
    if block.kind == "call":
        return {"type": "input_json_delta", "partial_json": piece}
    if block.kind == "reasoning":
        return {"type": "thinking_delta", "thinking": piece}
    return {"type": "text_delta", "text": piece}


def _stop(exchange: Exchange) -> Json:
    reply = exchange.replies[0]
    matched = reply.stop_string if reply.finish_reason == "stop" else None
    reason = "stop_sequence" if matched else _STOPS.get(reply.finish_reason, "end_turn")
    if reason == "max_tokens" and reply.stats.prompt_tokens + reply.stats.completion_tokens >= exchange.llm.info.ctx:
        reason = "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": matched}


def _usage(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.completion_tokens,
    }


def _event(kind: str, **fields: Any) -> str:
    return named_event({"type": kind, **fields})


async def _events(exchange: Exchange, head: Json, several_calls: bool) -> AsyncIterator[str]:
    reply = exchange.replies[0]
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
    _, prompt_tokens = reply.progress
    empty["usage"] = {"input_tokens": prompt_tokens, "output_tokens": 0}
    yield _event("message_start", message=head | empty)
    async for event in block_events(exchange, several_calls):
        match event:
            case "open", block:
                yield _event("content_block_start", index=block.index, content_block=_content(block, whole=False))
            case "piece", block:
                yield _event("content_block_delta", index=block.index, delta=_delta(block))
            case "close", block:
                if block.kind == "reasoning":
                    signed = {"type": "signature_delta", "signature": SIGNATURE}
                    yield _event("content_block_delta", index=block.index, delta=signed)
                yield _event("content_block_stop", index=block.index)
            case _:
                yield _event("ping")
    yield _event("message_delta", delta=_stop(exchange), usage=_usage(reply), **remarks(reply))
    yield _event("message_stop")


@router.post("")
async def messages(request: Request) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, Messages, fields.ANTHROPIC)
    exchange = await service.open(request, body.model, lambda opened: body.start(opened.llm, opened.defaults))
    head: Json = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": body.model or exchange.model,
    }
    if left_out := [tool.name for tool in body.tools if tool.input_schema is None]:
        head["tools_left_out"] = left_out
    reply = exchange.replies[0]
    several_calls = not body.tool_choice.disable_parallel_tool_use
    if body.stream:
        return Stream(exchange, _events(exchange, head, several_calls), DIALECT)

    def build() -> Response:
        content = [_content(block, whole=True) for block in whole_blocks(reply, several_calls)]
        return json_response({**head, "content": content, **_stop(exchange), "usage": _usage(reply), **remarks(reply)})

    return await exchange.whole(build)


@router.post("/count_tokens")
async def count_tokens(request: Request) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, Messages)

    def count(exchange: Exchange) -> Json:
        try:
            return {
                "input_tokens": exchange.llm.prompt_length(**body.prompt(exchange.defaults, exchange.llm.info.inputs))
            }
        except ContextError as error:
            return {"input_tokens": error.tokens}

    return await service.compute(request, body.model, count)


def _error(refusal: Refusal) -> Json:
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal), **failed_text(refusal)}}


DIALECT = Dialect(
    router=router,
    paths=("/v1/messages",),
    fields={"schema": "output_config.format", "stop": "stop_sequences"},
    error=_error,
    stream_type="text/event-stream",
    frame=named_event,
)
