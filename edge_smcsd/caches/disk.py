"""The prompt cache's files: private, checked, and dropped oldest first at a limit on their size."""

import contextlib
import functools
import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from .. import files
from ..system.storage import make_private_file, make_private_folder

VERSION = 1
SPARE_DISK = 2**30  # bytes that are left free
_CHECK = 16  # bytes of a hash over a file's place and content, which opens it


class StoredFile(NamedTuple):
    last_used: int
    size: int
    path: str


def folder() -> Path:
    return files.cache_folder() / "prompts"


def stored(root: Path | None = None) -> Iterator[StoredFile]:
    for parent, _, names in os.walk(root or folder()):
        for name in names:
            path = os.path.join(parent, name)
            with contextlib.suppress(OSError):  # other processes drop files too
                status = os.stat(path)
                yield StoredFile(last_used=status.st_mtime_ns, size=status.st_size, path=path)


def clear() -> None:
    """The folder itself stays, since it may be a link to another disk."""
    for entry in folder().glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()


def forget(since: float, until: float) -> None:
    """Delete the files that were last used between these times."""
    for file in stored():
        if since <= file.last_used / 1e9 <= until:
            Path(file.path).unlink(missing_ok=True)


@dataclass
class Quota:
    """A folder's limit in bytes, for all models together."""

    root: Path
    limit: int
    _room: int = 0  # that this process may fill before it must look again

    def reserve(self, size: int) -> bool:
        if size > self.limit:
            return False
        if size > self._room:
            self._room = self._make_room(size)
        if size > self._room:
            return False
        self._room -= size
        return True

    def _make_room(self, size: int) -> int:
        """A tenth more than is needed is freed, so that the folder is seldom listed."""
        oldest_first = sorted(stored(self.root))
        room = self.limit - sum(file.size for file in oldest_first)
        if room >= size:
            return room
        wanted = min(self.limit, size + self.limit // 10)
        for file in oldest_first:
            if room >= wanted:
                break
            with contextlib.suppress(PermissionError):  # Windows keeps a file that is being read
                Path(file.path).unlink(missing_ok=True)
                room += file.size
        return room


@functools.cache
def shared_quota(root: Path, limit: int) -> Quota:
    """What a killed process left half written goes. If a living one was writing it, that loses only this file."""
    for file in stored(root):
        if file.path.endswith(".unfinished"):
            with contextlib.suppress(OSError):
                os.unlink(file.path)
    return Quota(root, limit)


class DiskStore:
    """One model's files. Those of another `set_up` lie apart, since a running server may still use them."""

    def __init__(self, quota: Quota, model: object, set_up: object) -> None:
        self.limit = quota.limit
        self._quota = quota
        self._folder = quota.root / files.digest(model) / files.digest((set_up, VERSION))
        self._warned = False

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._folder / name)

    def names(self) -> list[str]:
        return [path.name for path in self._folder.glob("[!.]*")]

    def _check(self, name: str, data: np.ndarray) -> bytes:
        place = xxhash.xxh64_intdigest(f"{self._folder.name}/{name}".encode())
        return xxhash.xxh3_128_digest(data.data, seed=place)

    def read(self, name: str) -> np.ndarray | None:
        """None if the file is missing or damaged."""
        with contextlib.suppress(OSError):
            content = np.fromfile(self._folder / name, np.uint8)
            if content[:_CHECK].tobytes() == self._check(name, content[_CHECK:]):
                return content[_CHECK:]
            (self._folder / name).unlink()
        return None

    def write(self, name: str, data: np.ndarray) -> bool:
        root = self._quota.root
        try:
            make_private_folder(root)
            if shutil.disk_usage(root).free < len(data) + SPARE_DISK or not self._quota.reserve(len(data) + _CHECK):
                return False
            # What a power cut leaves fails its check, so nothing waits for the disk.
            with files.replacing(self._folder / name, durable=False) as unfinished:
                make_private_file(unfinished)
                with unfinished.open("wb") as file:
                    file.write(self._check(name, data))
                    file.write(data.data)
        except FileNotFoundError:
            return False  # another process has cleared up
        except OSError as error:
            if not self._warned:
                logging.getLogger("edge_smcsd").warning("Cannot keep prompts in %s: %s.", root, error.strerror)
            self._warned = True
            return False
        return True

    def touch(self, names: Sequence[str]) -> None:
        """Later ones are of no use without the earlier, so they are made to seem older."""
        now = time.time_ns()
        for place, name in enumerate(names):
            last_used = now - 1000 * place
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, ns=(last_used, last_used))
