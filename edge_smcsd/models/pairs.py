"""models.txt: the pairs that ship with the package, and the user's own."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from .. import files

log = logging.getLogger("edge_smcsd")
VERSION = 1
_FIELD = re.compile(r"""\s*(?:(\#.*)|["“]([^"”]*)["”]|['‘]([^'’]*)['’](?!\S)|(\S+))""")


@dataclass(frozen=True)
class Pair:
    name: str
    target: str
    draft: str | None
    note: str
    folder: Path  # relative paths start here


def own_list() -> Path:
    return files.config_folder() / "models.txt"


def _shipped_list() -> Path:
    package = Path(__file__).parents[1]
    return package / "models.txt" if (package / "models.txt").exists() else package.parent / "models.txt"


def read_pairs(path: Path) -> dict[str, Pair]:
    """A line that cannot be read is skipped with a warning, so that it does not take the other pairs with it."""
    pairs = {}
    for number, line in enumerate(re.sub("[\u200b\ufeff\x1a]", "", files.read_text(path)).split("\n"), 1):
        if (version := re.fullmatch(r"\s*#\s*version\s+(\d+)\s*", line)) and int(version[1]) > VERSION:
            log.warning(
                "Skipping %s: it is of version %s, and this edge-smcsd reads version %d.", path, version[1], VERSION
            )
            return {}
        found = _FIELD.findall(line)
        fields = ["".join(groups[1:]) for groups in found if not groups[0]]
        if len(fields) in (2, 3) and all(fields) and re.fullmatch(r"\w[\w.:+-]*", fields[0]):
            note = "".join(groups[0] for groups in found).lstrip("# ").strip()
            pairs[fields[0].lower()] = Pair(fields[0], fields[1], fields[2] if fields[2:] else None, note, path.parent)
        elif fields:
            log.warning(
                "Skipping %s, line %d: expected NAME TARGET [DRAFT], with quotes around a path that has spaces.",
                path,
                number,
            )
    return pairs


def all_pairs() -> dict[str, Pair]:
    """By lower-case name. The user's own replace ours."""
    return read_pairs(_shipped_list()) | (read_pairs(own_list()) if own_list().exists() else {})
