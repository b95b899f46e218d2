"""What can run right now, described."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

from ..errors import ModelError
from ..llama.gguf.adapter import adapters_in
from ..llama.gguf.header import Header, read_header, token_texts
from ..llama.gguf.projector import ProjectorFile
from ..llama.vetting.trial import vet
from ..settings import PathOrName
from . import resolve
from .finder import on_disk
from .found import OURS, Found
from .projectors import projector_of


@dataclass(frozen=True)
class Entry:
    """A pair, or a single file."""

    name: str
    owner: str
    headers: list[Header]  # the target first
    found: Found
    modified: float
    mmproj: PathOrName | None = None  # in place of its own

    @functools.cached_property
    def projector(self) -> ProjectorFile | None:
        """None too if the one that is named cannot be read. Loading says why."""
        with contextlib.suppress(ModelError):
            return projector_of(self.found, self.headers[0], self.mmproj)
        return None

    @property
    def inputs(self) -> list[str]:
        return ["text", *(self.projector.kinds if self.projector else ())]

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
    has_other_parts = any(name.startswith(("v.", "a.", "mm.", "mtp.")) for name in header.tensors)
    if header.architecture == "gptoss" or has_other_parts:
        try:
            vet(path)
        except ModelError:
            return "runs only in Ollama; pull a GGUF of it from the Hub"
    return None


def _stamp_of(path: Path) -> object:
    """Changes with the file, so that what is cached about it is read again."""
    status = path.stat()
    return status.st_mtime_ns, status.st_size, status.st_ino


def describe(name: str, owner: str, models: list[Found]) -> Entry:
    headers = [_header(model.path, _stamp_of(model.path)) for model in models]
    target = models[0]
    return Entry(name=name, owner=owner, headers=headers, found=target, modified=target.path.stat().st_mtime)


def _problem(entry: Entry) -> str | None:
    """Raises if one of its adapters cannot be read."""
    for adapter in adapters_in(entry.found.options.get("lora")):
        _header(adapter.path, _stamp_of(adapter.path))
    path = entry.found.path
    return _ollamas_own(path, _stamp_of(path)) if entry.owner == "Ollama" else None


def repeats_a_pair(entry: Entry, entries: list[Entry]) -> bool:
    """A file that we fetched for a name with no draft is listed under that name alone."""
    return entry.owner == OURS and any(
        other.owner in ("pair", "")
        and not other.found.set_up
        and [header.path for header in other.headers] == [entry.found.path]
        for other in entries
    )


def inventory(skipped: list[str]) -> list[Entry]:
    """Complete pairs, then single models. Notes on what is left out are added to `skipped`."""
    disk = on_disk(skipped)
    pairs = [(name, "pair", models) for name, models in resolve.pairs_on_disk(disk).items()]
    singles = [(model.name, model.owner, [model]) for model in disk]
    entries = []
    for name, owner, models in pairs + singles:
        try:
            entry = describe(name, owner, models)
            problem = _problem(entry)
        except (ModelError, OSError) as error:
            skipped.append(f"{name}: {error}")
            continue
        target = entry.headers[0]
        if problem:
            skipped.append(f"{name} {problem}")
        elif target.pools or not target.other_purpose:
            entries.append(entry)
    return entries
