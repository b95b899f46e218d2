"""Reading requests and writing answers, in either dialect."""

import json
from typing import Any, TypeVar

import pydantic
from fastapi import Request, Response

from ..errors import ContextError, InputError, ModelError

MOST_BODY_BYTES = 8 << 20
RETRY_SECONDS = 2


class Refusal(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code


class Body(pydantic.BaseModel):
    """Unknown keys are ignored, and null stands for absent."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Speculation(Body):
    """Our own settings, which any request may carry."""

    mode: str | None = None
    particles: int | None = None
    draft_tokens: int | None = None
    guard: float | None = None
    lag: int | None = None
    error_budget: float | None = None
    power: float | None = None
    cache: bool | None = None

    def pick(self, model: type[Body]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in model.model_fields if getattr(self, name) is not None}


Parsed = TypeVar("Parsed", bound=Body)


def validated(model: type[Parsed], data: Any) -> Parsed:
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as invalid:
        error = invalid.errors(include_input=False, include_url=False)[0]
        field = str(error["loc"][0]) if error["loc"] else None
        raise InputError(f"{field or 'the body'}: {error['msg']}", field) from None


async def read_body(request: Request, model: type[Parsed]) -> Parsed:
    """As JSON whatever its declared type, since `curl -d` calls it a form."""
    too_large = Refusal(413, f"the body is over the limit of {MOST_BODY_BYTES >> 20} MB")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for block in request.stream():
        data += block
        if len(data) > MOST_BODY_BYTES:
            raise too_large
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    return validated(model, parsed)


def encode(value: Any) -> str:
    """ASCII only: some clients split lines at U+2028."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def as_refusal(error: Exception, ollama: bool) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        renamed = {"schema": "format", "max_tokens": "num_predict"} if ollama else {"schema": "response_format"}
        field = renamed.get(error.field or "", error.field)
        if isinstance(error, ContextError):
            return Refusal(400, str(error), field, "context_length_exceeded")
        return Refusal(400, str(error) if not field or field in str(error) else f"{field}: {error}", field)
    return Refusal(503, str(error)) if isinstance(error, ModelError) else Refusal(500, "internal error")


def error_body(error: Exception, ollama: bool) -> dict[str, Any]:
    refusal = as_refusal(error, ollama)
    if ollama:
        return {"error": str(refusal)}
    kind = (
        "server_error"
        if refusal.status >= 500
        else "authentication_error"
        if refusal.status == 401
        else "invalid_request_error"
    )
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": refusal.code}}


def error_response(error: Exception, path: str) -> Response:
    ollama = path.startswith("/api/")
    status = as_refusal(error, ollama).status
    headers = {503: {"Retry-After": str(RETRY_SECONDS)}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return json_response(error_body(error, ollama), status, headers)
