"""OpenAI's routes."""

import base64
import codecs
import itertools
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from ...api.llm import LLM
from ...api.reply import Chunk, Logprob, Reply
from ...errors import InputError
from ...models.inventory import Entry
from ...settings import MANY, Settings, pick
from ...text.templates import traits
from .. import fields
from ..naming import named
from ..service import Exchange, Service, Stream
from ..wire import (
    MOST_CHAT_BYTES,
    MOST_INPUTS,
    Body,
    Dialect,
    Json,
    as_floats,
    describe_logprob,
    encode,
    json_response,
    openai_error,
    read_body,
    remarks,
    selection_of,
)

MOST_CHOICES = 16
router = APIRouter(prefix="/v1")


class StreamOptions(Body):
    include_usage: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}
    inline: Json | None = Field(default=None, alias="schema")

    def wanted(self) -> Any:
        """As `LLM.chat` takes a schema."""
        if self.type == "text":
            return None
        if self.type == "json_object":
            return self.inline or "json"
        schema = self.json_schema.get("schema")
        if not isinstance(schema, dict):
            raise InputError("response_format.json_schema.schema must be an object", "response_format")
        return schema


class StructuredOutputs(Body):
    """vLLM's."""

    inline: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    choice: list[str] = []
    regex: str = ""
    grammar: str = ""

    def wanted(self) -> Any:
        self.refuse(**{"structured_outputs.structural_tag": (self.model_extra or {}).get("structural_tag")})
        return "json" if self.json_object else self.inline

    @property
    def settings(self) -> Json:
        forms = {"choices": self.choice, "regex": self.regex, "grammar": self.grammar}
        return {name: value for name, value in forms.items() if value}


class Common(Body):
    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    max_completion_tokens: int | None = Field(None, ge=1)
    # llama-server's and vLLM's.
    repetition_penalty: float | None = None
    n_predict: int | None = None
    cache_prompt: bool = True
    return_tokens: bool = False
    json_schema: Json | None = None
    guided_json: Json | str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # Our own.
    inline: Any = Field(default=None, alias="schema")
    ctx: int | None = Field(None, ge=8, le=2**24)

    def within_ctx(self, llm: LLM) -> LLM:
        return LLM(llm.pair, llm.defaults, info=llm.info, window=self.ctx)

    def _schema(self) -> Any:
        ways = [self.response_format.wanted(), self.structured_outputs.wanted(), self.json_schema, self.guided_json]
        given = [schema for schema in (*ways, self.inline) if schema is not None]
        particular = [schema for schema in given if schema != "json"] or given
        if any(schema != particular[0] for schema in particular):
            raise InputError("response_format: the request gives two different schemas", "response_format")
        return particular[0] if particular else None

    def each_choice(self, defaults: Json) -> Iterator[Json]:
        """The arguments of each of the `n` replies."""
        renamed = {
            "max_tokens": self.max_completion_tokens or (MANY if self.n_predict == -1 else self.n_predict),
            "repeat_penalty": self.repetition_penalty,
            "cache": None if self.cache_prompt else False,
        }
        given = (self.model_extra or {}) | pick(Settings, renamed) | self.structured_outputs.settings
        if given.get("top_k") == -1:  # as vLLM switches it off
            given["top_k"] = 0
        settings = {**defaults, **self.own_settings(given), "schema": self._schema()}
        seed = settings.pop("seed", -1)  # which stands for none, as in llama-server
        for i in range(self.n):
            yield settings if seed == -1 else {**settings, "seed": seed + i}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatBody(Common):
    most_bytes = MOST_CHAT_BYTES
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    think: bool | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    system: str | None = None

    def start(self, exchange: Exchange) -> Iterator[Reply]:
        self.refuse(add_generation_prompt=not self.add_generation_prompt and not self.continue_final_message)
        self.refuse(echo=(self.model_extra or {}).get("echo"))
        asked: Json = {
            "system": self.system,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "think": self._think(exchange.defaults),
            "chat_template_kwargs": traits.effort(self.reasoning_effort) | self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        llm = self.within_ctx(exchange.llm)
        return (llm.chat(self.messages, **settings | asked) for settings in self.each_choice(exchange.defaults))

    def _think(self, defaults: Json) -> Any:
        """Clients say it in three ways. The most direct one counts, and the server's own wish comes last."""
        by_effort = None if self.reasoning_effort is None else self.reasoning_effort not in ("none", "minimal")
        switches = (self.think, *map(self.chat_template_kwargs.get, traits.SWITCHES), by_effort, defaults.get("think"))
        return next((switch for switch in switches if switch is not None), None)

    def _logprobs(self, entries: list[Logprob]) -> Json | None:
        return {"content": list(map(describe_logprob, entries))} if self.logprobs else None

    def whole(self, index: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            calls = reply.tool_calls if self.parallel_tool_calls else reply.tool_calls[:1]
            message["content"] = reply.text or None
            message["tool_calls"] = [
                _call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in calls
            ]
        return {"message": message, "logprobs": self._logprobs(reply.logprobs)}

    def opening(self, index: int) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def pieces(self, index: int, chunk: Chunk, offset: int) -> Iterator[Json]:
        if (chunk.text or chunk.reasoning or chunk.logprobs) and not chunk.repeats_call:
            delta = {"content": chunk.text}
            if chunk.reasoning:
                delta["reasoning_content"] = chunk.reasoning
            yield {"delta": delta, "logprobs": self._logprobs(chunk.logprobs)}
        for call in chunk.calls:
            if self.parallel_tool_calls or call.number == 0:
                piece = _call(call.id, call.name, "") if call.first else {"function": {"arguments": call.arguments}}
                yield {"delta": {"tool_calls": [{"index": call.number, **piece}]}}

    def closing(self, index: int, reply: Reply) -> Json:
        return {"delta": {}}


def _one_or_many(given: Any) -> Any:
    """A list of token ids is one text."""
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    return [given] if is_one else given


Texts = Annotated[list[str | list[Any]], BeforeValidator(_one_or_many)]


class Echo(NamedTuple):
    """A prompt, as a choice repeats it."""

    text: str = ""
    unscored: Sequence[str] = ()  # its first token, unless the model has a start token to put before it
    scores: Sequence[Logprob] = ()
    tokens: int = 0


class CompletionBody(Common):
    prompts: Texts = Field(alias="prompt")
    suffix: str | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int = 1
    _echoes: list[Echo] = []  # of each prompt

    @property
    def only_echoes(self) -> bool:
        return self.echo and (self.model_extra or {}).get("max_tokens") == 0

    def _read_prompts(self, exchange: Exchange) -> None:
        self.refuse(best_of=self.best_of > self.n)
        if not 0 < len(self.prompts) * self.n <= MOST_CHOICES:
            raise InputError(f"prompt and n must ask for 1 to {MOST_CHOICES} replies", "prompt")
        if self.echo and self.suffix and self.logprobs is not None:
            raise InputError("echo cannot score a prompt that has a suffix", "echo")
        self._echoes = [self._echo(prompt, exchange) if self.echo else Echo() for prompt in self.prompts]

    def _echo(self, prompt: str | list[Any], exchange: Exchange) -> Echo:
        llm = self.within_ctx(exchange.llm)
        scores = []
        if self.logprobs is not None:
            asked = exchange.defaults | named(self.model).settings | (self.model_extra or {})
            cache = self.cache_prompt and asked.get("cache")
            scores = llm.score(prompt, logprobs=self.logprobs, cache=cache, progress=exchange.report)
            exchange.visit.tokens_read += len(scores) + 1
        text = prompt if isinstance(prompt, str) else llm.detokenize(prompt)
        tokens = llm.tokenize(prompt, parse_special=True) if isinstance(prompt, str) else prompt
        unscored = [llm.detokenize(tokens[:1])] if len(tokens) > len(scores) else []
        return Echo(text=text, unscored=unscored, scores=scores, tokens=len(tokens))

    def start(self, exchange: Exchange) -> Iterator[Reply]:
        choices = list(self.each_choice(exchange.defaults))  # first, since it may be refused and scoring is slow
        self._read_prompts(exchange)
        llm = self.within_ctx(exchange.llm)
        for prompt, settings in itertools.product(self.prompts, choices):
            arguments = {name: value for name, value in settings.items() if name != "think"}
            yield llm.complete(prompt, suffix=self.suffix, logprobs=self.logprobs, **arguments)

    def echoed(self, exchange: Exchange) -> Json:
        """The answer, if no token is to be written."""
        if self.stream:
            raise InputError("with max_tokens 0 there is nothing to stream", "stream")
        self._read_prompts(exchange)
        indices = range(len(self.prompts) * self.n)
        choices = [{"index": index, **self.opening(index)[0], "finish_reason": "length"} for index in indices]
        tokens = sum(echo.tokens for echo in self._echoes)
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        return {**_head("cmpl", "text_completion", self.model or exchange.model), "choices": choices, "usage": usage}

    def whole(self, index: int, reply: Reply) -> Json:
        echo = self._echoes[index // self.n]
        logprobs = self._logprobs(
            [*echo.scores, *reply.logprobs, *self._withheld(reply)], offset=0, unscored=echo.unscored
        )
        return {"text": echo.text + reply.text, "logprobs": logprobs}

    def opening(self, index: int) -> list[Json]:
        echo = self._echoes[index // self.n]
        logprobs = self._logprobs(echo.scores, offset=0, unscored=echo.unscored)
        return [{"text": echo.text, "logprobs": logprobs}] if self.echo else []

    def pieces(self, index: int, chunk: Chunk, offset: int) -> Iterator[Json]:
        echoed = len(self._echoes[index // self.n].text)
        yield {"text": chunk.text, "logprobs": self._logprobs(chunk.logprobs, echoed + offset)}

    def _logprobs(self, entries: Sequence[Logprob], offset: int, unscored: Sequence[str] = ()) -> Json | None:
        if self.logprobs is None:
            return None
        tokens = [*unscored, *map(_text, entries)]
        # A character may be split over tokens, and counts once.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        lengths = [*map(len, unscored), *(len(decoder.decode(entry.piece)) for entry in entries)]
        *starts, _end = itertools.accumulate(lengths, initial=offset)
        nothing = [None] * len(unscored)
        return {
            "tokens": tokens,
            "token_logprobs": [*nothing, *(entry.logprob for entry in entries)],
            "top_logprobs": [*nothing, *map(_alternatives, entries)],
            "text_offset": starts,
        }

    def _withheld(self, reply: Reply) -> list[Logprob]:
        """A harness takes the last score for that of the one token that it asked for, even if that ends the reply."""
        return reply.withheld_logprobs if self.echo else []

    def closing(self, index: int, reply: Reply) -> Json:
        withheld = self._withheld(reply)
        offset = len(self._echoes[index // self.n].text + reply.text)
        return {"text": "", "logprobs": self._logprobs(withheld, offset) if withheld else None}


def _alternatives(entry: Logprob) -> dict[str, float]:
    """Of parts of characters, which all read the same, the likeliest stands."""
    alternatives: dict[str, float] = {}
    for other in entry.top:
        alternatives.setdefault(_text(other), other.logprob)
    return alternatives


def _text(entry: Logprob) -> str:
    return entry.piece.decode(errors="replace")


def _totals(body: Common, replies: list[Reply]) -> Json:
    """A prompt counts once, however many choices it has."""
    first_choices = replies[:: body.n]
    prompt_tokens = sum(reply.stats.prompt_tokens for reply in first_choices)
    completion_tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.stats.cached_tokens for reply in first_choices)},
    }


def _ending(body: Common, reply: Reply) -> Json:
    tokens = {"tokens": reply.tokens} if body.return_tokens else {}
    return {"finish_reason": reply.finish_reason, **tokens, **selection_of(reply)}


def _event(value: Any) -> str:
    return f"data: {encode(value)}\n\n"


async def _events(body: ChatBody | CompletionBody, exchange: Exchange, head: Json) -> AsyncIterator[str]:
    def event(index: int, choice: Json, **extras: Any) -> str:
        choice = {"index": index, "logprobs": None, "finish_reason": None, **choice}
        return _event({**head, "choices": [choice], **extras})

    for index, reply in enumerate(exchange.replies):
        for choice in body.opening(index):
            yield event(index, choice)
        offset = 0
        async for chunk in exchange.chunks(reply):
            if chunk is None:
                yield ": waiting\n\n"
                continue
            for choice in body.pieces(index, chunk, offset):
                yield event(index, choice)
            offset += len(chunk.text)
        yield event(index, body.closing(index, reply) | _ending(body, reply), **remarks(reply))
    if body.stream_options.include_usage:
        yield _event({**head, "choices": [], "usage": _totals(body, exchange.replies)})
    yield "data: [DONE]\n\n"


def _head(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


async def _answer(request: Request, body: ChatBody | CompletionBody, prefix: str, kind: str) -> Response:
    service: Service = request.app.state.service
    exchange = await service.open(request, body.model, body.start, ctx=body.ctx)
    head = _head(prefix, kind, body.model or exchange.model)
    if body.stream:
        return Stream(exchange, _events(body, exchange, head), DIALECT)

    def build() -> Response:
        replies = exchange.replies
        choices = [
            {"index": index, **body.whole(index, reply), **_ending(body, reply)} for index, reply in enumerate(replies)
        ]
        told = {name: value for reply in reversed(replies) for name, value in remarks(reply).items()}  # the first's
        return json_response({**head, "choices": choices, "usage": _totals(body, replies), **told})

    return await exchange.whole(build)


@router.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatBody, fields.OPENAI)
    return await _answer(request, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")


@router.post("/completions")
async def completions(request: Request) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, CompletionBody, fields.OPENAI)
    if body.only_echoes:
        return await service.compute(request, body.model, body.echoed, ctx=body.ctx)
    return await _answer(request, body, "cmpl", "text_completion")


class EmbeddingBody(Body):
    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False

    def answer(self, exchange: Exchange) -> Json:
        if not 0 < len(self.input) <= MOST_INPUTS:
            raise InputError(f"input must hold 1 to {MOST_INPUTS} texts", "input")
        vectors, tokens = exchange.llm.embed(
            self.input, dimensions=self.dimensions, truncate=self.truncate, progress=exchange.report
        )
        exchange.visit.tokens_read = tokens
        rows: list[Any]
        if self.encoding_format == "base64":
            rows = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            rows = as_floats(vectors)
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.model or exchange.model, "usage": usage}


@router.post("/embeddings")
async def embeddings(request: Request) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, EmbeddingBody)
    return await service.compute(request, body.model, body.answer)


def _describe(name: str, entry: Entry) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(entry.modified),
        "owned_by": "edge-smcsd",
        "architecture": {"input_modalities": entry.inputs},
    }


@router.get("/models")
def models(request: Request) -> Response:
    offered = request.app.state.service.registry.names.listed()
    return json_response({"object": "list", "data": [_describe(name, entry) for name, entry in offered.items()]})


@router.get("/models/{name:path}")
def model(request: Request, name: str) -> Response:
    return json_response(_describe(name, request.app.state.service.registry.names.find(name)))


DIALECT = Dialect(
    router=router,
    paths=("",),  # its errors are the usual ones, so it claims every path that no other dialect does
    fields={"schema": "response_format"},
    error=openai_error,
    stream_type="text/event-stream",
    frame=_event,
)
