"""The folder of conversations. Each chat has a name of its own; those that users name change only on /save."""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ... import files
from ...errors import InputError
from ...system.storage import make_private_folder
from ..output import note
from .saved import SavedConversation

_OWN_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
_NAMED_BY = "%Y%m%d-%H%M%S"
_EARLIER_LAST = ".latest"  # before chats had names of their own, only the last one was kept, under this one
SAVING_SECONDS = 600  # for which a prompt may still be going to the disk, after its reply


class _Stamp(NamedTuple):
    """Changes whenever a file is written."""

    modified: int
    inode: int


_ABSENT = _Stamp(0, 0)


class Listed(NamedTuple):
    path: Path
    conversation: SavedConversation


def folder() -> Path:
    return files.data_folder() / "conversations"


def path_of(name: str) -> Path:
    """A bare name lives in our folder; anything that looks like a path is one."""
    if "/" in name or os.sep in name or name.endswith(".json"):
        return Path(name).expanduser()
    return folder() / f"./{name}.json"  # or a name such as b:2 would be read as one with a drive


def _fresh_path() -> Path:
    return path_of(f"{time.strftime(_NAMED_BY)}-{secrets.token_hex(2)}")


def _has_own_name(path: Path) -> bool:
    """One that we gave, and not the user."""
    return bool(_OWN_NAME.fullmatch(path.stem))


def _stamp(path: Path) -> _Stamp:
    try:
        status = path.stat()
    except OSError:
        return _ABSENT
    return _Stamp(modified=status.st_mtime_ns, inode=status.st_ino)


def newest_first() -> list[Path]:
    return sorted(folder().glob("*.json"), key=_stamp, reverse=True)


def readable() -> Iterator[Listed]:
    """Newest first, without the empty ones."""
    for path in newest_first():
        try:
            conversation = SavedConversation.read(path)
        except InputError as error:
            note(f"Skipped: {error}")
            continue
        if conversation.messages:
            yield Listed(path, conversation)


def last() -> Path:
    """A copy that /save made counts only if there is no chat."""
    paths = newest_first()
    if not paths:
        raise InputError("there is no conversation to continue yet")
    chats = [path for path in paths if _has_own_name(path) or path.stem == _EARLIER_LAST]
    return chats[0] if chats else paths[0]


def find(name: str) -> Path:
    """By a path, a name, the end of a name that we gave, or "last"."""
    if name and path_of(name).is_file():
        return path_of(name)
    if name == "last":
        return last()
    matches = [path for path in newest_first() if _has_own_name(path) and path.stem.endswith(f"-{name}")]
    if len(matches) != 1:
        count = len(matches) or "no"
        raise InputError(f"{count} conversations are called {name!r:.80}; `edge-smcsd history` lists them")
    return matches[0]


def delete(path: Path) -> None:
    """With the prompts that were cached while it went on. Their files do not say whose they are."""
    from ...caches import disk

    began = 0.0
    with contextlib.suppress(ValueError):  # a name of the user's own does not tell
        began = datetime.strptime(path.stem.rpartition("-")[0], _NAMED_BY).timestamp()
    ended = path.stat().st_mtime
    disk.forget(since=began if began <= ended else 0, until=ended + SAVING_SECONDS)
    path.unlink()


class Record:
    """A conversation under way. If another chat has written its file meanwhile, it goes on under a new name."""

    def __init__(self, keeps: bool, source: Path | None = None) -> None:
        self.keeps = keeps
        self._path: Path | None = None
        self._stamp = _ABSENT  # of the file as we last saw it
        if source and source.parent == folder() and _has_own_name(source):
            self._path = source
            self._stamp = _stamp(source)
        self.conversation = SavedConversation.read(source) if source else SavedConversation()

    def save(self) -> None:
        if not self.keeps:
            return
        from filelock import FileLock

        try:
            make_private_folder(folder())
            with FileLock(folder() / ".lock"):
                while self._path is None or _stamp(self._path) != self._stamp:
                    self._path = _fresh_path()
                    self._stamp = _ABSENT
                self.conversation.save(self._path)
                self._stamp = _stamp(self._path)
        except (OSError, InputError) as error:
            note(f"The conversation is not kept: {error}")
