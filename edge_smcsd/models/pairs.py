"""The names of pairs: those in our models.txt and in the user's, and the set-ups that are made from them."""

import functools
import logging
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import files
from ..errors import InputError
from ..llama.gguf.adapter import from_anywhere
from . import names_file
from .found import NO_PROJECTOR

log = logging.getLogger("edge_smcsd")
VERSION = 1
MOST_WORDS = 32  # of a line
_NAME = re.compile(r"\w[\w.:+-]*")
_AFTER_NAME = re.compile(r"^(\s*\w[\w.:+-]*?)(?:\s*=\s*|\s*:\s+)")  # as in NAME = TARGET and NAME: TARGET
# A comment, or a field in double quotes, in single quotes or bare.
_FIELD = re.compile(r"""\s*(?:(\#.*)|["“]([^"”]*)["”]|['‘]([^'’]*)['’](?!\S)|(\S+))""")
_INVISIBLE = re.compile("[\u200b\ufeff\x1a]")
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
_VERSION_LINE = re.compile(r"\s*#\s*version\s+(\d+)\s*")


@dataclass(frozen=True)
class NamedPair:
    name: str
    target: str
    draft: str | None
    note: str
    folder: Path  # relative paths start here
    line: str = field(default="", compare=False)  # its file and number, for messages
    set_up: dict[str, Any] = field(default_factory=dict)  # what models.toml gives it beside its models
    problem: str | None = None  # with that


def own_list() -> Path:
    return files.config_folder() / "models.txt"


def _shipped_list() -> Path:
    package = Path(__file__).parents[1]
    return package / "models.txt" if (package / "models.txt").exists() else package.parent / "models.txt"


@functools.cache
def _warn(text: str) -> None:
    """Once, however often the file is read."""
    log.warning("%s", text)


def _joined(words: list[str], folder: Path) -> list[str]:
    """An unquoted path with spaces is taken whole, if that file exists."""
    if not words:
        return []
    for end in range(len(words), 1, -1):
        whole = " ".join(words[:end])
        if os.path.isfile(folder / os.path.expanduser(whole)):
            return [whole, *_joined(words[end:], folder)]
    return [words[0], *_joined(words[1:], folder)]


def _pair_on(line: str, folder: Path, place: str) -> NamedPair | None:
    """None for a line without one. If it has anything but a comment, that gets a warning."""
    fields = []
    note = ""
    for comment, *spellings in _FIELD.findall(_AFTER_NAME.sub(r"\1 ", line)):
        if comment:
            note = comment.lstrip("# ").strip()
        else:
            fields.append("".join(spellings))
    if not fields:
        return None
    name = fields[0]
    models = _joined(fields[1:MOST_WORDS], folder)
    if not (_NAME.fullmatch(name) and len(models) in (1, 2) and all(models)):
        _warn(f"Skipping {place}: expected NAME TARGET [DRAFT], with quotes around a path that has spaces.")
        return None
    draft = models[1] if len(models) == 2 else None
    return NamedPair(name=name, target=models[0], draft=draft, note=note, folder=folder, line=place)


def read_pairs(path: Path) -> dict[str, NamedPair]:
    """A line that cannot be read is skipped with a warning, so that it does not take the other pairs with it."""
    text = _INVISIBLE.sub("", files.read_text(path, "surrogateescape"))
    pairs: dict[str, NamedPair] = {}
    for number, stored in enumerate(text.split("\n"), 1):
        line = stored
        place = f"{path}, line {number}"
        before_comment, _, _ = stored.partition(" #")
        if _NOT_UTF_8.search(before_comment):  # version 1 allows Windows-1252
            line = stored.encode(errors="surrogateescape").decode("cp1252", "replace")
            place += " (save it as UTF-8)"
        version = _VERSION_LINE.fullmatch(line)
        if version and int(version[1]) > VERSION:
            problem = f"it is of version {version[1]}, and this edge-smcsd reads version {VERSION}"
            log.warning("Skipping %s: %s.", path, problem)
            return {}
        if pair := _pair_on(line, path.parent, place):
            if earlier := pairs.get(pair.name.lower()):
                _, _, earlier_line = earlier.line.rpartition(", ")
                _warn(f"{place}: {pair.name} is named again, and replaces that of {earlier_line}.")
            pairs[pair.name.lower()] = pair
    return pairs


def with_whole_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Of a set-up's adapters, projector and template."""
    whole = dict(values)
    if "lora" in values:
        whole["lora"] = from_anywhere(values["lora"], folder)
    if values.get("mmproj", NO_PROJECTOR) != NO_PROJECTOR:
        whole["mmproj"] = str((folder / os.path.expanduser(values["mmproj"])).absolute())
    template = os.fspath(values.get("chat_template", "chatml"))
    if template != "chatml" and "{{" not in template:
        whole["chat_template"] = str((folder / os.path.expanduser(template)).absolute())
    return whole


def _set_up(table: names_file.Table, tables: dict[str, names_file.Table], pairs: dict[str, NamedPair]) -> NamedPair:
    """It may be made from one of `pairs`, or from another table. Without a model, it is that of its own name."""
    folder = names_file.path().parent
    place = f"{names_file.path()}, [{table.name}]"
    others = {name: other for name, other in tables.items() if other is not table}

    def named(text: str) -> NamedPair | None:
        name = text.lower().removesuffix(":latest")
        return _set_up(others[name], others, pairs) if name in others else pairs.get(name)

    plain = NamedPair(name=table.name, target=table.name, draft=None, note="", folder=folder, line=place)
    try:
        values = with_whole_paths(names_file.checked(table.values), folder)
    except InputError as error:
        return replace(plain, problem=f"{place}: {error}")
    model = values.pop("model", table.name)
    base = named(model) or replace(plain, target=model)
    draft = values.pop("draft", None)
    lender = named(draft) if draft else None
    return replace(
        plain,
        target=base.target,
        draft=(lender.draft or lender.target) if lender else draft or base.draft,
        note=base.note,
        set_up=base.set_up | values,
        problem=base.problem,
    )


def all_pairs(with_set_ups: bool = True) -> dict[str, NamedPair]:
    """By lower-case name. The user's own replace ours, and set-ups replace both."""
    pairs = read_pairs(_shipped_list())
    if own_list().exists():
        pairs |= read_pairs(own_list())
    try:
        tables = names_file.read() if with_set_ups else {}
    except InputError as error:
        _warn(f"Skipping every named set-up: {error}.")
        return pairs
    return pairs | {name: _set_up(table, tables, pairs) for name, table in tables.items()}


def set_up_of(name: str) -> dict[str, Any]:
    """Empty for a name that has none. It does not look for any model."""
    pair = all_pairs().get(name.lower().removesuffix(":latest"))
    return pair.set_up if pair else {}
