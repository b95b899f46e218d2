"""The prompt cache's files: private, checked, and dropped oldest first at a limit on their size."""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from .. import files

VERSION = 1
SPARE_DISK = 2**30  # bytes that are left free
_CHECK = 16  # bytes of a hash over a file's place and content, which opens it


def folder() -> Path:
    return files.cache_folder() / "prompts"


def stored() -> Iterator[tuple[int, int, str]]:
    """Each file's time of last use, size and path."""
    for parent, _, names in os.walk(folder()):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):  # other processes drop files too
                yield (status := os.stat(path)).st_mtime_ns, status.st_size, path


def clear() -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder())


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@functools.cache
def _room(_folder: Path, _limit: int) -> list[int]:
    """The bytes that this process may add before it must look again."""
    return [0]


class Shelf:
    """One model's files. Those of another `set_up` lie apart, since a running server may still use them."""

    def __init__(self, model: object, set_up: object, limit: int) -> None:
        self._folder, self.limit = folder() / _digest(model) / _digest((set_up, VERSION)), limit
        self._room, self._warned = _room(folder(), limit), False

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._folder / name)

    def names(self) -> list[str]:
        return [path.name for path in self._folder.glob("[!.]*")]

    def _check(self, name: str, data: np.ndarray) -> bytes:
        return xxhash.xxh3_128_digest(data.data, xxhash.xxh64_intdigest(f"{self._folder.name}/{name}".encode()))

    def read(self, name: str) -> np.ndarray | None:
        with contextlib.suppress(OSError):
            content = np.fromfile(self._folder / name, np.uint8)
            if content[:_CHECK].tobytes() == self._check(name, content[_CHECK:]):
                return content[_CHECK:]
            (self._folder / name).unlink()
        return None

    def write(self, name: str, data: np.ndarray) -> bool:
        try:
            folder().mkdir(0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(folder()).free < len(data) + SPARE_DISK or not self._make_room(len(data) + _CHECK):
                return False
            # What a power cut leaves fails its check, so nothing waits for the disk.
            with files.replacing(self._folder / name, durable=False) as unfinished:
                unfinished.touch(0o600)
                with unfinished.open("wb") as file:
                    file.write(self._check(name, data))
                    file.write(data.data)
        except OSError as error:
            if not self._warned:
                logging.getLogger("edge_smcsd").warning("Cannot keep prompts in %s: %s.", folder(), error.strerror)
            self._warned = True
            return False
        return True

    def _make_room(self, size: int) -> bool:
        """A tenth more than is needed is freed, so that the folder is seldom listed."""
        if size > self.limit:
            return False
        if size > self._room[0]:
            entries = sorted(stored(), reverse=True)
            room = self.limit - sum(length for _, length, _ in entries)
            wanted = min(self.limit, size + self.limit // 10) if room < size else 0
            while room < wanted:
                _, length, path = entries.pop()
                Path(path).unlink(missing_ok=True)
                room += length
            self._room[0] = room
        self._room[0] -= size
        return True

    def touch(self, names: Sequence[str]) -> None:
        """Later ones are of no use without the earlier, so they are made to seem older."""
        now = time.time_ns()
        for place, name in enumerate(names):
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, ns=(now - 1000 * place,) * 2)
