"""A chat under way: its model, and answering on the screen."""

from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from ...errors import EdgeError
from ...settings import DEFAULTS
from ...system.console import unechoed
from ..conversations.backend import Answer, Backend
from ..conversations.talk import Talk
from ..output import printable
from .render import Screen, speed_line

WATCHED_PARTICLES = 4
_ENDINGS = {"cancelled": "stopped", "length": "cut at the length limit", "invalid": "it does not fit the schema"}


class Session:
    def __init__(self, talk: Talk, markdown: bool, show_particles: bool) -> None:
        self.talk = talk
        self._show_particles = show_particles
        self._out = Console(highlight=False)
        self._notes = Console(stderr=True, highlight=False)
        self.stats: Any = None  # of the last reply
        # What slash commands switch.
        self.markdown = markdown
        self.schema: str | None = None
        self.verbose = True
        self.wraps = True
        self.keeps_lines = True
        self.backend = self._open()

    def _open(self) -> Backend:
        return self.talk.open(particles=WATCHED_PARTICLES if self._show_particles else None)

    def close(self) -> None:
        self.backend.close()

    def say(self, text: str | RenderableType, style: str = "dim") -> None:
        self._notes.print(Text(printable(text)) if isinstance(text, str) else text, style=style)

    def setting(self, name: str) -> Any:
        effective = DEFAULTS | self.backend.defaults | self.talk.record.conversation.settings
        return effective.get(name)

    def reload(self, **changes: Any) -> None:
        """The old model goes first, since both may not fit. It comes back if the new one fails."""
        talk = self.talk
        conversation = talk.record.conversation
        loading_before = talk.loading
        model_before = conversation.model
        remembered_before = conversation.loading
        # The conversation decides which of its own options another model keeps.
        others = {name: value for name, value in talk.loading.items() if name not in ("model", *conversation.loading)}
        talk.loading = conversation.use(others | changes)
        self.backend.close()
        try:
            self.backend = self._open()
        except (EdgeError, KeyboardInterrupt):
            talk.loading = loading_before
            conversation.model = model_before
            conversation.loading = remembered_before
            self.backend = self._open()
            raise

    def answer(self, messages: list[dict[str, Any]], **overrides: Any) -> None:
        if self._show_particles and not self.talk.searches:
            overrides["watch"] = True
            if self.setting("mode") != "paper" and not self.setting("particles"):
                overrides["particles"] = WATCHED_PARTICLES
        with unechoed():
            reply = self.talk.ask(self.backend, messages, schema=self.schema, **overrides)
            try:
                self._show(reply)
            finally:
                reply.cancel()
                if self.talk.check:
                    self.talk.check.stop()
                self.talk.keep(self.backend, reply)
        self.stats = reply.stats
        remarks = []
        if self.verbose and self.stats:
            remarks.append(speed_line(self.stats))
        if reply.finish_reason in _ENDINGS:
            remarks.append(_ENDINGS[reply.finish_reason])
        if reply.selection:
            remarks += filter(None, [reply.selection.failure, reply.selection.vote])
        self.say("; ".join(remarks) + "\n")

    def _show(self, reply: Answer) -> None:
        """Ctrl-C stops the reply, and what has come is still shown."""
        screen = Screen(self._out, self.markdown, self.wraps)
        while True:
            try:
                screen.show(reply)
                return
            except KeyboardInterrupt:
                reply.cancel()
