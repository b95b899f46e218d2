"""A module for each API that the server speaks. Each parses its requests, and formats its events and errors."""

from fastapi import Response

from ..wire import json_response
from . import anthropic, ollama, openai, responses

DIALECTS = [openai.DIALECT, responses.DIALECT, anthropic.DIALECT, ollama.DIALECT]
RETRY_SECONDS = 2
_HEADERS = {503: {"Retry-After": str(RETRY_SECONDS)}, 401: {"WWW-Authenticate": "Bearer"}}  # by status


def error_response(error: Exception, path: str) -> Response:
    """In the shape of the dialect with the longest claim on this path."""
    claims = {prefix: dialect for dialect in DIALECTS for prefix in dialect.paths if path.startswith(prefix)}
    dialect = claims[max(claims, key=len)]
    refusal = dialect.refusal(error)
    return json_response(dialect.error(refusal), refusal.status, _HEADERS.get(refusal.status))
