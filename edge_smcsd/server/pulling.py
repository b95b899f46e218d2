"""A download that a request asks for."""

import json
import threading
from concurrent.futures import Future
from typing import NamedTuple

from .. import progress
from ..errors import EdgeError
from ..models import resolve
from ..models.pairs import all_pairs
from .wire import Refusal


class Download(NamedTuple):
    file: str
    size: int


class Pull:
    def __init__(self, name: str) -> None:
        self.name = name
        self.arrived: dict[Download, int] = {}  # bytes
        self.done: Future[str | None] = Future()  # with the cause of a failure
        self.done.set_running_or_notify_cancel()  # or a client that leaves would cancel it
        threading.Thread(target=self._run, daemon=True).start()

    def _note(self, file: str, done: int, size: int) -> None:
        self.arrived[Download(file, size)] = done

    def _run(self) -> None:
        progress.bytes_watcher.set(self._note)
        problem: str | None = "the download failed"
        try:
            resolve.pair(self.name, None, download=True)
            problem = None
        except EdgeError as error:
            problem = str(error)
        finally:
            self.done.set_result(problem)


class Pulls:
    """Only names that are listed here can be pulled. One goes on if its client leaves, and ends with the server."""

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._under_way: dict[str, Pull] = {}

    def check(self) -> None:
        if not self._allowed:
            advice = "run `edge-smcsd pull`, `create` or `rm` on the server's machine, or serve with --allow-pull"
            raise Refusal(403, f"requests cannot download models or change names; {advice}")

    def start(self, name: str) -> Pull:
        pairs = all_pairs()
        pair = pairs.get(resolve.simplified(name)) or pairs.get(resolve.as_pair_name(name))
        if not pair:
            raise Refusal(404, f"{json.dumps(name):.200} is not in models.txt, so it cannot be pulled")
        name = pair.name
        if name not in self._under_way or self._under_way[name].done.done():
            self._under_way[name] = Pull(name)
        return self._under_way[name]
