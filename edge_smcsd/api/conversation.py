"""A conversation that keeps its turns."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import EdgeError, InputError
from ..text.media import with_attached
from .functions import runnable
from .reply import Reply, message_of

MOST_STEPS = 8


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
        for name in options.keys() & {"images", "audio"}:
            raise InputError(f"{name} go with one message, so give them to the conversation's chat", name)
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
        if (self._options | options).get("n") is not None:
            raise InputError("a conversation goes on from one reply, so it takes no n", "n")
        asked: list[Mapping[str, Any]] = [
            {"role": "user", "content": one} if isinstance(one, str) else one for one in messages
        ]
        asked = list(with_attached(asked, options.pop("images", None), options.pop("audio", None)))
        reply = self._chat([*self.messages, *asked], **self._options | options)
        self._pending = _Turn(asked, reply)
        return reply

    def run(self, *messages: str | Mapping[str, Any], max_steps: int = MOST_STEPS, **options: Any) -> Reply:
        """As `chat`, but the functions in `tools` are called for the model, until it answers. It waits for that.

        max_steps: After so many rounds of calls, it must answer in words.
        """
        if not isinstance(max_steps, int) or max_steps < 1:
            raise InputError("max_steps must be a whole number of at least 1", "max_steps")
        functions = runnable((self._options | options).get("tools"))
        reply = self.chat(*messages, **options)
        for step in range(1, max_steps + 1):
            if not reply.tool_calls:
                return reply
            # Every call has a result in the history, even if one of them raises.
            results = [{"role": "tool", "tool_call_id": call.id, "content": "Error"} for call in reply.tool_calls]
            self.messages.extend(results)
            for call, result in zip(reply.tool_calls, results):
                result["content"] = functions[call.name].answer(call)
            # A call that was demanded has now been made.
            choice = "none" if step == max_steps else None
            reply = self.chat(**options | {"tool_choice": choice, "images": None, "audio": None})
        reply._finished()
        return reply
