"""A chat under way: its model, and answering on the screen."""

from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from ...errors import EdgeError
from ...settings import DEFAULTS
from ..conversations.remote import Remote
from ..conversations.talk import Talk
from ..output import printable
from .keyboard import unechoed
from .render import Screen, speed_line

WATCHED_PARTICLES = 4


class Session:
    def __init__(self, talk: Talk, markdown: bool, show_particles: bool) -> None:
        self.talk, self.markdown, self._show_particles = talk, markdown, show_particles
        self._out, self._notes = Console(highlight=False), Console(stderr=True, highlight=False)
        self.schema: str | None = None
        self.stats: Any = None
        self.verbose = self.wraps = self.keeps_lines = True
        self.model = self._open()

    def _open(self) -> Any:
        return self.talk.open(particles=WATCHED_PARTICLES if self._show_particles else None)

    def close(self) -> None:
        self.model.close()

    @property
    def name(self) -> str:
        return str(self.model.name if isinstance(self.model, Remote) else self.model.info.name)

    def say(self, text: str | RenderableType, style: str = "dim") -> None:
        self._notes.print(Text(printable(text)) if isinstance(text, str) else text, style=style)

    def setting(self, name: str) -> Any:
        return (self.model.defaults | self.talk.record.conversation.settings).get(name, DEFAULTS.get(name))

    def reload(self, **changes: Any) -> None:
        """The old model goes first, since both may not fit. It comes back if the new one fails."""
        talk, conversation = self.talk, self.talk.record.conversation
        before, shaping = (talk.loading, conversation.model, conversation.loading), ("model", *conversation.loading)
        talk.loading = conversation.use(
            {key: value for key, value in talk.loading.items() if key not in shaping} | changes
        )
        self.model.close()
        try:
            self.model = self._open()
        except (EdgeError, KeyboardInterrupt):
            talk.loading, conversation.model, conversation.loading = before
            self.model = self._open()
            raise

    def answer(self, messages: list[dict[str, Any]], **overrides: Any) -> None:
        if self._show_particles:
            given = self.setting("mode") == "paper" or self.setting("particles")
            overrides |= {"watch": True} | ({} if given else {"particles": WATCHED_PARTICLES})
        with unechoed():
            reply = self.talk.ask(self.model, messages, schema=self.schema, **overrides)
            screen = Screen(self._out, self.markdown, self.wraps)
            while True:
                try:
                    screen.show(reply)
                    break
                except KeyboardInterrupt:
                    reply.cancel()
            self.talk.keep(reply)
        self.stats = reply.stats
        ending = {"cancelled": "stopped", "length": "cut at the length limit"}.get(reply.finish_reason)
        self.say(
            "; ".join(filter(None, [speed_line(self.stats) if self.verbose and self.stats else "", ending])) + "\n"
        )
