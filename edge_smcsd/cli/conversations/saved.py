"""A conversation, and the versioned file that keeps it."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ... import files
from ...errors import InputError
from ...media.medium import Medium
from ...text.messages import normal_messages

VERSION = 2  # whose messages may have images. One without any is written as version 1, which older releases read
# The loading options that shape its replies.
REMEMBERED = ("draft", "ctx", "kv_type", "chat_template", "lora", "mmproj", "image_tokens")
_MAY_BE_FILES = ("model", "draft", "chat_template", "mmproj")


def _as_kept(message: dict[str, Any]) -> dict[str, Any]:
    images = [part.as_base64 for part in message.pop("parts", ()) if isinstance(part, Medium)]
    return {**message, "images": images} if images else message


def _shown(message: dict[str, Any]) -> str:
    count = len(message.get("images", ()))
    attached = f"[{count} attached]\n\n" if count else ""
    return f"## {message['role'].capitalize()}\n\n{attached}{message['content']}"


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
        is_new = any("images" in one for one in self.messages) or self.loading.keys() & {"mmproj", "image_tokens"}
        try:
            files.write_versioned(path, VERSION if is_new else 1, vars(self), private=True)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def read(cls, path: Path) -> "SavedConversation":
        from . import stored_form

        content = files.read_json(path)
        if not isinstance(content, dict) or not isinstance(content.get("version"), int) or "messages" not in content:
            raise InputError(f"{path} is not a saved conversation")
        if content["version"] not in (1, VERSION):
            raise InputError(f"{path} is of version {content['version']}, and this edge-smcsd reads up to {VERSION}")
        given = {one.name: content[one.name] for one in fields(cls) if content.get(one.name) is not None}
        try:
            stored_form.check(given)
            if given.get("messages"):
                given["messages"] = list(map(_as_kept, normal_messages(given["messages"], limited=False)))
        except InputError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        return cls(**given)

    def transcript(self) -> str:
        """In Markdown."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return "\n\n".join(map(_shown, system + self.messages))
