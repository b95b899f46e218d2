"""Who may come in: Host and Origin checks, CORS, and the API key."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .dialects import error_response
from .wire import Refusal

_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?|(app|file|tauri|vscode-webview|vscode-file)://.*",
    re.I,
)


_ROUTES = "chat/completions|completions|embeddings|models|responses|messages|rerank(?:ing)?|(?:de)?tokenize(?:r_info)?"
_VERSIONED = re.compile(rf"^(?:/v1)*(?=/(?:{_ROUTES})(?:/|$))")


def _route(path: str) -> str:
    """A client's base address may end in a slash, or lack its /v1, or have one that the client adds again."""
    return _VERSIONED.sub("/v1", re.sub("//+", "/", path), count=1)


@dataclass(frozen=True)
class Access:
    loopback: bool = True
    api_key: str | None = None
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()

    def knows_host(self, header: str) -> bool:
        """A public name that resolves to this machine is how a web page would reach us (DNS rebinding)."""
        try:
            host = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        try:
            return not ipaddress.ip_address(host).is_global
        except ValueError:
            names = ("localhost", socket.gethostname().lower(), *map(str.lower, self.hosts))
            return host in names or host.endswith((".localhost", ".local", ".internal"))

    def knows_origin(self, origin: str) -> bool:
        return bool(_LOCAL_ORIGIN.fullmatch(origin)) or origin in self.origins or "*" in self.origins

    def knows_key(self, headers: Headers) -> bool:
        if not self.api_key:
            return True
        given = [headers.get("x-api-key", "")]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            given.append(token)
        wanted = self.api_key.encode()
        # Starlette reads a header's bytes as Latin-1.
        return any(hmac.compare_digest(key.strip().encode("latin-1"), wanted) for key in given)


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope["path"] = _route(scope["path"])
        headers = Headers(scope=scope)
        origin = headers.get("origin")

        async def send_with_origin(message: Message) -> None:
            if message["type"] == "http.response.start" and origin and self._access.knows_origin(origin):
                MutableHeaders(scope=message).update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
            await send(message)

        answer = self._own_answer(scope, headers) or self._app
        await answer(scope, receive, send_with_origin)

    def _own_answer(self, scope: Scope, headers: Headers) -> Response | None:
        """A refusal or a preflight's answer; None lets the request in."""
        access = self._access
        path = scope["path"]
        if access.loopback and not access.knows_host(headers.get("host", "localhost")):
            return error_response(Refusal(403, "this Host is not allowed; see --allow-host"), scope)
        # A page can POST plain text with no preflight, so withholding CORS headers would not be enough.
        if "origin" in headers and not access.knows_origin(headers["origin"]):
            return error_response(Refusal(403, "this Origin is not allowed; see --allow-origin"), scope)
        if scope["method"] == "OPTIONS":
            asked = headers.get("access-control-request-headers", "Authorization, Content-Type")
            allowed = {"Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE", "Access-Control-Allow-Headers": asked}
            return Response(status_code=204, headers=allowed)
        if path != "/health" and not access.knows_key(headers):
            return error_response(Refusal(401, "the API key is missing or wrong", code="invalid_api_key"), scope)
        return None
