"""A conversation that keeps its turns."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import EdgeError
from .reply import Reply


class Conversation:
    """Made by `LLM.conversation`. It is for one thread at a time."""

    def __init__(self, chat: Callable[..., Reply], options: dict[str, Any]) -> None:
        self._chat, self._options, self._messages = chat, options, list[Mapping[str, Any]]()
        self._pending: tuple[list[Mapping[str, Any]], Reply] | None = None

    @property
    def messages(self) -> list[Mapping[str, Any]]:
        """The turns so far, which may be edited. It waits for the last reply; a turn that failed is left out."""
        if self._pending:
            with contextlib.suppress(EdgeError):
                self._messages += [*self._pending[0], self._pending[1].message]
            self._pending = None
        return self._messages

    def chat(self, *messages: str | Mapping[str, Any], **options: Any) -> Reply:
        """Add the user's text, or whole messages such as tools' results, and answer. It takes `LLM.chat`'s options."""
        added: list[Mapping[str, Any]] = [
            {"role": "user", "content": one} if isinstance(one, str) else one for one in messages
        ]
        reply = self._chat([*self.messages, *added], **self._options | options)
        self._pending = added, reply
        return reply
