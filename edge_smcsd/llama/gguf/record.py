"""The record that some files have passed a test, with this build of llama.cpp."""

from pathlib import Path

from ... import files
from .. import build

VERSION = 3


class VettingRecord:
    def __init__(self, test: str, paths: list[Path]) -> None:
        key = (test, [files.identity(path) for path in paths], build.fingerprint())
        self._memo = files.Memo(files.cache_folder() / "vetted", key, VERSION)

    @property
    def passed(self) -> bool:
        return bool(self._memo.read())

    def mark_passed(self) -> None:
        self._memo.write({"passed": True})
