"""Reading requests and writing answers, in any dialect."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pydantic
from fastapi import APIRouter, Request, Response

from ..api.reply import Logprob, Reply
from ..errors import ContextError, InputError, ModelError
from ..media.medium import Medium
from ..settings import Settings, parse
from .fields import Fields, under_our_names
from .naming import named

MOST_BODY_BYTES = 8 << 20
MOST_CHAT_BYTES = 64 << 20  # with pictures
MOST_VALUES = MOST_BODY_BYTES // 2  # as the smaller body could hold. Parsed, each takes up to a hundred bytes
MOST_INPUTS = 2048  # to embed at once
Json = dict[str, Any]


class Refusal(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.code = code


class Misfit(Refusal):
    """A reply that does not fit its schema. The status is one that clients do not try again."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(422, str(reply.misfit), code="json_validate_failed")
        self.text = reply.text


class Body(pydantic.BaseModel, extra="allow"):
    """Null stands for absent. Keys that are not declared may be our settings, and are otherwise ignored."""

    most_bytes: ClassVar[int] = MOST_BODY_BYTES

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def own_settings(self, given: Json | None = None) -> Json:
        """Those in its extra fields, or in `given`, and then those in its model's name."""
        in_fields = under_our_names((self.model_extra or {}) if given is None else given)
        return named(getattr(self, "model", None)).settings | parse(Settings, in_fields)

    def refuse(self, **features: object) -> None:
        """Raise if any of these was asked for."""
        for name, asked in features.items():
            if asked:
                raise InputError(f"{name} is not supported", name)


def as_parts(content: Any) -> Any:
    """A text may stand for a list of one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def content_of(parts: Sequence[str | Medium]) -> str | list[Json]:
    """A message's, as `LLM.chat` takes it."""
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": one.kind, one.kind: one} for one in parts
    ]


Parsed = TypeVar("Parsed", bound=Body)


async def read_body(request: Request, model: type[Parsed], fields: Fields | None = None) -> Parsed:
    """As JSON whatever its declared type, since `curl -d` calls it a form."""
    too_large = Refusal(413, f"the body is over the limit of {model.most_bytes >> 20} MB")
    if int(request.headers.get("content-length", 0)) > model.most_bytes:
        raise too_large
    data = bytearray()
    async for block in request.stream():
        data += block
        if len(data) > model.most_bytes:
            raise too_large
    if len(data) > MOST_BODY_BYTES and sum(map(data.count, b",[{")) > MOST_VALUES:
        raise Refusal(413, f"only pictures and sounds may take a body past {MOST_BODY_BYTES >> 20} MB")
    try:
        body = model.model_validate(json.loads(data))
    except pydantic.ValidationError as invalid:
        error = invalid.errors(include_input=False, include_url=False)[0]
        field = str(error["loc"][0]) if error["loc"] else None
        raise InputError(f"{field or 'the body'}: {error['msg']}", field) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if fields:
        fields.check(body.model_extra or {})
    return body


def remarks(reply: Reply) -> Json:
    """What every dialect adds of our own. A call that does not fit is still given out: an agent can answer it."""
    told = {"misfit": reply.misfit} if reply.misfit else {}
    return {"stats": dataclasses.asdict(reply.stats), **told, **selection_of(reply)}


def selection_of(reply: Reply) -> Json:
    return reply.selection.as_json() if reply.selection else {}


def encode(value: Any) -> str:
    """ASCII only: some clients split lines at U+2028."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status_code=status, headers=headers, media_type="application/json")


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {encode(event)}\n\n"


def openai_error(refusal: Refusal) -> Json:
    if refusal.status == 401:
        kind = "authentication"
    elif refusal.status >= 500:
        kind = "server"
    else:
        kind = "invalid_request"
    error = {"message": str(refusal), "type": f"{kind}_error", "param": refusal.field, "code": refusal.code}
    return {"error": error | failed_text(refusal)}


def failed_text(refusal: Refusal) -> Json:
    return {"failed_generation": refusal.text} if isinstance(refusal, Misfit) else {}


def as_floats(vectors: np.ndarray) -> list[list[float]]:
    """Without the digits that float32 never had."""
    return list(vectors.astype(float).round(8).tolist())


def describe_logprob(entry: Logprob) -> dict[str, Any]:
    def fields(of: Logprob) -> dict[str, Any]:
        return {"token": of.piece.decode(errors="replace"), "logprob": of.logprob, "bytes": list(of.piece)}

    return {**fields(entry), "top_logprobs": list(map(fields, entry.top))}


class Dialect(NamedTuple):
    """One API's routes, and how it frames events and errors."""

    router: APIRouter
    paths: tuple[str, ...]  # an error under these prefixes takes its shape, unless another dialect has a longer one
    fields: dict[str, str]  # its names for our arguments
    error: Callable[[Refusal], Any]
    stream_type: str
    frame: Callable[[Any], str]  # one event of a stream

    def refusal(self, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ModelError):
            return Refusal(503, str(error))
        if not isinstance(error, InputError):
            return Refusal(500, "internal error")
        field = self.fields.get(error.field or "", error.field)
        message = str(error)
        if isinstance(error, ContextError):
            return Refusal(400, message, field, code="context_length_exceeded")
        if field and field not in message:
            message = f"{field}: {message}"
        return Refusal(400, message, field)
