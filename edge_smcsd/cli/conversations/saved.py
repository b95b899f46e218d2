"""A conversation, and the versioned file that keeps it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import files
from ...errors import InputError
from ...text.messages import normal_messages

VERSION = 1
REMEMBERED = ("draft", "ctx", "kv_type", "chat_template")  # the loading options that shape its replies


@dataclass
class Conversation:
    model: str | None = None
    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)
    loading: dict[str, Any] = field(default_factory=dict)  # a file may lack it

    def use(self, loading: dict[str, Any]) -> dict[str, Any]:
        """Take these options over, and give them with the conversation's own. Those of another model are forgotten."""
        names = ("model", "draft", "chat_template")
        given = loading | {key: os.path.abspath(loading[key]) for key in names if os.path.isfile(loading.get(key, ""))}
        kept = self.loading if given.get("model", self.model) == self.model else {}
        self.model, self.system = given.get("model", self.model), given.pop("system", self.system)
        self.loading = {key: value for key, value in (kept | given).items() if key in REMEMBERED}
        return ({"model": self.model} if self.model else {}) | self.loading | given

    def save(self, path: Path) -> None:
        try:
            files.write_versioned(path, VERSION, vars(self), 0o600)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def read(cls, path: Path) -> "Conversation":
        content = files.read_json(path)
        if not isinstance(content, dict) or not isinstance(content.get("version"), int) or "messages" not in content:
            raise InputError(f"{path} is not a saved conversation")
        if content["version"] != VERSION:
            raise InputError(f"{path} is of version {content['version']}, and this edge-smcsd reads version {VERSION}")
        kinds = {"model": str, "system": str, "settings": dict, "messages": list, "loading": dict}
        given = {name: content[name] for name in kinds if content.get(name) is not None}
        try:
            if wrong := [name for name, value in given.items() if not isinstance(value, kinds[name])]:
                raise InputError(f"{wrong[0]} has a value of the wrong kind")
            if not isinstance(given.get("loading", {}).get("draft", ""), str):
                raise InputError("the draft has a value of the wrong kind")
            if given.get("messages"):
                given["messages"] = normal_messages(given["messages"], limited=False)
        except InputError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        return cls(**given)

    def transcript(self) -> str:
        """In Markdown."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return "\n\n".join(f"## {one['role'].capitalize()}\n\n{one['content']}" for one in system + self.messages)
