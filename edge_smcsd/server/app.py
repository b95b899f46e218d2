"""The application, and running it."""

import asyncio
import ipaddress
import logging
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..errors import EdgeError
from ..system.processes import LISTENING_OPTION
from .dialects import DIALECTS, error_response
from .gate import Access, Gate
from .journal import Journal
from .service import Service
from .wire import Refusal, json_response

REAP_SECONDS = 0.25


def create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service = service
    app.add_middleware(Gate, access=access)
    for dialect in DIALECTS:
        app.include_router(dialect.router)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            route = f"{request.method} {request.scope['path']:.200}"
            error = Refusal(error.status_code, f"edge-smcsd does not offer {route}")
        elif isinstance(error, ClientDisconnect):
            error = Refusal(499, "the client has gone")
        response = error_response(error, request.scope)
        service.metrics.refusals.labels(response.status_code).inc()
        return response

    for kind in (Refusal, EdgeError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def alive() -> Response:
        return Response("Ollama is running (edge-smcsd)", media_type="text/plain")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def bind(host: str, port: int) -> tuple[socket.socket, bool]:
    """A socket that does not listen yet, and whether only this machine can reach it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, LISTENING_OPTION, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise EdgeError(f"cannot listen on {host}:{port}: {cause}; see --host and --port") from None
    return bound, ipaddress.ip_address(address[0]).is_loopback


class _Server(uvicorn.Server):
    service: Service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.service.stopping = True  # so that running replies end with an error event
        self.should_exit = True

    async def main_loop(self) -> None:
        reaper = asyncio.create_task(self._reap())
        await super().main_loop()
        reaper.cancel()

    async def _reap(self) -> None:
        while True:
            await asyncio.sleep(REAP_SECONDS)
            await asyncio.to_thread(self.service.registry.unload_expired)


def run(service: Service, access: Access, bound: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C."""
    app = Journal(create_app(service, access))
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5, ws="none")
    server = _Server(config)
    server.service = service
    bound.listen()
    host, port = bound.getsockname()[:2]
    shown_host = f"[{host}]" if ":" in host else host
    logging.getLogger("edge_smcsd").info("Listening on http://%s:%d", shown_host, port)
    try:
        server.run([bound])
    finally:
        service.registry.close()
