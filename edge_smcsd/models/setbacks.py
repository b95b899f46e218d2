"""Models that crashed in their rehearsal, and what was done about it, for `doctor` to report."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .. import files
from ..llama.gguf.header import Header
from ..llama.vetting import rehearsal

VERSION = 1


@dataclass(frozen=True)
class Setback:
    account: str  # a sentence, without its full stop
    buffers: list[str]  # llama.cpp's special ones that had to be avoided
    identities: dict[str, str]  # of the files, by their paths

    def still_holds(self) -> bool:
        try:
            return all(files.identity(Path(path)) == identity for path, identity in self.identities.items())
        except OSError:
            return False


def _folder() -> Path:
    return rehearsal.folder() / "setbacks"


def record(headers: Sequence[Header], account: str, buffers: Sequence[str] = ()) -> None:
    identities = {str(header.path.absolute()): files.identity(header.path) for header in headers}
    content = asdict(Setback(account, list(buffers), identities))
    memo = files.Memo(_folder(), identities, VERSION)
    if memo.read().get("setback") != content:
        memo.write({"setback": content})


def current() -> list[Setback]:
    """Those of this build and CPU whose files are still there, unchanged."""
    found = []
    for path in sorted(_folder().glob("*.json")):
        with contextlib.suppress(KeyError, TypeError):
            found.append(Setback(**(files.read_versioned(path, VERSION) or {})["setback"]))
    return [setback for setback in found if setback.still_holds()]
