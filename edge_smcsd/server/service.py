"""A request's life, shared by all dialects: admission, starting off the event loop, streaming, and cancelling."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from ..api.llm import LLM
from ..api.reply import Chunk, Reply
from ..errors import EdgeError
from .journal import Visit, reason_of
from .metrics import Metrics
from .pulling import Pulls
from .registry import ModelRegistry, Resident
from .wire import Dialect, Misfit, Refusal, json_response

POLL_SECONDS = 0.1  # how often a waiting request looks whether its client is still there
SILENCE_SECONDS = 5
Result = TypeVar("Result")
Start = Callable[["Exchange"], Iterator[Reply]]  # it runs on a thread, once the model is loaded


class Service:
    def __init__(self, registry: ModelRegistry, defaults: dict[str, Any], capacity: int, pulls: bool = False) -> None:
        self.registry = registry
        self.defaults = defaults
        self.capacity = capacity  # requests, running or waiting
        self.pulls = Pulls(allowed=pulls)
        self.exchanges: set[Exchange] = set()  # running or waiting
        self.stopping = False
        # A thread for each admitted request, so that none waits behind the others' waiting.
        self._threads = ThreadPoolExecutor(capacity, "edge-smcsd request")
        self.metrics = Metrics()
        self.metrics.watch("requests_in_flight", "Requests running or queued", lambda: len(self.exchanges))
        self.metrics.watch("loaded_models", "Models in memory", lambda: len(registry.models()))
        self.metrics.watch("kv_cells", "Target cells held", lambda: sum(llm.kv_cells for llm in registry.models()))

    async def in_thread(self, task: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, task, *arguments)

    async def open(
        self,
        request: Request,
        model: str | None,
        start: Start,
        keep_alive: float | None = None,
        ctx: int | None = None,
    ) -> "Exchange":
        """Everything that a caller can get wrong fails here, before a status line is sent."""
        exchange = self._admitted(request, keep_alive)
        await exchange.open(model, start, ctx)
        return exchange

    def _admitted(self, request: Request, keep_alive: float | None) -> "Exchange":
        if len(self.exchanges) >= self.capacity:
            raise Refusal(503, f"the server is busy with {len(self.exchanges)} requests; try again", code="queue_full")
        exchange = Exchange(self, request, keep_alive)
        self.exchanges.add(exchange)
        return exchange

    async def compute(
        self,
        request: Request,
        model: str | None,
        task: Callable[["Exchange"], Any],
        keep_alive: float | None = None,
        ctx: int | None = None,
    ) -> Response:
        """For a request that needs a model and no reply. It answers with what `task` returns."""
        answers = []

        def start(exchange: Exchange) -> Iterator[Reply]:
            answers.append(json_response(task(exchange)))
            return iter(())

        exchange = await self.open(request, model, start, keep_alive, ctx)
        return await exchange.whole(answers.pop)


def _is_invalid(reply: Reply) -> bool:
    """The check of its schemas runs here, off the event loop, and is remembered."""
    return bool(reply.misfit) and reply.finish_reason == "invalid"


@dataclass(eq=False)
class Exchange:
    service: Service
    request: Request
    keep_alive: float | None
    replies: list[Reply] = field(default_factory=list)
    loaded: Resident | None = None
    started: float = field(default_factory=time.perf_counter)
    load_seconds: float = 0.0
    abandoned: Refusal | None = None  # why its answer is no longer wanted
    reading: tuple[int, int] | None = None  # while its input is read: how much is done, and of how much

    @property
    def visit(self) -> Visit:
        return Visit.of(self.request.scope)

    def report(self, done: int, total: int) -> None:
        """Its progress. This stops a task whose answer is no longer wanted."""
        if self.abandoned:
            raise self.abandoned
        is_reading = done < total - 1  # a prompt's last token is read in the first round
        self.reading = (done, total) if is_reading else None
        if is_reading:
            self.visit.report(done, total)

    async def _look_up(self) -> None:
        if self.service.stopping:
            self.abandoned = Refusal(503, "the server is shutting down")
        elif await self.request.is_disconnected():
            self.abandoned = Refusal(499, "the client has gone")

    async def open(self, model: str | None, start: Start, ctx: int | None) -> None:
        beginning = asyncio.ensure_future(self.service.in_thread(self._begin, model, start, ctx))
        try:
            while not beginning.done():
                await asyncio.wait([beginning], timeout=POLL_SECONDS)
                await self._look_up()
            beginning.result()
        except BaseException:
            beginning.cancel()
            await self.close()
            raise

    def _begin(self, model: str | None, start: Start, ctx: int | None) -> None:
        entry = self.service.registry.names.find(model)
        self.visit.model = entry.name
        self.loaded = self.service.registry.acquire(entry, ctx)
        self.load_seconds = time.perf_counter() - self.started
        for reply in start(self):  # one by one, so that those before a failure are cancelled
            self.replies.append(reply)

    async def chunks(self, reply: Reply, silence: float = SILENCE_SECONDS) -> AsyncIterator[Chunk | None]:
        """None stands for a silence after which something should keep the connection alive."""
        try:
            async for chunk in self._chunks(reply, silence):
                yield chunk
        except (EdgeError, Refusal) as error:
            self.visit.reason = reason_of(error)  # a stream's status cannot tell it
            raise

    async def _chunks(self, reply: Reply, silence: float) -> AsyncIterator[Chunk | None]:
        spoke = time.monotonic()
        while (chunks := await self.service.in_thread(reply.read, POLL_SECONDS)) is not None:
            await self._look_up()
            self.report(*reply.progress)
            if chunks:
                for chunk in chunks:
                    yield chunk
                spoke = time.monotonic()
            elif time.monotonic() - spoke > silence:
                yield None
                spoke = time.monotonic()
        if await self.service.in_thread(_is_invalid, reply):
            raise Misfit(reply)

    @property
    def model(self) -> str:
        assert self.loaded
        return self.loaded.entry.name

    @property
    def llm(self) -> LLM:
        assert self.loaded
        return self.loaded.llm

    @property
    def defaults(self) -> dict[str, Any]:
        """Of its replies' arguments."""
        assert self.loaded
        return self.service.registry.defaults(self.loaded.entry, self.service.defaults)

    async def whole(self, build: Callable[[], Response]) -> Response:
        try:
            for reply in self.replies:
                async for _ in self.chunks(reply):
                    pass
            return build()
        finally:
            await self.close()

    async def close(self) -> None:
        for reply in self.replies:
            reply.cancel()
        try:
            await self.service.in_thread(self._settle)
        finally:
            self.service.exchanges.discard(self)

    def _settle(self) -> None:
        for reply in self.replies:
            try:
                self.service.metrics.count(reply.finish_reason, reply.stats)
                self.visit.replies.append(reply.stats)
            except EdgeError:
                self.service.metrics.count("error", None)
        if self.replies and self.reading:  # it broke off there, and a reply's statistics count its whole prompt
            done, total = self.reading
            self.visit.tokens_read -= total - done
        if self.loaded:
            self.service.registry.release(self.loaded, self.keep_alive)


class Stream(Response):
    """Starlette's streaming response would not close the exchange if the client left before the first line."""

    def __init__(self, exchange: Exchange, lines: AsyncIterator[str], dialect: Dialect) -> None:
        self._exchange = exchange
        self._lines = lines
        self._dialect = dialect
        self.status_code = 200
        self.media_type = dialect.stream_type
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = ""
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for line in self._lines:
                await send({"type": "http.response.body", "body": line.encode(), "more_body": True})
        except (EdgeError, Refusal) as error:
            refusal = self._dialect.refusal(error)
            last = self._dialect.frame(self._dialect.error(refusal))
        finally:
            await self._exchange.close()
        await send({"type": "http.response.body", "body": last.encode()})
