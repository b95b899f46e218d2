"""A model in this process, as a `Backend`."""

from functools import partial
from typing import Any

from ...text.trimming import trimmed
from .backend import Answer


class LocalBackend:
    def __init__(self, loading: dict[str, Any]) -> None:
        from ... import load

        self._llm = load(**loading)
        self.info = self._llm.info
        self.name = self.info.name
        self.defaults = self._llm.defaults | {"think": self.info.think}
        self.dropped_messages = 0

    def takes_media(self) -> bool:
        return self.info.projector is not None

    def chat(self, messages: list[dict[str, Any]], *, system: str | None, **settings: Any) -> Answer:
        kept = trimmed(messages, partial(self._llm.prompt_length, system=system), self.info.ctx)
        self.dropped_messages = len(messages) - len(kept)
        return self._llm.chat(kept, system=system, **settings)

    def complete(self, prompt: str, **settings: Any) -> Answer:
        return self._llm.complete(prompt, **settings)

    def close(self) -> None:
        self._llm.close()
