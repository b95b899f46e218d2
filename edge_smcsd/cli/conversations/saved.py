"""A conversation, and the versioned file that keeps it."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ... import files
from ...errors import InputError
from ...text.messages import normal_messages

VERSION = 1
REMEMBERED = ("draft", "ctx", "kv_type", "chat_template", "lora")  # the loading options that shape its replies
_MAY_BE_FILES = ("model", "draft", "chat_template")


@dataclass
class SavedConversation:
    model: str | None = None
    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)
    loading: dict[str, Any] = field(default_factory=dict)  # a file may lack it

    def use(self, loading: dict[str, Any]) -> dict[str, Any]:
        """Take these options over, and give them with the conversation's own. Those of another model are forgotten."""
        given = dict(loading)
        for name in _MAY_BE_FILES:
            if os.path.isfile(given.get(name, "")):
                given[name] = os.path.abspath(given[name])  # it may be resumed in another folder
        model = given.get("model", self.model)
        kept = self.loading if model == self.model else {}
        self.model = model
        self.system = given.pop("system", self.system)
        self.loading = {name: value for name, value in (kept | given).items() if name in REMEMBERED}
        named = {"model": model} if model else {}
        return named | self.loading | given

    def save(self, path: Path) -> None:
        try:
            files.write_versioned(path, VERSION, vars(self), mode=0o600)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def read(cls, path: Path) -> "SavedConversation":
        from . import stored_form

        content = files.read_json(path)
        if not isinstance(content, dict) or not isinstance(content.get("version"), int) or "messages" not in content:
            raise InputError(f"{path} is not a saved conversation")
        if content["version"] != VERSION:
            raise InputError(f"{path} is of version {content['version']}, and this edge-smcsd reads version {VERSION}")
        given = {one.name: content[one.name] for one in fields(cls) if content.get(one.name) is not None}
        try:
            stored_form.check(given)
            if given.get("messages"):
                given["messages"] = normal_messages(given["messages"], limited=False)
        except InputError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        return cls(**given)

    def transcript(self) -> str:
        """In Markdown."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return "\n\n".join(f"## {one['role'].capitalize()}\n\n{one['content']}" for one in system + self.messages)
