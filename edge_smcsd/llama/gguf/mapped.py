"""Weights are read from their files as they are used, so a file that is written over would end the process."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ...errors import ModelError
from .parts import parts_of


class Mapped:
    def __init__(self, models: Iterable[Path]) -> None:
        self._seen = {part: part.stat() for model in models for part in parts_of(model.absolute())}

    def changed(self) -> Path | None:
        """A file that was deleted, or replaced by a rename, is still there for us."""
        for path, then in self._seen.items():
            with contextlib.suppress(OSError):
                now = path.stat()
                if now.st_ino == then.st_ino and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                    return path
        return None

    def replaced(self) -> bool:
        """Whether another file now has the name of one of ours."""
        for path, then in self._seen.items():
            with contextlib.suppress(OSError):
                if path.stat().st_ino != then.st_ino:
                    return True
        return False

    def check(self) -> None:
        if path := self.changed():
            raise ModelError(f"{path} has changed since it was loaded; load it again")
