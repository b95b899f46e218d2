"""Send jobs to a server. Without --server that is our own, within this process, so both give the same results."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import httpx

from ...errors import InputError, ModelError
from ...settings import DEFAULTS
from ..conversations import remote
from .job import Answer, Job, Json

AHEAD = 4  # batches of replies that are started beyond the oldest, so that a long one leaves no row idle
BUSY_SECONDS = 0.5
_OF_ONE_LINE = (200, 400, 413, 422)  # any other status would be every line's


class Asker:
    def __init__(self, client: httpx.AsyncClient, name: str, model: str | None, ahead: int) -> None:
        self._client = client
        self._name = name  # of the server, for errors
        self._model = model
        self._ahead = ahead

    def run(self, jobs: Sequence[Job], take: Callable[[Job, Answer], None]) -> None:
        """The answers are taken in order."""
        asyncio.run(self._run(deque(jobs), take))

    async def _run(self, waiting: deque[Job], take: Callable[[Job, Answer], None]) -> None:
        running: deque[tuple[Job, asyncio.Task[Answer]]] = deque()
        async with self._client:
            try:
                while waiting or running:
                    while waiting and len(running) < self._ahead:
                        job = waiting.popleft()
                        running.append((job, asyncio.create_task(self._answer(job))))
                    job, oldest = running.popleft()
                    take(job, await oldest)
            finally:
                for _, task in running:
                    task.cancel()
                await asyncio.gather(*(task for _, task in running), return_exceptions=True)

    async def _answer(self, job: Job) -> Answer:
        try:
            content = json.dumps({"model": self._model, **job.body_to_send()})
        except InputError as unread:
            return Answer(400, {"error": {"code": None, "message": str(unread)}})
        while True:
            try:
                response = await self._client.post(job.url, content=content)
                body = response.json()
                error = body.get("error") or {"code": None, "message": ""}
                is_busy = error["code"] == "queue_full"
            except httpx.HTTPError as failure:
                raise remote.unreachable(self._name, failure) from None
            except (ValueError, LookupError, TypeError, AttributeError):
                raise remote.foreign(self._name) from None
            names_a_model = response.status_code == 404 and "model" in job.body
            if response.status_code in _OF_ONE_LINE or names_a_model:
                return Answer(response.status_code, body)
            if not is_busy:
                raise ModelError(error["message"])
            await asyncio.sleep(BUSY_SECONDS)


@contextmanager
def asker(server: str | None, loading: Json, defaults: Json) -> Iterator[Asker]:
    """`defaults` are arguments for every reply that no request could carry. Only this process can take any."""
    ahead = AHEAD * (DEFAULTS | loading)["parallel"]
    if server:
        client = httpx.AsyncClient(
            base_url=remote.Address.parse(server).url,
            headers=httpx.Headers(remote.headers(), encoding="utf-8"),
            timeout=httpx.Timeout(None, connect=remote.CONNECT_SECONDS),
            trust_env=False,
        )
        yield Asker(client, server, remote.served_name(loading.get("model")), ahead)
        return

    from ...server.app import create_app
    from ...server.gate import Access
    from ...server.registry import ModelRegistry
    from ...server.service import Service

    registry = ModelRegistry(loading, aliases={}, idle_seconds=None)
    try:
        app = create_app(Service(registry, defaults, capacity=ahead), Access())
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost", timeout=None)
        yield Asker(client, "this process", model=None, ahead=ahead)
    finally:
        registry.close()
