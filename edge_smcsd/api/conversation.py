"""A conversation that keeps its turns."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import EdgeError
from .reply import Reply, message_of


class _Turn:
    """Its caller may leave the reply alone. So that is held, and can be dropped only once reading it has begun."""

    def __init__(self, asked: list[Mapping[str, Any]], reply: Reply) -> None:
        self.asked = asked
        self.reading = reply._reading
        self._unread: Reply | None = reply
        this = weakref.ref(self)  # or a conversation that is dropped would leave its reply running

        def let_go() -> None:
            if turn := this():
                turn._unread = None

        self.reading.on_use = let_go

    def messages(self) -> list[Mapping[str, Any]]:
        """A reply that nobody has begun to read is waited for. One that was left half read stops there."""
        reading = self.reading
        channel = reading.channel
        if self._unread:
            with contextlib.suppress(EdgeError):
                self._unread._finished()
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
        self._pending = _Turn(asked, reply)
        return reply
