"""What can run right now, described; and removing what we downloaded."""

import functools
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import ModelError
from ..llama.gguf.header import Header, read_header, token_texts
from ..llama.gguf.parts import parts_of
from ..llama.vetting.trial import vet
from . import resolve
from .finder import is_head_file, on_disk
from .found import OURS, Found, store
from .hub import Reference
from .pairs import all_pairs


@dataclass(frozen=True)
class Entry:
    """A pair, or a single file."""

    name: str
    owner: str
    headers: list[Header]  # the target first
    found: Found
    modified: float

    def fills_in_the_middle(self) -> bool:
        target = self.headers[0]
        declared = {"tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id"} & target.metadata.keys()
        return bool(declared or {b"<|fim_prefix|>", b"<fim_prefix>", b"<PRE>"}.intersection(token_texts(target)))

    @property
    def size(self) -> int:
        return sum(header.size for header in self.headers)


@functools.lru_cache(maxsize=1024)
def _header(path: Path, _stamp: object) -> Header:
    return read_header(path)


@functools.lru_cache(maxsize=1024)
def _ollamas_own(path: Path, _stamp: object) -> str | None:
    """Ollama repairs some of its files as it loads them. They have its own architecture, or a vision model within."""
    header = _header(path, _stamp)
    try:
        if header.architecture == "gptoss" or any(
            name.startswith(("v.", "a.", "mm.", "mtp.")) for name in header.tensors
        ):
            vet(path)
    except ModelError:
        return "runs only in Ollama; pull a GGUF of it from the Hub"
    return None


def _stamped(model: Found) -> tuple[Path, int]:
    return model.path, (status := model.path.stat()).st_mtime_ns + status.st_size


def describe(name: str, owner: str, models: list[Found]) -> Entry:
    headers = [_header(*_stamped(model)) for model in models]
    return Entry(name, owner, headers, models[0], models[0].path.stat().st_mtime)


def inventory(skipped: list[str]) -> list[Entry]:
    """Complete pairs, then single models. Notes on what is left out are added to `skipped`."""
    disk, entries = on_disk(skipped), []
    pairs = [(name, "pair", models) for name, models in resolve.pairs_on_disk(disk).items()]
    for name, owner, models in [*pairs, *((model.name, model.owner, [model]) for model in disk)]:
        try:
            entry = describe(name, owner, models)
            problem = entry.found.problem or (owner == "Ollama" and _ollamas_own(*_stamped(entry.found)))
        except (ModelError, OSError) as error:
            skipped.append(f"{name}: {error}")
            continue
        if problem:
            skipped.append(f"{name} {problem}")
        elif entry.headers[0].embeds or not entry.headers[0].other_purpose:
            entries.append(entry)
    return entries


def remove(name: str) -> list[str]:
    """Delete our own files of a pair or a model, except those that another pair uses. Says what it did."""
    disk, pair = on_disk(), all_pairs().get(resolve.simplified(name))
    texts, folder = (resolve.members(pair), pair.folder) if pair else ([name], Path())
    others = {other: models for other, models in resolve.pairs_on_disk(disk).items() if not pair or other != pair.name}
    report, refusals = [], []
    for text in texts:
        model, reference = resolve.locate(text, disk, folder), Reference.parse(text)
        if model is None or not model.path.exists():
            if reference and _drop_unfinished(store() / reference.repository):
                report.append(f"Removed the unfinished download of {text}.")
        elif model.owner != OURS:
            refusals.append(
                f"{model.path} belongs to {model.owner or 'you'}, and edge-smcsd removes only its own files"
            )
        elif users := [other for other, models in others.items() if model in models]:
            refusals.append(f"{model.name} is kept for {', '.join(users)}")
        else:
            for part in parts_of(model.path):
                part.unlink(missing_ok=True)
            report.append(f"Removed {model.name}.")
            report += [] if is_head_file(model.path) else _drop_heads(model, others.values())
    if not report:
        raise (
            ModelError("; ".join(refusals) or f"{name} is not on the disk")
            if pair or refusals
            else resolve.unknown(name, disk)
        )
    return report + [f"{refusal}." for refusal in refusals]


def _drop_heads(removed: Found, pairs: Iterable[list[Found]]) -> list[str]:
    """A repository's heads go with the last of its models."""
    repository, used = removed.name.partition(":")[0], {model.path for models in pairs for model in models}
    left = [model for model in on_disk() if model.owner == OURS and model.name.startswith(f"{repository}:")]
    heads = [model for model in left if model.path not in used] if all(is_head_file(one.path) for one in left) else []
    for head in heads:
        head.path.unlink()
    return [f"Removed {head.name}." for head in heads]


def _drop_unfinished(folder: Path) -> bool:
    leftovers = [*folder.rglob("*.partial"), *folder.glob(".checkpoint")]
    for path in leftovers:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return bool(leftovers)
