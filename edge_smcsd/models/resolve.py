"""From the name that a user types to files."""

import difflib
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, ModelError
from ..system.storage import looks_like_a_path
from . import hub
from .finder import choose_by_tag, on_disk
from .found import OURS, Found
from .hub import Reference
from .pairs import NamedPair, all_pairs

NO_DRAFT = "none"


class _Wanted(NamedTuple):
    text: str
    folder: Path = Path()  # where a relative path starts
    pair: NamedPair | None = None  # whose line names it


class Resolved(NamedTuple):
    target: Found
    draft: Found | None


def simplified(name: str) -> str:
    return name.lower().removeprefix("hf.co/").removeprefix("huggingface.co/").removesuffix(":latest")


def as_pair_name(name: str) -> str:
    """Our qwen3-8b, for Ollama's qwen3:8b."""
    return simplified(name).replace(":", "-")


def locate(text: str, disk: list[Found], folder: Path = Path()) -> Found | None:
    """The file for a path, a listed name or a Hub reference, if it is on the disk."""
    path = folder / os.path.expanduser(text)
    if os.path.lexists(path) and not os.path.isdir(path):
        return Found(path.name.removesuffix(".gguf"), path)
    name = simplified(text)
    matches = [model for model in disk if simplified(model.name) == name]
    reference = Reference.parse(text)
    if not matches and reference:
        matches = _in_repository(reference, disk)
    return matches[0] if matches else None


def _in_repository(reference: Reference, disk: list[Found]) -> list[Found]:
    """The file that it names, or the one that a pull would choose."""
    prefix = f"{reference.repository.lower()}:"
    held = [model for model in disk if simplified(model.name).startswith(prefix)]
    if reference.file:
        return [model for model in held if model.path.name == Path(reference.file).name]
    # Ollama's files are named by their hashes.
    by_file = {one.path if one.path.suffix else Path(f"{one.name.partition(':')[2]}.gguf"): one for one in held}
    chosen = choose_by_tag(list(by_file), reference.tag)
    return [by_file[chosen]] if chosen else []


def members(pair: NamedPair) -> list[str]:
    return [text for text in (pair.target, pair.draft) if text and text != NO_DRAFT]


def unknown(text: str, disk: list[Found]) -> ModelError:
    if os.path.isdir(text):
        return ModelError(f"{text} is a folder; name a GGUF file")
    if text.endswith(".gguf") or looks_like_a_path(text):
        return ModelError(f"there is no file {text}")
    names = [pair.name for pair in all_pairs().values()] + [model.name for model in disk]
    close = difflib.get_close_matches(text, names, n=3, cutoff=0.5)
    hint = f"did you mean {' or '.join(close)}? " if close else ""
    return ModelError(f"there is no model called {text!r}; {hint}`edge-smcsd list` shows them all")


def hub_reference(text: str, folder: Path) -> Reference | None:
    """A mistyped path under a folder that exists is no Hub reference."""
    reference = Reference.parse(text)
    return None if reference is None or os.path.isdir(folder / reference.repository) else reference


def fault(pair: NamedPair, texts: list[str], disk: list[Found]) -> str | None:
    """If one of these members is neither on the disk nor to be had from the Hub, or its set-up is wrong."""
    if pair.problem:
        return pair.problem
    for text in texts:
        if not (text == NO_DRAFT or hub_reference(text, pair.folder) or locate(text, disk, pair.folder)):
            return f"{pair.line}: {unknown(text, disk)}"
    return None


def _obtain(
    wanted: list[_Wanted], disk: list[Found], download: bool, with_head: bool, with_projector: bool
) -> list[Found]:
    """The first is the target, which any head and projector come with."""
    found: dict[str, Found] = {}
    missing: dict[str, Reference] = {}
    for text, folder, _ in wanted:
        if model := locate(text, disk, folder):
            found[text] = model
            continue
        reference = hub_reference(text, folder)
        if reference is None:
            raise unknown(text, disk)
        if not download:
            raise ModelError(f"{text} is not on the disk; `edge-smcsd pull` fetches it")
        missing[text] = reference
    if missing:
        paths = hub.pull(list(missing.values()), with_head, with_projector and wanted[0].text in missing)
        for text, path in zip(missing, paths):
            found[text] = Found(text, path, OURS)
    return [found[one.text] for one in wanted]


def _wanted_draft(draft: str | None, own_pair: NamedPair | None, pairs: dict[str, NamedPair]) -> _Wanted | None:
    """None if nobody has said."""
    if not draft:
        return _Wanted(own_pair.draft, own_pair.folder, own_pair) if own_pair and own_pair.draft else None
    if lender := pairs.get(simplified(draft)):
        return _Wanted(lender.draft or lender.target, lender.folder, lender)
    return _Wanted(draft)


def named_pair(name: str, pairs: dict[str, NamedPair], disk: list[Found]) -> NamedPair | None:
    """Ollama's spelling, such as qwen3:8b, stands for our pair unless a model of that very name is on the disk."""
    if simplified(name) in pairs or locate(name, disk):
        return pairs.get(simplified(name))
    return pairs.get(as_pair_name(name))


def pair(model: str, draft: str | None, download: bool, with_projector: bool = True) -> Resolved:
    """A pair's name stands for its target as `model`, and for its draft as `draft`."""
    pairs = all_pairs()
    disk = on_disk()
    named = named_pair(model, pairs, disk)
    if named and named.problem:
        raise InputError(named.problem)
    wanted = [_Wanted(named.target, named.folder, named) if named else _Wanted(model)]
    wanted_draft = _wanted_draft(draft, named, pairs)
    if wanted_draft and wanted_draft.text != NO_DRAFT:
        wanted.append(wanted_draft)
    for one in wanted:
        problem = fault(one.pair, [one.text], disk) if one.pair else None
        if problem:
            raise ModelError(problem)
    settled = wanted_draft is not None
    names_its_own = bool(named and "mmproj" in named.set_up)
    target, *drafts = _obtain(wanted, disk, download, not settled, with_projector and not names_its_own)
    if named:
        target = replace(target, name=named.name, set_up=named.set_up)
    return Resolved(replace(target, paired=settled), drafts[0] if drafts else None)


def pairs_on_disk(disk: list[Found]) -> dict[str, list[Found]]:
    """The pairs whose files are all here, by name, each with its target first."""
    complete = {}
    for named in all_pairs().values():
        located = [locate(text, disk, named.folder) for text in members(named)]
        if located and all(located) and not named.problem:
            target, *drafts = filter(None, located)
            complete[named.name] = [replace(target, set_up=named.set_up), *drafts]
    return complete
