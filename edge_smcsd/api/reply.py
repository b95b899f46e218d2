"""A reply as its caller sees it: a stream of text, then the results."""

import asyncio
import functools
import json
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..caches.spans import Media
from ..engine.statistics import Stats
from ..engine.thread import engine
from ..errors import ModelError
from ..settings import Settings
from ..system.waiting import in_slices
from ..text.expectation import Expectation
from ..text.tools.parse import ToolCall
from ..text.tools.stream import CallPiece
from .selection import Candidate, Selection
from .typed import reason_of

WAIT_SECONDS = 0.1  # the longest that a waiting task holds one of the event loop's threads
_UNFINISHED = {"length": "was cut at its length limit", "cancelled": "was cancelled"}


class Logprob(NamedTuple):
    token: int
    piece: bytes
    logprob: float
    top: "tuple[Logprob, ...]" = ()


class Chunk(NamedTuple):
    text: str
    reasoning: str
    logprobs: list[Logprob]
    calls: Sequence[CallPiece] = ()
    repeats_call: bool = False  # its text is that of a broken call, whose pieces have gone out


class Embeddings(NamedTuple):
    vectors: np.ndarray  # (texts, dimensions) float32
    tokens: int  # that were read


class Surprise(NamedTuple):
    """Sums over a reply's tokens, its end token included."""

    tokens: int
    excess: float
    in_tail: int


class Snapshot(NamedTuple):
    """The particles after weighing: the text of each that is not final yet, and its share of the weight."""

    texts: list[str]
    weights: list[float]
    ess: float
    resampling: bool
    passed: Sequence[bool | None] = ()  # in a search, whose texts are only their ends. None for one that is running


@dataclass
class Channel:
    """What the engine's thread writes and a `Reply` reads."""

    vocabulary: object  # tells which model wrote it
    settings: Settings
    prompt_tokens: list[int]
    expectation: Expectation = field(default_factory=Expectation)
    media: Media = field(default_factory=Media)
    changed: threading.Condition = field(default_factory=threading.Condition)
    chunks: list[Chunk] = field(default_factory=list)
    cells: Callable[[], int] = lambda: 0  # that the target has read
    latest_round: Snapshot | None = None
    tokens: list[int] = field(default_factory=list)
    generated: list[int] = field(default_factory=list)  # with an end token or a stop string
    withheld: list[Logprob] = field(default_factory=list)  # of those
    tool_calls: list[ToolCall] = field(default_factory=list)
    surprise: Surprise | None = None
    selection: Selection | None = None
    finish_reason: str = ""
    stop_string: str | None = None
    stats: Stats | None = None
    error: Exception | None = None
    done: bool = False

    def wait_until(self, holds: Callable[[], bool], timeout: float | None = None) -> None:
        with self.changed:
            in_slices(lambda seconds: self.changed.wait_for(holds, seconds), timeout)


@dataclass
class Reading:
    """How far its caller has come with a reply."""

    channel: Channel
    cancel: Callable[[], None]
    on_use: Callable[[], None] = lambda: None
    position: int = 0  # of the first chunk that is not read yet
    ended: bool = False


def message_of(chunks: Sequence[Chunk], calls: Sequence[ToolCall]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": "".join(chunk.text for chunk in chunks)}
    if reasoning := "".join(chunk.reasoning for chunk in chunks):
        message["reasoning_content"] = reasoning
    for call in calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return message


class Reply:
    """Iterate over it for the text as it comes. Reading a result waits for the end. Dropping it cancels it."""

    def __init__(
        self, channel: Channel, cancel: Callable[[], None], model: object, parse: Callable[[str], Any] = json.loads
    ) -> None:
        self._model = model  # a model that nothing refers to is freed
        self._channel = channel
        self._reading = Reading(channel, cancel)
        self._parse = parse
        self._cancel = weakref.finalize(self, cancel)

    def cancel(self) -> None:
        """Stop within a round. What has arrived is kept, and `finish_reason` becomes "cancelled"."""
        self._cancel()

    def read(self, timeout: float | None = None) -> list[Chunk] | None:
        """The chunks not read yet; an empty list if none came in time; None after the last."""
        reading = self._reading
        reading.on_use()
        self._wait(timeout)
        channel = self._channel
        with channel.changed:
            chunks = channel.chunks[reading.position :]
            reading.position = len(channel.chunks)
            reading.ended = channel.done
            if chunks or not channel.done:
                return chunks
        self._finished()
        return None

    def _wait(self, timeout: float | None) -> None:
        channel = self._channel
        if not channel.done:
            engine.check()
        channel.wait_until(lambda: channel.done or len(channel.chunks) > self._reading.position, timeout)

    async def __aiter__(self) -> AsyncIterator[str]:
        # Only waiting is left to a thread, so a task that is cancelled loses no text.
        while (chunks := self.read(0)) is not None:
            if text := "".join(chunk.text for chunk in chunks):
                yield text
            await asyncio.to_thread(self._wait, WAIT_SECONDS)

    def __await__(self) -> "Generator[Any, None, Reply]":
        async def ended() -> Reply:
            async for _ in self:
                pass
            return self

        return ended().__await__()

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __str__(self) -> str:
        return self.text

    def __iter__(self) -> Iterator[str]:
        while (chunks := self.read()) is not None:
            if text := "".join(chunk.text for chunk in chunks):
                yield text

    def _finished(self) -> Channel:
        """Waits for the end, and raises the reply's error."""
        channel = self._channel
        if not channel.done:
            engine.check()
            channel.wait_until(lambda: channel.done)
        self._reading.ended = True
        if channel.error:
            raise channel.error
        return channel

    @property
    def progress(self) -> tuple[int, int]:
        """Prompt tokens read so far, and in all. It does not wait."""
        channel = self._channel
        total = len(channel.prompt_tokens)
        if channel.done or channel.chunks:
            return total, total
        return min(channel.cells(), total), total

    @property
    def latest_round(self) -> Snapshot | None:
        """Kept up to date if the reply was asked for with `watch=True`. It does not wait."""
        return self._channel.latest_round

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self._finished().chunks)

    @property
    def parsed(self) -> Any:
        """Under a schema: the value, or an instance if the schema was a Python type."""
        try:
            value = self._parse(self.text)
        except ValueError as error:
            if fault := _UNFINISHED.get(self.finish_reason):
                raise ModelError(f"the reply {fault}, so it cannot be parsed") from error
            if self.tool_calls:
                raise ModelError("the reply calls a tool, so it has no answer to parse yet") from error
            raise ModelError(f"the reply is not valid: {reason_of(error)}") from error
        if self.finish_reason == "invalid":
            raise ModelError(self.misfit)
        return value

    @property
    def misfit(self) -> str | None:
        """Why the answer or a call does not fit its schema, where the grammar could not hold all of that."""
        self._finished()  # first, since up to Python 3.11 all replies share the lock of a cached property
        return self._misfit

    @functools.cached_property
    def _misfit(self) -> str | None:
        channel = self._channel
        if channel.finish_reason in _UNFINISHED:
            return None
        return channel.expectation.misfit(self.text, channel.tool_calls)

    @property
    def selection(self) -> Selection | None:
        """None if it was not chosen among candidates."""
        return self._finished().selection

    @property
    def passed(self) -> bool:
        """False if no candidate met the check and the rules, or gave an answer to vote on. It is then the best one."""
        return self.selection.passed if self.selection else True

    @property
    def candidates(self) -> list[Candidate]:
        """All that were finished, with this reply first."""
        return self.selection.candidates if self.selection else [Candidate(self.text, weight=1.0, passed=True)]

    @property
    def answer(self) -> Any:
        """The one that won the vote."""
        return self.selection.answer if self.selection else None

    @property
    def share(self) -> float | None:
        """Of the votes, for that answer."""
        return self.selection.share if self.selection else None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, ready to append to the messages."""
        channel = self._finished()
        return message_of(channel.chunks, channel.tool_calls)

    @property
    def reasoning(self) -> str:
        return "".join(chunk.reasoning for chunk in self._finished().chunks)

    @property
    def logprobs(self) -> list[Logprob]:
        return [logprob for chunk in self._finished().chunks for logprob in chunk.logprobs]

    @property
    def withheld_logprobs(self) -> list[Logprob]:
        """Of the end token or the stop string, which `logprobs` leaves out."""
        return self._finished().withheld

    @property
    def tokens(self) -> list[int]:
        return self._finished().tokens

    @property
    def context(self) -> list[int]:
        """The prompt's tokens and the reply's, for `chat` to go on from. Pictures and sounds are left out."""
        return self._channel.media.left_out(self._channel.prompt_tokens) + self.tokens

    @property
    def stop_string(self) -> str | None:
        return self._finished().stop_string

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._finished().tool_calls

    @property
    def finish_reason(self) -> str:
        reason = self._finished().finish_reason
        return "invalid" if reason == "stop" and self.misfit else reason

    @property
    def stats(self) -> Stats:
        stats = self._finished().stats
        assert stats
        return stats
