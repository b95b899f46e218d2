"""From the name that a user types to files."""

import difflib
import os
from dataclasses import replace
from pathlib import Path

from ..errors import ModelError
from . import hub
from .finder import is_head_file, on_disk
from .found import OURS, Found
from .hub import DEFAULT_TAG, Reference
from .pairs import Pair, all_pairs

NO_DRAFT = "none"


def simplified(name: str) -> str:
    return name.lower().removeprefix("hf.co/").removeprefix("huggingface.co/").removesuffix(":latest")


def locate(text: str, disk: list[Found], folder: Path = Path()) -> Found | None:
    """The file for a path, a listed name or a Hub reference, if it is on the disk."""
    if os.path.lexists(path := folder / os.path.expanduser(text)) and not os.path.isdir(path):
        return Found(path.name.removesuffix(".gguf"), path)
    name, reference = simplified(text), Reference.parse(text)
    matches = [model for model in disk if simplified(model.name) == name]
    if reference and not matches and not reference.tag:
        matches = [model for model in disk if simplified(model.name).startswith(f"{reference.repository.lower()}:")]
        if reference.file:
            matches = [model for model in matches if model.path.name == Path(reference.file).name]
        elif len(matches := [model for model in matches if not is_head_file(model.path)]) > 1:
            matches = [model for model in matches if model.name.endswith(f":{DEFAULT_TAG}")]
    return next(iter(matches), None)


def members(pair: Pair) -> list[str]:
    return [text for text in (pair.target, pair.draft) if text and text != NO_DRAFT]


def unknown(text: str, disk: list[Found]) -> ModelError:
    if os.path.isdir(text):
        return ModelError(f"{text} is a folder; name a GGUF file")
    if text.endswith(".gguf") or text.startswith(("/", ".", "~")):
        return ModelError(f"there is no file {text}")
    names = [pair.name for pair in all_pairs().values()] + [model.name for model in disk]
    close = difflib.get_close_matches(text, names, 3, 0.5)
    hint = f"did you mean {' or '.join(close)}? " if close else ""
    return ModelError(f"there is no model called {text!r}; {hint}`edge-smcsd list` shows them all")


def _reference(text: str, folder: Path) -> Reference | None:
    """A mistyped path under a folder that exists is no Hub reference."""
    reference = Reference.parse(text)
    return None if reference is None or os.path.isdir(folder / reference.repository) else reference


def fault(pair: Pair, texts: list[str], disk: list[Found]) -> str | None:
    """If one of these members is neither on the disk nor to be had from the Hub."""
    lost = (
        text
        for text in texts
        if not (text == NO_DRAFT or _reference(text, pair.folder) or locate(text, disk, pair.folder))
    )
    return next((f"{pair.line}: {unknown(text, disk)}" for text in lost), None)


def obtain(wanted: list[tuple[str, Path]], disk: list[Found], download: bool, with_head: bool = False) -> list[Found]:
    found = {text: locate(text, disk, folder) for text, folder in wanted}
    missing = {}
    for text, folder in wanted:
        if found[text] is None:
            if not (reference := _reference(text, folder)):
                raise unknown(text, disk)
            if not download:
                raise ModelError(f"{text} is not on the disk; `edge-smcsd pull` fetches it")
            missing[text] = reference
    if missing:
        found |= {
            text: Found(text, path, OURS) for text, path in zip(missing, hub.pull(list(missing.values()), with_head))
        }
    return [model for text, _ in wanted if (model := found[text])]


def pair(model: str, draft: str | None, download: bool) -> tuple[Found, Found | None]:
    """A pair's name stands for its target as `model`, and for its draft as `draft`."""
    pairs, disk = all_pairs(), on_disk()
    named, lender = pairs.get(simplified(model)), pairs.get(simplified(draft or model))
    wanted = [(named.target, named.folder) if named else (model, Path())]
    if lender and (draft or lender.draft):
        wanted.append((lender.draft or lender.target, lender.folder))
    elif draft:
        wanted.append((draft, Path()))
    for owner, (text, _) in zip((named, lender), wanted):
        if owner and (problem := fault(owner, [text], disk)):
            raise ModelError(problem)
    target, *drafts = obtain(
        [wanted[0], *(one for one in wanted[1:] if one[0] != NO_DRAFT)], disk, download, len(wanted) == 1
    )
    return replace(target, name=named.name if named else target.name, paired=len(wanted) > 1), next(iter(drafts), None)


def pairs_on_disk(disk: list[Found]) -> dict[str, list[Found]]:
    """The pairs whose files are all here, by name, each with its target first."""
    located = {p.name: [locate(text, disk, p.folder) for text in members(p)] for p in all_pairs().values()}
    return {name: list(filter(None, found)) for name, found in located.items() if found and all(found)}
