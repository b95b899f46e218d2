"""A running server in place of a loaded model. It imports nothing heavy, since its point is a quick start."""

import contextlib
import http.client
import json
import os
import queue
import socket
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ...errors import EdgeError, InputError, ModelError
from ...settings import OLLAMA_OPTIONS

CONNECT_SECONDS = 10


class Piece(NamedTuple):
    text: str
    reasoning: str


class RemoteReply:
    """As much of a `Reply` as the commands use. It has no `tokens`, and no `stats` if it was cancelled."""

    progress, latest_round, tokens = (0, 0), None, None

    def __init__(self, response: http.client.HTTPResponse, link: socket.socket) -> None:
        self._link, self._pieces, self._unread = link, list[Piece](), queue.SimpleQueue[Piece | None]()
        self._ending: dict[str, Any] = {}
        self._cancelled = self._over = False
        self._reader = threading.Thread(target=self._receive, args=(response,), daemon=True)
        self._reader.start()

    def _receive(self, response: http.client.HTTPResponse) -> None:
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException), self._link, response:
            for event in map(json.loads, response):
                message = event.get("message") or event
                self._pieces.append(
                    Piece(message.get("content") or event.get("response", ""), message.get("thinking", ""))
                )
                self._unread.put(self._pieces[-1])
                self._ending = event if event.get("done") or "error" in event else {}
        self._unread.put(None)

    def cancel(self) -> None:
        self._cancelled = True
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _finished(self) -> dict[str, Any]:
        self._reader.join()
        if "error" in self._ending or not (self._ending or self._cancelled):
            raise ModelError(self._ending.get("error", "the server broke the reply off"))
        return self._ending

    def read(self, timeout: float | None = None) -> list[Piece] | None:
        pieces = list[Piece]()
        with contextlib.suppress(queue.Empty):
            while not self._over and (piece := self._unread.get(timeout=0 if pieces else timeout)):
                pieces.append(piece)
            self._over = True
        if self._over and not pieces:
            self._finished()
            return None
        return pieces

    def __iter__(self) -> Iterator[str]:
        while (pieces := self.read()) is not None:
            yield "".join(piece.text for piece in pieces)

    def _whole(self, part: str) -> str:
        self._finished()
        return "".join(getattr(piece, part) for piece in self._pieces)

    @property
    def text(self) -> str:
        return self._whole("text")

    @property
    def reasoning(self) -> str:
        return self._whole("reasoning")

    @property
    def finish_reason(self) -> str:
        return str(self._finished().get("done_reason", "cancelled"))

    @property
    def stats(self) -> Any:
        return SimpleNamespace(**stats) if (stats := self._finished().get("stats")) else None

    @property
    def dropped_messages(self) -> int:
        return int(self._finished().get("dropped_messages", 0))


class Remote:
    def __init__(self, address: str, model: str | None, ctx: int | None) -> None:
        self._address, self._ctx, self.defaults = address, ctx, dict[str, Any]()
        # The server knows a file by its name.
        self._model = os.path.basename(model).removesuffix(".gguf") if model and os.path.isabs(model) else model
        self.name = f"{self._model or 'The model'} at {address}"
        try:
            self._url = url = urlsplit(address if "//" in address else f"http://{address}")
            self._port = url.port or (None if "//" in address else 11435)
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError
        except ValueError:
            raise InputError(f"--server takes an address such as 127.0.0.1:11435, not {address!r:.80}") from None

    def _ask(self, route: str, body: dict[str, Any], settings: dict[str, Any]) -> RemoteReply:
        theirs = {ours: name for name, ours in OLLAMA_OPTIONS.items()}
        options = {theirs.get(name, name): value for name, value in settings.items() if value is not None}
        body |= {"model": self._model, "format": options.pop("schema", None), "think": options.pop("think", None)}
        body["options"] = options | {"num_ctx": self._ctx}
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json", "X-Api-Key": os.environ.get("EDGE_SMCSD_API_KEY", "")}
        try:
            connection = kind(self._url.hostname or "", self._port, timeout=CONNECT_SECONDS)
            connection.request(
                "POST", self._url.path.rstrip("/").removesuffix("/v1") + route, json.dumps(body), headers
            )
            (link := connection.sock).settimeout(None)  # it may have to load a model, or read for minutes
            if (response := connection.getresponse()).status == 200:
                return RemoteReply(response, link)
            problem = str(json.loads(response.read())["error"])
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or error
            raise EdgeError(
                f"cannot reach the server at {self._address} ({cause}); `edge-smcsd serve` starts one"
            ) from None
        except (ValueError, LookupError, TypeError):
            raise EdgeError(f"{self._address} does not answer as edge-smcsd does") from None
        raise (InputError if response.status in (400, 413) else ModelError)(problem)

    def chat(self, messages: list[dict[str, Any]], system: str | None = None, **settings: Any) -> RemoteReply:
        opening = [{"role": "system", "content": system}] if system else []
        return self._ask("/api/chat", {"messages": opening + messages}, settings)

    def complete(self, prompt: str, **settings: Any) -> RemoteReply:
        return self._ask("/api/generate", {"prompt": prompt, "raw": True}, settings)

    def close(self) -> None:
        pass
