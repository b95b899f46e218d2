"""OpenAI's Responses, with no state: each request brings its whole conversation."""

import base64
import dataclasses
import itertools
import json
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterator
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from ...api.llm import LLM
from ...api.reply import Reply
from ...errors import EdgeError, InputError
from ...files import decode_text
from ...media.medium import AUDIO, IMAGE, Medium, from_inline
from ...text.templates import traits
from ..blocks import Block, block_events, whole_blocks
from ..fields import RESPONSES
from ..service import Exchange, Service, Stream
from ..wire import (
    MOST_CHAT_BYTES,
    Body,
    Dialect,
    Json,
    Refusal,
    as_parts,
    content_of,
    json_response,
    named_event,
    openai_error,
    read_body,
    remarks,
)

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_MEDIA_TYPES = {"input_image": IMAGE, "input_audio": AUDIO}
_LOGPROBS = "message.output_text.logprobs"
_ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "text", "reasoning", "metadata", "user")
router = APIRouter(prefix="/v1/responses")


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _assistants_turn(messages: list[Json]) -> Json:
    """The last message if it is the assistant's, or else a new one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
    return messages[-1]


class Part(Body):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    filename: str = ""
    file_data: str = ""
    image_url: str = ""
    input_audio: Json = {}

    @property
    def medium(self) -> Medium:
        if self.type not in _MEDIA_TYPES:
            raise InputError("input may hold only text, images and audio: other files are not supported", "input")
        return from_inline(self.image_url or str(self.input_audio.get("data", "")), "input")

    def in_result(self, inputs: Collection[str]) -> str | Medium:
        """A tool may return a picture unasked, and refusing it would end the conversation."""
        is_inline = self.image_url.startswith("data:") or "data" in self.input_audio
        if is_inline and _MEDIA_TYPES.get(self.type) in inputs:
            return self.medium
        return f"[{self.type} left out]" if self.words is None else self.words

    @property
    def words(self) -> str | None:
        """None for what is no text."""
        if not self.file_data.startswith("data:text/"):
            return self.refusal or self.text
        heading, _, data = self.file_data.partition(",")
        try:
            content = base64.b64decode(data) if heading.endswith(";base64") else unquote_to_bytes(data)
        except ValueError:
            raise InputError("input: file_data is not valid base64", "input") from None
        return "\n".join(filter(None, [self.filename, decode_text(content, "input: file_data")]))


class Item(Body):
    type: str = "message"
    role: str = "user"
    content: Annotated[list[Part], BeforeValidator(as_parts)] = []
    summary: list[Part] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: str = ""
    output: Annotated[list[Part], BeforeValidator(as_parts)] = []
    status: str = "completed"

    @property
    def text(self) -> str:
        texts = [part.words for part in self.content or self.summary]
        if None in texts:
            raise InputError("input: an assistant's turn may hold only text", "input")
        return "\n".join(filter(None, texts))

    @property
    def parts(self) -> list[str | Medium]:
        return [part.medium if part.words is None else part.words for part in self.content if part.words != ""]

    def result(self, inputs: Collection[str]) -> str | list[Json]:
        status = [] if self.status == "completed" else [f"Status: {self.status}"]
        return content_of([*status, *(part.in_result(inputs) for part in self.output)])

    def join(self, messages: list[Json], inputs: Collection[str]) -> None:
        """The reasoning, words and calls of one turn are separate items, and one message to a template.

        inputs: The kinds that the model takes.
        """
        if self.type == "item_reference":
            raise InputError("nothing is stored here, so input must hold whole items, not references", "input")
        if self.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": self.call_id, "content": self.result(inputs)})
        elif self.type in ("message", "agent_message") and self.role != "assistant":
            messages.append({"role": self.role, "content": content_of(self.parts)})
        elif self.type in ("message", "reasoning"):
            turn = _assistants_turn(messages)
            key = "content" if self.type == "message" else "reasoning_content"
            turn[key] = "\n\n".join(filter(None, [turn[key], self.text]))
        elif self.type in ("function_call", "custom_tool_call"):
            arguments = self.arguments if self.type == "function_call" else {"input": self.input}
            function = {"name": _qualified(self.namespace, self.name), "arguments": arguments}
            _assistants_turn(messages)["tool_calls"].append({"id": self.call_id, "function": function})
        elif self.output:
            raise InputError(f"input: items of the type {self.type!r:.40} are not supported", "input")
        # Any other only records that a tool of OpenAI's own ran.


class Function(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json = {}


class Tool(Function):
    tools: list[Function] = []  # of a namespace


class Offered(NamedTuple):
    namespace: str
    function: Function

    @property
    def name(self) -> str:
        """As the model sees it."""
        return _qualified(self.namespace, self.function.name)

    @property
    def ours(self) -> Json:
        parameters = _FREE_TEXT if self.function.type == "custom" else self.function.parameters
        return {"function": {"name": self.name, "description": self.function.description, "parameters": parameters}}


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    inline: Json | None = Field(default=None, alias="schema")

    def wanted(self) -> Any:
        """As `LLM.chat` takes a schema."""
        if self.type == "text":
            return None
        if self.type == "json_object":
            return "json"
        if self.inline is None:
            raise InputError("text.format.schema must be an object", "text.format")
        return self.inline


class Text(Body):
    format: Format = Format()


class Reasoning(Body):
    effort: str | None = None
    max_tokens: int | None = Field(default=None, ge=0)  # as OpenRouter names a budget, for which OpenAI has no word


class Asked(Body):
    most_bytes = MOST_CHAT_BYTES
    model: str | None = None
    input: Annotated[list[Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    stream: bool = False
    tools: list[Tool] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = []
    previous_response_id: Any = None
    conversation: Any = None

    @property
    def echoed(self) -> Json:
        """A response repeats what was asked."""
        given = self.model_dump(by_alias=True, exclude_unset=True, exclude={"input"})
        echoed = {name: given[name] for name in _ECHOED if name in given}
        echoed |= {"tools": given.get("tools", []), "tool_choice": self.tool_choice}
        others = [tool.type for tool in self.tools if tool.type not in ("function", "custom", "namespace")]
        return echoed | ({"tools_left_out": others} if others else {})

    def _choice(self) -> str | Json:
        """As `LLM.chat` takes it."""

        def named(tool: Any) -> Json:
            function = tool if isinstance(tool, dict) else {}
            return {"function": {"name": _qualified(str(function.get("namespace") or ""), function.get("name", ""))}}

        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools" or not isinstance(choice.get("tools"), list):
            return named(choice)
        tools = [tool for tool in map(named, choice["tools"]) if tool["function"]["name"]]  # OpenAI's own have none
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode", "auto"), "tools": tools}}

    @property
    def functions(self) -> dict[str, Offered]:
        """By the names that the model sees. Tools that only OpenAI runs are left out."""
        offered = [Offered(tool.name, inner) for tool in self.tools for inner in tool.tools]
        offered += [Offered("", tool) for tool in self.tools]
        return {one.name: one for one in offered if one.function.type in ("function", "custom")}

    def start(self, llm: LLM, defaults: Json) -> Iterator[Reply]:
        if self.previous_response_id or self.conversation:
            field = "conversation" if self.conversation else "previous_response_id"
            raise InputError(f"{field} is not supported: nothing is stored here, so send the whole input", field)
        if _LOGPROBS in self.include:
            raise InputError(f"include: {_LOGPROBS} is not supported", "include")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            item.join(messages, llm.info.inputs)
        effort = self.reasoning.effort
        asked: Json = {
            "tools": [offered.ours for offered in self.functions.values()],
            "tool_choice": self._choice(),
            "schema": self.text.format.wanted(),
            "chat_template_kwargs": traits.effort(effort),
        }
        if self.max_output_tokens:
            asked["max_tokens"] = self.max_output_tokens
        if self.reasoning.max_tokens is not None:
            asked["reasoning_budget"] = self.reasoning.max_tokens
        if effort:
            asked["think"] = effort not in ("none", "minimal")
        yield llm.chat(messages, **defaults | self.own_settings() | asked)


def _part(block: Block) -> Json:
    part: Json = {"type": _STREAMS[block.kind], "text": block.text}
    if block.kind == "text":
        part |= {"annotations": [], "logprobs": []}
    return part


def _item(body: Asked, block: Block, status: str) -> Json:
    content = [] if status == "in_progress" else [_part(block)]
    if block.kind == "reasoning":
        return {"type": "reasoning", "id": f"rs_{block.id}", "summary": [], "content": content}
    if block.kind == "text":
        return {"type": "message", "id": f"msg_{block.id}", "status": status, "role": "assistant", "content": content}
    namespace, function = body.functions[block.name]
    call = {"id": f"fc_{block.id}", "status": status, "call_id": block.id, "name": function.name}
    if namespace:
        call["namespace"] = namespace
    if function.type == "custom":
        text = str(json.loads(block.text).get("input", "")) if status == "completed" else ""
        return {"type": "custom_tool_call", **call, "input": text}
    return {"type": "function_call", **call, "arguments": block.text}


def _ending(reply: Reply) -> Json:
    stats = reply.stats
    ending: Json = {"status": "completed"}
    if reply.finish_reason == "length":
        ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    ending["usage"] = {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
    }
    return ending | remarks(reply)


def _final_status(block: Block) -> str:
    """A call that was cut has half its arguments."""
    if block.kind != "call":
        return "incomplete" if block.cut else "completed"
    try:
        arguments = json.loads(block.text)
    except (ValueError, RecursionError):
        return "incomplete"
    return "completed" if isinstance(arguments, dict) else "incomplete"


def _block_events(body: Asked, phase: str, block: Block) -> Iterator[tuple[str, Json]]:
    """Each event's kind, and its fields. Text and reasoning lie in a part within their item, and arguments do not."""
    if phase == "close":
        item = _item(body, block, _final_status(block))
    else:
        item = _item(body, dataclasses.replace(block, pieces=[]), "in_progress")
    has_part = block.kind != "call"
    streamed = item["type"] != "custom_tool_call"  # its input comes whole, with the item
    whole_item = {"output_index": block.index, "item": item}
    within: Json = {"output_index": block.index, "item_id": item["id"]}
    if has_part:
        within["content_index"] = 0
    logprobs: Json = {"logprobs": []} if block.kind == "text" else {}

    if phase == "open":
        yield "output_item.added", whole_item
        if has_part:
            yield "content_part.added", {**within, "part": _part(block)}
    elif phase == "piece" and streamed:
        yield f"{_STREAMS[block.kind]}.delta", {**within, **logprobs, "delta": block.pieces[-1]}
    elif phase == "close":
        if streamed:
            whole = {"text": block.text} if has_part else {"arguments": block.text, "name": item["name"]}
            yield f"{_STREAMS[block.kind]}.done", {**within, **logprobs, **whole}
        if has_part:
            yield "content_part.done", {**within, "part": _part(block)}
        yield "output_item.done", whole_item


async def _events(body: Asked, exchange: Exchange, response: Json) -> AsyncIterator[str]:
    numbers = itertools.count()

    def event(kind: str, fields: Json) -> str:
        return named_event({"type": f"response.{kind}", "sequence_number": next(numbers), **fields})

    opening: Json = {**response, "output": []}
    yield event("created", {"response": opening})
    yield event("in_progress", {"response": opening})
    try:
        async for found in block_events(exchange, body.parallel_tool_calls):
            if found is None:
                yield event("in_progress", {"response": opening})  # Codex's patience is for events, and not comments
                continue
            for kind, fields in _block_events(body, found.phase, found.block):
                if kind == "output_item.done":
                    response["output"].append(fields["item"])
                yield event(kind, fields)
        response |= _ending(exchange.replies[0])
    except (EdgeError, Refusal) as error:
        refusal = DIALECT.refusal(error)
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        response |= {"status": "failed", "error": {"code": code, "message": str(refusal)}}
    yield event(response["status"], {"response": response})


@router.post("")
async def respond(request: Request) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, Asked, RESPONSES)
    exchange = await service.open(request, body.model, lambda opened: body.start(opened.llm, opened.defaults))
    response: Json = {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model or exchange.model,
        "status": "in_progress",
        "output": [],
        "store": False,
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "parallel_tool_calls": body.parallel_tool_calls,
        **body.echoed,
    }
    if body.stream:
        return Stream(exchange, _events(body, exchange, response), DIALECT)

    def build() -> Response:
        reply = exchange.replies[0]
        output = [_item(body, block, _final_status(block)) for block in whole_blocks(reply, body.parallel_tool_calls)]
        return json_response({**response, "output": output, **_ending(reply)})

    return await exchange.whole(build)


DIALECT = Dialect(
    router=router,
    paths=("/v1/responses",),
    fields={"schema": "text.format", "messages": "input"},
    error=openai_error,
    stream_type="text/event-stream",
    frame=named_event,
)
