"""A running server, as a `Backend`. It imports nothing heavy, since its point is a quick start."""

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

from ...api.selection import Selection
from ...errors import EdgeError, InputError, ModelError
from ...settings import OLLAMA_OPTIONS
from ...system.waiting import SLICE_SECONDS

CONNECT_SECONDS = 10
USUAL_PORT = 11435
_OLLAMA_NAMES = {ours: theirs for theirs, ours in OLLAMA_OPTIONS.items()}


class _Piece(NamedTuple):
    text: str
    reasoning: str


class RemoteReply:
    """It has no `tokens`, and no `stats` if it was cancelled."""

    progress = (0, 0)
    latest_round = None
    tokens = None

    def __init__(self, response: http.client.HTTPResponse, link: socket.socket) -> None:
        self._link = link
        self._pieces: list[_Piece] = []
        self._unread: queue.SimpleQueue[_Piece | None] = queue.SimpleQueue()  # None ends it
        self._ending: dict[str, Any] = {}  # the last line, once it has come
        self._cancelled = False
        self._all_read = False
        self._reader = threading.Thread(target=self._receive, args=(response,), daemon=True)
        self._reader.start()

    def _receive(self, response: http.client.HTTPResponse) -> None:
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException), self._link, response:
            for event in map(json.loads, response):
                read = event.get("prompt_progress")
                self.progress = (read["processed"], read["total"]) if read else (0, 0)
                if read:
                    continue
                message = event.get("message") or event  # /api/generate has none
                text = message.get("content") or event.get("response", "")
                piece = _Piece(text=text, reasoning=message.get("thinking", ""))
                self._pieces.append(piece)
                self._unread.put(piece)
                self._ending = event if event.get("done") or "error" in event else {}
        self._unread.put(None)

    def cancel(self) -> None:
        self._cancelled = True
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _finished(self) -> dict[str, Any]:
        """Waits for the end, and raises the reply's error."""
        while self._reader.is_alive():
            self._reader.join(SLICE_SECONDS)
        if "error" in self._ending and "failed_generation" not in self._ending:
            raise ModelError(self._ending["error"])
        if not self._ending and not self._cancelled:
            raise ModelError("the server broke the reply off")
        return self._ending

    def read(self, timeout: float | None = None) -> list[_Piece] | None:
        """It may give an empty list even without a timeout."""
        pieces: list[_Piece] = []
        longest = SLICE_SECONDS if timeout is None else timeout
        with contextlib.suppress(queue.Empty):
            while not self._all_read:
                piece = self._unread.get(timeout=0 if pieces else longest)
                if piece is None:
                    self._all_read = True
                else:
                    pieces.append(piece)
        if self._all_read and not pieces:
            self._finished()
            return None
        return pieces

    def __iter__(self) -> Iterator[str]:
        while (pieces := self.read()) is not None:
            if pieces:
                yield "".join(piece.text for piece in pieces)

    @property
    def text(self) -> str:
        self._finished()
        return "".join(piece.text for piece in self._pieces)

    @property
    def reasoning(self) -> str:
        self._finished()
        return "".join(piece.reasoning for piece in self._pieces)

    @property
    def finish_reason(self) -> str:
        return "invalid" if self.misfit else str(self._finished().get("done_reason", "cancelled"))

    @property
    def misfit(self) -> str | None:
        return self._finished().get("error")

    @property
    def selection(self) -> Selection | None:
        return Selection.found_in(self._finished())

    @property
    def stats(self) -> Any:
        stats = self._finished().get("stats")
        return SimpleNamespace(**stats) if stats else None

    @property
    def dropped_messages(self) -> int | None:
        """It does not wait."""
        return int(self._ending.get("dropped_messages", 0)) if self._ending else None


def served_name(model: str | None) -> str | None:
    """A server knows a file by its name."""
    if model and (os.path.isabs(model) or os.path.isfile(model)):
        return os.path.basename(model).removesuffix(".gguf")
    return model


def headers() -> dict[str, str]:
    return {"Content-Type": "application/json", "X-Api-Key": os.environ.get("EDGE_SMCSD_API_KEY", "")}


def unreachable(server: str, error: Exception) -> EdgeError:
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return EdgeError(f"cannot reach the server at {server} ({cause}); `edge-smcsd serve` starts one")


def foreign(server: str) -> EdgeError:
    return EdgeError(f"{server} does not answer as edge-smcsd does")


class Address(NamedTuple):
    secure: bool
    host: str
    port: int | None  # None: the scheme's own
    path: str

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = f":{self.port}" if self.port else ""
        return f"{'https' if self.secure else 'http'}://{host}{port}{self.path}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        """HOST[:PORT], or a URL such as other clients are given."""
        is_url = "//" in text
        with contextlib.suppress(ValueError):
            url = urlsplit(text if is_url else f"http://{text}")
            port = url.port or (None if is_url else USUAL_PORT)
            if url.scheme in ("http", "https") and url.hostname:
                path = url.path.rstrip("/").removesuffix("/v1")
                return cls(secure=url.scheme == "https", host=url.hostname, port=port, path=path)
        raise InputError(f"--server takes an address such as 127.0.0.1:{USUAL_PORT}, not {text!r:.80}")


class RemoteBackend:
    """It speaks Ollama's routes, which can trim a conversation."""

    info = None

    def __init__(self, server: str, model: str | None, ctx: int | None) -> None:
        model = served_name(model)
        self.name = f"{model or 'The model'} at {server}"
        self.defaults: dict[str, Any] = {}
        self._server = server
        self._address = Address.parse(server)
        self._model = model
        self._ctx = ctx
        self._last_chat: RemoteReply | None = None

    @property
    def dropped_messages(self) -> int | None:
        return self._last_chat.dropped_messages if self._last_chat else None

    def takes_media(self) -> bool:
        """False too if the server does not tell. Asking it for a reply will show why."""
        with contextlib.suppress(OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
            response, link = self._post("/api/show", {"model": self._model})
            with link, response:
                return bool(json.load(response)["description"]["projector"])
        return False

    def chat(self, messages: list[dict[str, Any]], *, system: str | None, **settings: Any) -> RemoteReply:
        opening = [{"role": "system", "content": system}] if system else []
        self._last_chat = self._ask("/api/chat", {"messages": opening + messages, "system": system}, settings)
        return self._last_chat

    def complete(self, prompt: str, **settings: Any) -> RemoteReply:
        return self._ask("/api/generate", {"prompt": prompt, "raw": True}, settings)

    def close(self) -> None:
        """Each reply has its own connection."""

    def _ask(self, route: str, body: dict[str, Any], settings: dict[str, Any]) -> RemoteReply:
        options = {_OLLAMA_NAMES.get(name, name): value for name, value in settings.items() if value is not None}
        body["model"] = self._model
        body["return_progress"] = True
        body["format"] = options.pop("schema", None)
        body["think"] = options.pop("think", None)
        body["options"] = options | {"num_ctx": self._ctx}
        try:
            response, link = self._post(route, body)
            if response.status == 200:
                return RemoteReply(response, link)
            problem = str(json.loads(response.read())["error"])
        except (OSError, http.client.HTTPException) as error:
            raise unreachable(self._server, error) from None
        except (ValueError, LookupError, TypeError):
            raise foreign(self._server) from None
        if response.status in (400, 413):
            raise InputError(problem)
        raise ModelError(problem)

    def _post(self, route: str, body: dict[str, Any]) -> tuple[http.client.HTTPResponse, socket.socket]:
        address = self._address
        kind = http.client.HTTPSConnection if address.secure else http.client.HTTPConnection
        connection = kind(address.host, address.port, timeout=CONNECT_SECONDS)
        connection.request("POST", address.path + route, json.dumps(body), headers())
        link = connection.sock
        link.settimeout(None)  # it may have to load a model, or read for minutes
        return connection.getresponse(), link
