"""The log: a line for each request, which never holds its text."""

import logging
import re
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.reply import Stats
from ..errors import ContextError, InputError, ModelError
from .wire import Misfit, Refusal

PROGRESS_SECONDS = 5.0
_POLLED = ("/health", "/metrics")  # by monitors, all day. They are logged only when they fail
# In our messages a value follows a quotation mark, and a library's words, which may repeat one, a colon or a bracket.
_OUR_OWN_WORDS = re.compile(r"(?:[\w.\[\]]+: (?=[A-Z]))?(?:[^'\":(\n]|(?<=[a-z])')*")
log = logging.getLogger("edge_smcsd")


def reason_of(error: Exception) -> str:
    if isinstance(error, Misfit):
        return "the reply does not fit its schema"
    if isinstance(error, Refusal | ModelError | ContextError):
        return str(error)
    if not isinstance(error, InputError):
        return type(error).__name__
    found = _OUR_OWN_WORDS.match(str(error))
    words = found[0] if found else ""
    return words if words == str(error) else f"{words.rstrip()} …"


@dataclass
class Visit:
    """What a request's handlers tell the log."""

    route: str = ""  # empty if nothing is logged
    model: str = ""
    tokens_read: int = 0  # beyond its replies' prompts
    replies: list[Stats] = field(default_factory=list)
    reason: str = ""  # why it was refused, or broke off
    started: float = field(default_factory=time.monotonic)
    _reported: float = field(default_factory=time.monotonic)

    @staticmethod
    def of(scope: Scope) -> "Visit":
        visit: Visit = scope.setdefault("visit", Visit())
        return visit

    def report(self, done: int, total: int) -> None:
        """Now and then, while a long input is read."""
        if self.route and time.monotonic() - self._reported > PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self._write(f"{self.model}: reading, {done} of {total} ({done / max(1, total):.0%})")

    def end(self, status: int) -> None:
        facts = [*self._tokens(), *filter(None, [self.reason]), f"{time.monotonic() - self.started:.2f} s"]
        self._write(f"{status} {self.model}".rstrip() + f": {'; '.join(facts)}")

    def _tokens(self) -> list[str]:
        if not self.replies:
            return [f"{self.tokens_read} tokens read"] if self.tokens_read else []
        cached = sum(stats.cached_tokens for stats in self.replies)
        read = max(0, self.tokens_read + sum(stats.prompt_tokens for stats in self.replies) - cached)
        written = sum(stats.completion_tokens for stats in self.replies)
        seconds = max(stats.decode_seconds for stats in self.replies)  # they ran side by side
        speed = f" at {written / seconds:.1f} tokens/s" if seconds else ""
        return [f"{read} tokens read, {cached} cached, {written} written{speed}"]

    def _write(self, text: str) -> None:
        log.info("%s %s %s", time.strftime("%H:%M:%S"), self.route, " ".join(text.split()))


class Journal:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        visit = Visit.of(scope)
        visit.route = f"{scope['method']} {quote(scope['path'], safe='/:+=', errors='replace'):.100}"
        status = 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            if status != 200 or scope["path"] not in _POLLED:
                visit.end(status)
