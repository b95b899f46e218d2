"""From the names that `load` is given to a vetted target, and a draft that fits it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import InputError, ModelError
from ..llama.gguf.adapter import adapters_in
from ..llama.gguf.header import Header, read_header
from ..llama.gguf.pairing import is_head_of, mismatch
from ..llama.gguf.projector import ProjectorFile
from ..llama.vetting.adapter_trial import vet_adapter
from ..llama.vetting.head_trial import vet_head
from ..llama.vetting.trial import vet
from ..models import drafts, resolve
from ..models.found import NO_PROJECTOR, Found
from ..models.projectors import projector_of
from ..settings import PathOrName


@dataclass
class Choice:
    found: Found  # the target, with its name and whatever its store says about it
    target: Header
    draft: Header | None = None
    projector: ProjectorFile | None = None
    notices: list[str] = field(default_factory=list)

    @property
    def headers(self) -> list[Header]:
        return [self.target, self.draft] if self.draft else [self.target]


def choose(model: str, draft: str | None, download: bool, lora: Any = None, mmproj: PathOrName | None = None) -> Choice:
    """If neither the caller nor models.txt has settled the draft, the best on the disk is taken."""
    found, named_draft = resolve.pair(model, draft, download, with_projector=mmproj is None)
    adapters = adapters_in(found.options.get("lora") if lora is None else lora)
    target = replace(_usable(found, may_pool=True), adapters=adapters)
    choice = Choice(found, target, notices=list(found.notices))
    for adapter in adapters:
        if any(name.endswith("_norm.weight") for name in vet_adapter(target, adapter.path).tensors):
            choice.notices.append(f"{adapter.path.name} also changes norms, which llama.cpp leaves as they are.")
    if target.pools:
        if mmproj not in (None, NO_PROJECTOR):
            raise InputError(f"{found.name} writes no text, and so takes no --mmproj", "mmproj")
        return choice
    choice.projector = projector_of(found, target, mmproj)
    if target.lacks_pre_tokenizer and not target.implied_pre_tokenizer:
        advice = "get a newer file of it"
        choice.notices.append(f"{found.name} names no pre-tokenizer, which may worsen its answers; {advice}.")
    if named_draft:
        choice.draft = _checked_draft(target, named_draft)
    if draft is None and not found.paired:
        choice.draft = _best_draft(target, found.draft, choice.notices)
    return choice


def _usable(found: Found, may_pool: bool = False) -> Header:
    header = read_header(found.path)
    if header.other_purpose and not (may_pool and header.pools):
        raise ModelError(f"{found.path} is {header.other_purpose}")
    try:
        vet(header.path)
    except ModelError as error:
        if found.owner == "Ollama":
            advice = f"Some of Ollama's files run only there; pull a GGUF of {found.name} from the Hub"
            raise ModelError(f"{error}. {advice}") from None
        raise
    return header


def _best_draft(target: Header, stored: Path | None, notices: list[str]) -> Header | None:
    for found in drafts.candidates(target, stored):
        try:
            header = _checked_draft(target, found)
        except ModelError as error:  # nobody asked for this one
            notices.append(f"Passing over {found.name}: {error}.")
            continue
        notices.append(f"Drafting with {found.name}.")
        return header
    notices.append(drafts.advice(target))
    return None


def _checked_draft(target: Header, found: Found) -> Header:
    header = read_header(found.path)
    is_head = is_head_of(target, header)
    if not is_head:
        _usable(found)
    if difference := mismatch(target, header):
        raise ModelError(f"{header.path} cannot draft for {target.path}: {difference}")
    if is_head:
        vet_head(target, header)
    return header
