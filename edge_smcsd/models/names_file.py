"""models.toml: a table for each name that carries a set-up. Writing it keeps the user's comments and layout."""

import difflib
import functools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..errors import InputError
from ..settings import LoadOptions, Settings, parse, pick
from ..smc.method import resolve

VERSION = 1
LONGEST_FILE = 4_000_000  # characters
_OF_ONE_CALL = ("download", "remeasure", "logprobs")
_MODELS = ("model", "draft")
KEYS = (*_MODELS, "think", *(name for name in LoadOptions.__annotations__ if name not in _OF_ONE_CALL))
_HEADING = f"# Named set-ups of edge-smcsd. The keys are its flags.\nversion = {VERSION}\n"


class Table(NamedTuple):
    keys: tuple[str, ...]  # that lead to it. TOML reads [qwen3.5-work] as a table within a table
    values: dict[str, Any]

    @property
    def name(self) -> str:
        return ".".join(self.keys).removesuffix(":latest")


def path() -> Path:
    return files.config_folder() / "models.toml"


def _key(spelled: str) -> str:
    return spelled.lower().replace("-", "_")


def _is_name(key: str, value: Any) -> bool:
    return isinstance(value, Mapping) and _key(key) != "logit_bias"


def _tables(keys: tuple[str, ...], content: dict[str, Any]) -> Iterator[Table]:
    values = {key: value for key, value in content.items() if not _is_name(key, value)}
    if values or not content:
        yield Table(keys, values)
    for key, inner in content.items():
        if _is_name(key, inner):
            yield from _tables((*keys, key), inner)


def _document(text: str) -> Any:
    import tomlkit

    if len(text) > LONGEST_FILE:
        raise InputError(f"{path()} is over the limit of {LONGEST_FILE:,} characters")
    try:
        return tomlkit.parse(text)
    except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
        advice = "texts and names with a colon need straight quotes, single ones if they hold backslashes"
        raise InputError(f"{path()} is not valid TOML ({error!s:.200}); {advice}") from None


@functools.lru_cache(maxsize=1)
def _tables_in(text: str) -> dict[str, Table]:
    content = _document(text).unwrap()
    version = content.pop("version", VERSION)
    if str(version) != str(VERSION):
        raise InputError(f"{path()} is of version {version!s:.20}, and this edge-smcsd reads version {VERSION}")
    tables: dict[str, Table] = {}
    for table in _tables((), content) if content else ():
        if not table.keys:
            raise InputError(f"{path()} has {next(iter(table.values))!r:.80} outside any [NAME]")
        if tables.setdefault(table.name.lower(), table) is not table:
            raise InputError(f"{path()} has two tables for {table.name}")
    return tables


def _text() -> str:
    return files.read_text(path()) if path().exists() else _HEADING


def read() -> dict[str, Table]:
    """By lower-case name. They are shared, and must not be changed."""
    return _tables_in(_text()) if path().exists() else {}


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """A table's values, under our own spelling of their keys."""
    given: dict[str, Any] = {}
    for spelled, value in values.items():
        key = _key(spelled)
        if key not in KEYS:
            close = difflib.get_close_matches(key, KEYS, n=1)
            raise InputError(f"a set-up has no {spelled!r:.80}" + (f"; did you mean {close[0]}?" if close else ""))
        if key in given:
            raise InputError(f"{key} is given twice")
        given[key] = value
    for key in _MODELS:
        if key in given and not (isinstance(given[key], str) and given[key]):
            raise InputError(f"{key} must be a name or a path, in quotes")
    if not isinstance(given.get("think", False), bool):
        raise InputError("think must be true or false")
    given |= parse(LoadOptions, pick(LoadOptions, given))
    resolve(pick(Settings, given))
    return given


def _item(value: Any) -> Any:
    import tomlkit

    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({str(key): inner for key, inner in value.items()})
        return table
    if isinstance(value, str):
        # TOML drops a line break that opens such a text.
        return tomlkit.string(value, multiline="\n" in value and value[0] != "\n" and "\r" not in value)
    return list(value) if isinstance(value, tuple) else value


def _changed(text: str, name: str, values: Mapping[str, Any] | None) -> str:
    import tomlkit

    document = _document(text)
    present = _tables_in(text).get(name.lower()) or Table((name,), {})
    *outer, last = present.keys
    parent = functools.reduce(lambda table, key: table[key], outer, document)
    if last not in parent:
        parent[last] = tomlkit.table()
    table = parent[last]
    for key in present.values.keys() - (values or {}).keys():
        del table[key]
    for key, value in (values or {}).items():
        if present.values.get(key) != value:
            table[key] = _item(value)
    # The tables that only led to it go with it.
    for depth in range(len(present.keys), 0, -1):
        parent = functools.reduce(lambda table, key: table[key], present.keys[: depth - 1], document)
        if not parent[present.keys[depth - 1]]:
            del parent[present.keys[depth - 1]]
    return str(document.as_string())


def write(name: str, values: Mapping[str, Any] | None) -> None:
    """None deletes it. A file that cannot be read is left alone."""
    from filelock import FileLock

    real = path().resolve()  # it may be a link into a folder of dotfiles
    path().parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path().with_name(".models.lock")):
        text = _changed(_text(), name, values)
        _tables_in(text)
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise InputError("a set-up holds only valid Unicode") from None
        with files.replacing(real) as unfinished:
            unfinished.write_bytes(data)
            if real.exists():
                shutil.copymode(real, unfinished)
