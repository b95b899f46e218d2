"""`--server`, for the commands that make single requests."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

from ..errors import InputError, ModelError
from .conversations import remote

# EDGE_SMCSD_SERVER does not count here: it is set for replies, and must not redirect a pull or a removal.
server_option = click.option("--server", metavar="HOST:PORT", help="Have a running `edge-smcsd serve` do it.")


def refuse_beside_server(given: Mapping[str, Any], sent: Collection[str]) -> None:
    for name, value in given.items():
        if name not in sent and value is not None:
            raise InputError(f"--{name.replace('_', '-')} is the server's to choose; drop it, or --server")


def _problem(answer: Any) -> str:
    error = answer["error"]
    return str(error["message"] if isinstance(error, dict) else error)


class Client:
    def __init__(self, server: str) -> None:
        self._server = server
        self._url = remote.Address.parse(server).url

    @contextmanager
    def _response(self, method: str, route: str, body: Any) -> Iterator[Any]:
        import httpx

        try:
            with httpx.stream(
                method,
                self._url + route,
                content=None if body is None else json.dumps(body),
                headers=httpx.Headers(remote.headers(), encoding="utf-8"),
                timeout=httpx.Timeout(None, connect=remote.CONNECT_SECONDS),
                trust_env=False,
            ) as response:
                if response.status_code != 200:
                    kind = InputError if response.status_code in (400, 413) else ModelError
                    raise kind(_problem(json.loads(response.read())))
                yield response
        except httpx.HTTPError as error:
            raise remote.unreachable(self._server, error) from None
        except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
            raise remote.foreign(self._server) from None

    def ask(self, method: str, route: str, body: Any = None, needs: str | None = None) -> Any:
        """The answer, or its field `needs`."""
        with self._response(method, route, body) as response:
            answer = json.loads(response.read() or "null")
            return answer[needs] if needs else answer

    def stream(self, route: str, body: Any) -> Iterator[dict[str, Any]]:
        """Ollama's lines, up to the one that says that it has succeeded."""
        with self._response("POST", route, body) as response:
            for event in map(json.loads, response.iter_lines()):
                if "error" in event:
                    raise ModelError(_problem(event))
                if event["status"] == "success":
                    return
                yield event
        raise ModelError("the server broke its answer off")
