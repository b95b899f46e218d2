"""Give a name its set-up, and take it away."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..llama.gguf.adapter import adapters_in
from ..settings import DEFAULT_MODEL
from . import names_file, resolve
from .finder import on_disk
from .found import NO_PROJECTOR, Found
from .pairs import NamedPair, all_pairs, with_whole_paths

_NAME = re.compile(r"\w[\w.:/-]{0,199}")
_RESERVED = (resolve.NO_DRAFT, "version", "logit_bias")


def _checked_name(given: str) -> str:
    name = given.removesuffix(":latest")
    if not _NAME.fullmatch(name) or name.lower() in _RESERVED or name.lower() != resolve.simplified(name):
        raise InputError(
            f"a name must be one word, such as owl or ann/owl-1.5, not {given!r:.80}",
            "model",
        )
    return name


def _from_anywhere(text: str, folder: Path, pairs: dict[str, NamedPair], disk: list[Found]) -> str:
    """A model as it can be named in any folder. Raises if it is neither here nor to be had."""
    if text == resolve.NO_DRAFT:
        return text
    if pair := resolve.named_pair(text, pairs, disk):
        if pair.problem:
            raise InputError(pair.problem)
        return pair.name
    found = resolve.locate(text, disk, folder)
    if found and not found.owner:
        return os.path.abspath(found.path)
    if found or resolve.hub_reference(text, folder):
        return text
    raise resolve.unknown(text, disk)


def _with_its_base(values: dict[str, Any]) -> dict[str, Any]:
    """Another set-up is copied, and not referred to, so that it may be changed or deleted."""
    tables = dict(names_file.read())
    while table := tables.pop(resolve.simplified(values["model"]), None):
        own = {key: value for key, value in values.items() if key != "model"}
        values = {"model": table.name} | names_file.checked(table.values) | own
    return values


def create(name: str, given: Mapping[str, Any], folder: Path = Path()) -> str:
    """Says what it did. Without a `model`, a name that exists keeps all that is not given. Paths start at `folder`."""
    name = _checked_name(name)
    existed = name.lower() in names_file.read()
    pairs = all_pairs()
    disk = on_disk()
    values = with_whole_paths(names_file.checked(given), folder)
    if "model" not in values:
        values["model"] = name if resolve.named_pair(name, pairs, disk) or resolve.locate(name, disk) else DEFAULT_MODEL
    for key in ("model", "draft"):
        if key in values:
            values[key] = _from_anywhere(values[key], folder, pairs, disk)
    if values["model"] == resolve.NO_DRAFT:
        raise resolve.unknown(values["model"], disk)
    _check_files(values)
    values = _with_its_base(values)
    names_file.write(name, names_file.checked(values))
    if not existed:
        return f"Created {name}."
    return f"Replaced {name}." if "model" in given else f"Changed {name}."


def _is_known_beneath(name: str, disk: list[Found]) -> bool:
    return name.lower() in all_pairs(with_set_ups=False) or bool(resolve.locate(name, disk))


def _check_files(values: Mapping[str, Any]) -> None:
    for adapter in adapters_in(values.get("lora")):
        if not os.path.isfile(adapter.path):
            raise InputError(f"lora: there is no file {adapter.path}; an adapter is one file, in GGUF", "lora")
    projector = values.get("mmproj", NO_PROJECTOR)
    if projector != NO_PROJECTOR and not os.path.isfile(projector):
        raise InputError(f"mmproj: there is no file {projector}", "mmproj")
    template = values.get("chat_template", "")
    if os.path.isabs(template) and "{{" not in template and not os.path.isfile(template):
        raise InputError(f"chat_template: there is no file {template}", "chat_template")


def delete(name: str) -> str | None:
    """Says what it did; None if it is no set-up. No model's file is touched."""
    tables = names_file.read()
    simple = resolve.simplified(name)
    if simple not in tables:
        return None
    name = tables[simple].name
    if not _is_known_beneath(name, on_disk()):
        for other in tables.values():
            named = [resolve.simplified(str(other.values.get(key))) for key in ("model", "draft")]
            if simple in named and other is not tables[simple]:
                raise InputError(f"{other.name} is made from {name}; remove or change that first", "model")
    names_file.write(name, None)
    return f"Removed the set-up {name}. Its model's files stay."
