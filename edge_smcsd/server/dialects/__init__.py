"""A module for each API that the server speaks. Each parses its requests, and formats its events and errors."""

from fastapi import Response
from starlette.types import Scope

from ..journal import Visit, reason_of
from ..wire import json_response
from . import anthropic, llama_server, ollama, openai, responses

DIALECTS = [openai.DIALECT, responses.DIALECT, anthropic.DIALECT, ollama.DIALECT, llama_server.DIALECT]
RETRY_SECONDS = 2
_HEADERS = {503: {"Retry-After": str(RETRY_SECONDS)}, 401: {"WWW-Authenticate": "Bearer"}}  # by status


def error_response(error: Exception, scope: Scope) -> Response:
    """In the shape of the dialect with the longest claim on the request's path."""
    Visit.of(scope).reason = reason_of(error)
    path = scope["path"]
    claims = {prefix: dialect for dialect in DIALECTS for prefix in dialect.paths if path.startswith(prefix)}
    dialect = claims[max(claims, key=len)]
    refusal = dialect.refusal(error)
    return json_response(dialect.error(refusal), refusal.status, _HEADERS.get(refusal.status))
