"""A download that a request asks for."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future

from ..errors import EdgeError
from ..models import resolve
from ..models.pairs import all_pairs
from .wire import Refusal

REPORT_SECONDS = 1


class Pulls:
    """Only names in models.txt can be pulled. One goes on if its client leaves, and ends with the server."""

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._under_way: dict[str, Future[str | None]] = {}

    def check(self) -> None:
        if not self._allowed:
            advice = "run `edge-smcsd pull NAME`, or serve with --allow-pull"
            raise Refusal(403, f"requests cannot download models; {advice}")

    def start(self, name: str) -> "Future[str | None]":
        """Its result is the cause of a failure."""
        pairs = all_pairs()
        pair = pairs.get(resolve.simplified(name)) or pairs.get(resolve.as_pair_name(name))
        if not pair:
            raise Refusal(404, f"{json.dumps(name):.200} is not in models.txt, so it cannot be pulled")
        name = pair.name
        if name not in self._under_way or self._under_way[name].done():
            self._under_way[name] = Future()
            threading.Thread(target=_pull, args=(name, self._under_way[name]), daemon=True).start()
        return self._under_way[name]


def _pull(name: str, done: "Future[str | None]") -> None:
    problem: str | None = "the download failed"
    try:
        resolve.pair(name, None, download=True)
        problem = None
    except EdgeError as error:
        problem = str(error)
    finally:
        done.set_result(problem)


async def seconds_until(done: "Future[str | None]") -> AsyncIterator[None]:
    while not done.done():
        yield
        await asyncio.sleep(REPORT_SECONDS)
