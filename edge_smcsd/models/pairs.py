"""models.txt: the pairs that ship with the package, and the user's own."""

import functools
import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from .. import files

log = logging.getLogger("edge_smcsd")
VERSION = 1
MOST_WORDS = 32  # of a line
_AFTER_NAME = re.compile(r"^(\s*\w[\w.:+-]*?)(?:\s*=\s*|\s*:\s+)")
_FIELD = re.compile(r"""\s*(?:(\#.*)|["“]([^"”]*)["”]|['‘]([^'’]*)['’](?!\S)|(\S+))""")


@dataclass(frozen=True)
class Pair:
    name: str
    target: str
    draft: str | None
    note: str
    folder: Path  # relative paths start here
    line: str = field(default="", compare=False)  # its file and number, for messages


def own_list() -> Path:
    return files.config_folder() / "models.txt"


def _shipped_list() -> Path:
    package = Path(__file__).parents[1]
    return package / "models.txt" if (package / "models.txt").exists() else package.parent / "models.txt"


@functools.cache
def _warn(text: str) -> None:
    """Once, however often the file is read."""
    log.warning("%s", text)


def _joined(paths: list[str], folder: Path) -> list[str]:
    """An unquoted path with spaces is taken whole, if that file exists."""
    for end in range(len(paths), 1, -1):
        if os.path.isfile(folder / os.path.expanduser(whole := " ".join(paths[:end]))):
            return [whole, *_joined(paths[end:], folder)]
    return paths[:1] + _joined(paths[1:], folder) if paths else []


def read_pairs(path: Path) -> dict[str, Pair]:
    """A line that cannot be read is skipped with a warning, so that it does not take the other pairs with it."""
    pairs, text = dict[str, Pair](), files.read_text(path, "surrogateescape")
    for number, line in enumerate(re.sub("[\u200b\ufeff\x1a]", "", text).split("\n"), 1):
        place = f"{path}, line {number}"
        if re.search("[\udc80-\udcff]", line.partition(" #")[0]):  # version 1 allows Windows-1252
            line, place = (
                line.encode(errors="surrogateescape").decode("cp1252", "replace"),
                f"{place} (save it as UTF-8)",
            )
        if (version := re.fullmatch(r"\s*#\s*version\s+(\d+)\s*", line)) and int(version[1]) > VERSION:
            log.warning(
                "Skipping %s: it is of version %s, and this edge-smcsd reads version %d.", path, version[1], VERSION
            )
            return {}
        found = _FIELD.findall(_AFTER_NAME.sub(r"\1 ", line))
        fields = ["".join(groups[1:]) for groups in found if not groups[0]]
        fields[1:] = _joined(fields[1:MOST_WORDS], path.parent)
        if len(fields) in (2, 3) and all(fields) and re.fullmatch(r"\w[\w.:+-]*", fields[0]):
            note = "".join(groups[0] for groups in found).lstrip("# ").strip()
            if earlier := pairs.get(fields[0].lower()):
                _warn(f"{place}: {fields[0]} is named again, and replaces that of {earlier.line.rpartition(', ')[2]}.")
            pairs[fields[0].lower()] = Pair(
                fields[0], fields[1], fields[2] if fields[2:] else None, note, path.parent, place
            )
        elif fields:
            _warn(f"Skipping {place}: expected NAME TARGET [DRAFT], with quotes around a path that has spaces.")
    return pairs


def all_pairs() -> dict[str, Pair]:
    """By lower-case name. The user's own replace ours."""
    return read_pairs(_shipped_list()) | (read_pairs(own_list()) if own_list().exists() else {})
