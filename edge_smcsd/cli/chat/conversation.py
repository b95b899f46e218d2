"""A conversation, and the versioned file that keeps it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import files
from ...errors import InputError
from ...text.messages import normal_messages

VERSION = 1
LATEST = ".latest"  # written after every turn, for --continue


def folder() -> Path:
    return files.data_folder() / "conversations"


def path_of(name: str) -> Path:
    """A bare name lives in our folder; anything that looks like a path is one."""
    return Path(name).expanduser() if "/" in name or name.endswith(".json") else folder() / f"{name}.json"


def saved_names() -> list[str]:
    return sorted(path.stem for path in folder().glob("[!.]*.json"))


@dataclass
class Conversation:
    model: str | None = None
    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)

    def save(self, path: Path) -> None:
        try:
            files.write_versioned(path, VERSION, vars(self))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def read(cls, path: Path) -> "Conversation":
        content = files.read_json(path)
        if not isinstance(content, dict) or not isinstance(content.get("version"), int) or "messages" not in content:
            raise InputError(f"{path} is not a saved conversation")
        if content["version"] != VERSION:
            raise InputError(f"{path} is of version {content['version']}, and this edge-smcsd reads version {VERSION}")
        kinds = {"model": str, "system": str, "settings": dict, "messages": list}
        given = {name: content[name] for name in kinds if content.get(name) is not None}
        try:
            if wrong := [name for name, value in given.items() if not isinstance(value, kinds[name])]:
                raise InputError(f"{wrong[0]} has a value of the wrong kind")
            if given.get("messages"):
                given["messages"] = normal_messages(given["messages"])
        except InputError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        return cls(**given)
