"""The folder of conversations. Each chat has a name of its own; those that users name change only on /save."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from ... import files
from ...errors import InputError
from ..output import note
from .saved import Conversation

_OWN_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
_RELEASED_LAST = ".latest"  # the one chat that 84360ed kept unasked


def folder() -> Path:
    return files.data_folder() / "conversations"


def path_of(name: str) -> Path:
    """A bare name lives in our folder; anything that looks like a path is one."""
    return Path(name).expanduser() if "/" in name or name.endswith(".json") else folder() / f"{name}.json"


def _stamp(path: Path) -> tuple[int, int]:
    with contextlib.suppress(OSError):
        return (status := path.stat()).st_mtime_ns, status.st_ino
    return 0, 0


def newest_first() -> list[Path]:
    return sorted(folder().glob("*.json"), key=_stamp, reverse=True)


def readable() -> Iterator[tuple[Path, Conversation]]:
    """Newest first, without the empty ones."""
    for path in newest_first():
        try:
            if (conversation := Conversation.read(path)).messages:
                yield path, conversation
        except InputError as error:
            note(f"Skipped: {error}")


def last() -> Path:
    paths = newest_first()
    chats = [path for path in paths if _OWN_NAME.fullmatch(path.stem) or path.stem == _RELEASED_LAST]
    if not paths:
        raise InputError("there is no conversation to continue yet")
    return (chats or paths)[0]


def find(name: str) -> Path:
    """By a path, a name, the end of a name that we gave, or "last"."""
    if name and path_of(name).is_file():
        return path_of(name)
    if name == "last":
        return last()
    ending = [path for path in newest_first() if _OWN_NAME.fullmatch(path.stem) and path.stem.endswith(f"-{name}")]
    if len(ending) != 1:
        raise InputError(
            f"{len(ending) or 'no'} conversations are called {name!r:.80}; `edge-smcsd history` lists them"
        )
    return ending[0]


class Record:
    """A conversation under way. If another chat has written its file meanwhile, it goes on under a new name."""

    def __init__(self, keeps: bool, source: Path | None = None) -> None:
        self.keeps = keeps
        self._path = source if source and source.parent == folder() and _OWN_NAME.fullmatch(source.stem) else None
        self._stamp = self._path and _stamp(self._path)
        self.conversation = Conversation.read(source) if source else Conversation()

    def save(self) -> None:
        if not self.keeps:
            return
        from filelock import FileLock

        try:
            folder().mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(folder() / ".lock"):
                while not self._path or _stamp(self._path) != self._stamp:
                    self._path, self._stamp = (
                        path_of(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"),
                        (0, 0),
                    )
                self.conversation.save(self._path)
                self._stamp = _stamp(self._path)
        except (OSError, InputError) as error:
            note(f"The conversation is not kept: {error}")
