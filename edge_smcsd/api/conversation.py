"""A conversation that keeps its turns."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import EdgeError
from .reply import Reading, Reply, message_of


class _Turn(NamedTuple):
    asked: list[Mapping[str, Any]]
    reading: Reading

    def messages(self) -> list[Mapping[str, Any]]:
        """A reply that nobody has begun to read is waited for. One that was left half read stops there."""
        reading = self.reading
        channel = reading.channel
        if reading.unread:
            with contextlib.suppress(EdgeError):
                reading.unread._finished()
        reading.cancel()
        if channel.error:
            return []
        if reading.ended:
            return [*self.asked, message_of(channel.chunks, channel.tool_calls)]
        return [*self.asked, message_of(channel.chunks[: reading.position], calls=())]


class Conversation:
    """Made by `LLM.conversation`. It is for one thread at a time."""

    def __init__(self, chat: Callable[..., Reply], options: dict[str, Any]) -> None:
        self._chat = chat
        self._options = options
        self._messages: list[Mapping[str, Any]] = []
        self._pending: _Turn | None = None  # it joins the messages once its reply has ended

    @property
    def messages(self) -> list[Mapping[str, Any]]:
        """The turns so far, which may be edited. A turn that failed is left out."""
        if self._pending:
            self._messages += self._pending.messages()
            self._pending = None
        return self._messages

    def chat(self, *messages: str | Mapping[str, Any], **options: Any) -> Reply:
        """Add the user's text, or whole messages such as tools' results, and answer. It takes `LLM.chat`'s options."""
        asked: list[Mapping[str, Any]] = [
            {"role": "user", "content": one} if isinstance(one, str) else one for one in messages
        ]
        reply = self._chat([*self.messages, *asked], **self._options | options)
        reply._reading.unread = reply
        self._pending = _Turn(asked, reply._reading)
        return reply
