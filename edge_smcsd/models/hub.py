"""Bring a Hub reference into our store, converting it if the repository holds safetensors."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from filelock import FileLock

from ..errors import ModelError
from ..files import size_text
from ..llama.gguf.parts import parts_of
from ..progress import progress_bar
from .finder import (
    DEFAULT_TAG,
    HEAD_PREFIXES,
    choose_by_tag,
    is_head_file,
    is_main_file,
    is_projector_file,
    projectors_for,
    tag_of,
)
from .found import POOLING, PREPROCESSING, store

if TYPE_CHECKING:
    from .download import RemoteFile

log = logging.getLogger("edge_smcsd")
CONVERTIBLE_TAGS = ("Q4_0", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0", "F16")
_WEIGHTS = "model.safetensors"
_CHECKPOINT = ("config.json", "tokenizer.json", "tokenizer_config.json", _WEIGHTS)
_REFERENCE = re.compile(
    r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*)|/((?:\w[\w.-]*/)*\w[\w.+-]*\.gguf))?", re.A
)


@dataclass(frozen=True)
class Reference:
    repository: str
    tag: str | None
    file: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference | None":
        found = _REFERENCE.fullmatch(text)
        if not found or found[1].endswith(".gguf"):
            return None
        return cls(repository=found[1], tag=found[2], file=found[3])

    def __str__(self) -> str:
        return f"{self.repository}/{self.file}" if self.file else f"{self.repository}:{self.tag or DEFAULT_TAG}"


@contextmanager
def _hub_errors(reference: Reference) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's error classes change with its HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            advice = "check the name, or set HF_TOKEN if it is gated"
            raise ModelError(f"the Hub has no {reference} for us ({status}); {advice}") from None
        cause = (str(error) or repr(error)).splitlines()[0]
        raise ModelError(f"cannot reach the Hub for {reference}: {cause}") from None


def _listing(reference: Reference) -> list[PurePosixPath]:
    from huggingface_hub import constants, utils

    with _hub_errors(reference):
        url = f"{constants.ENDPOINT}/api/models/{reference.repository}"
        response = utils.http_backoff("GET", url, headers=utils.build_hf_headers(), timeout=60, max_retries=3)
        utils.hf_raise_for_status(response)
        names = [file["rfilename"] for file in response.json()["siblings"]]
    return [PurePosixPath(name) for name in names if ".." not in name]


def _kind_rank(head: PurePosixPath) -> int:
    name = head.name.lower()
    return next((rank for rank, prefix in enumerate(HEAD_PREFIXES) if name.startswith(prefix)), len(HEAD_PREFIXES))


def _quantization_rank(head: PurePosixPath) -> int:
    name = head.name.upper()
    if "Q4" in name:
        return 0
    if "Q8" in name:
        return 1
    return 3 if "F16" in name else 2


def _heads_in(listing: list[PurePosixPath]) -> list[PurePosixPath]:
    """First that of the best kind, in the quantization that drafts fastest."""
    heads = [path for path in listing if is_main_file(path.name) and is_head_file(path)]
    usable = [path for path in heads if "dspark" not in path.name.lower()]
    return sorted(usable, key=lambda head: (_kind_rank(head), _quantization_rank(head)))


def _companions(model: "Pull", head: bool, projector: bool) -> list[Reference]:
    """Those of the two that are wanted, and that its repository has."""
    file = model.destination
    if model.converts or is_head_file(file) or not is_main_file(file.name) or not (head or projector):
        return []
    listing = _listing(model.reference)
    best = _heads_in(listing)[:1] if head else []
    if projector:
        best += projectors_for(file, [path for path in listing if is_projector_file(path.name)])[:1]
    return [Reference(model.reference.repository, tag=None, file=str(path)) for path in best]


def _remote_file(reference: Reference, name: str) -> "RemoteFile":
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers

    from .download import RemoteFile

    url = hub.hf_hub_url(reference.repository, name)
    with _hub_errors(reference):
        metadata = hub.get_hf_file_metadata(url, retry_on_errors=True)
    return RemoteFile(
        url=url,
        size=metadata.size or 0,
        digest=metadata.etag or "",
        headers=build_hf_headers(),
        whole=partial(hub.hf_hub_download, reference.repository, name),
    )


class Pull:
    """What a reference needs. Making one asks the Hub, and downloads nothing."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._tag = (reference.tag or DEFAULT_TAG).upper()
        folder = store() / reference.repository
        listing = [] if reference.file else _listing(reference)
        file = reference.file or self._choose_file(listing)
        self.converts = file is None
        self.destination = folder / (file or f"{folder.name}-{self._tag}.gguf")
        self._work = folder / ".checkpoint"
        self._unquantized = self._work / "f16.gguf"
        if self.converts:
            optional = [name for name in (POOLING, PREPROCESSING) if PurePosixPath(name) in listing]
            names = {self._work / name: name for name in (*optional, *_CHECKPOINT)}
        else:
            names = {part: part.relative_to(folder).as_posix() for part in parts_of(self.destination)}
        self._files = {path: _remote_file(reference, name) for path, name in names.items()}
        self.size = sum(remote.size for remote in self._files.values())

    def _choose_file(self, paths: list[PurePosixPath]) -> str | None:
        """None if the repository's checkpoint must be converted."""
        files = [path for path in paths if is_main_file(path.name)]
        if chosen := choose_by_tag(files, self.reference.tag):
            return str(chosen)
        offered = sorted({tag_of(path).upper() for path in files})
        if not files and PurePosixPath(_WEIGHTS) in paths:
            if self._tag in CONVERTIBLE_TAGS:
                return None
            offered = list(CONVERTIBLE_TAGS)
        raise ModelError(f"{self.reference.repository} has no {self._tag}; it offers {', '.join(offered) or 'no GGUF'}")

    @property
    def left(self) -> int:
        """To download."""
        return 0 if self._unquantized.exists() else sum(remote.left(path) for path, remote in self._files.items())

    @property
    def disk_needed(self) -> int:
        """At its peak a conversion holds the checkpoint and a copy of it as a GGUF."""
        return self.left + self.size if self.converts else self.left

    def fetch(self) -> None:
        """All that needs no llama.cpp."""
        from .download import download

        self.destination.parent.mkdir(parents=True, exist_ok=True)
        if not self.converts:
            # The first part comes last, since it makes the set appear.
            for path, remote in reversed(self._files.items()):
                download(remote, path)
        elif not self.destination.exists():
            for leftover in (*self._work.glob(".*.unfinished"), *self.destination.parent.glob(".*.unfinished")):
                leftover.unlink()
            if not self._unquantized.exists():
                self._convert()
            (self._work / _WEIGHTS).unlink(missing_ok=True)

    def _convert(self) -> None:
        from .convert import check_convertible, convert, sees
        from .convert_projector import convert_projector
        from .download import download

        for path, remote in self._files.items():
            if path.name == _WEIGHTS:  # it is the last
                check_convertible(self._work, self.reference.repository)
            path.parent.mkdir(parents=True, exist_ok=True)
            download(remote, path)
        folder = self.destination.parent
        with progress_bar("Converting") as progress:
            if sees(self._work):  # first, since the other file's presence says that all is converted
                convert_projector(self._work, folder / f"mmproj-{folder.name}-Q8_0.gguf")
            convert(self._work, self._unquantized, folder.name, progress)

    def finish(self) -> None:
        if self.destination.exists():
            return
        from ..llama.gguf.quantize import quantize
        from . import importances

        log.info("Quantizing %s.", self.destination.name)
        quantize(self._unquantized, self.destination, self._tag, importances.of(self.reference.repository))
        shutil.rmtree(self._work)


def _check_room(pulls: list[Pull]) -> None:
    needed = sum(one.disk_needed for one in pulls)
    free = shutil.disk_usage(store()).free
    if needed > free:
        problem = f"this needs {size_text(needed)} and {store()} has {size_text(free)} free"
        raise ModelError(f"{problem}; EDGE_SMCSD_HOME moves it")


def pull(references: list[Reference], with_head: bool = False, with_projector: bool = False) -> list[Path]:
    """Any head and any projector are those of the first, and are last in the list."""
    pulls = [Pull(reference) for reference in references]
    pulls += map(Pull, _companions(pulls[0], with_head, with_projector))
    try:
        store().mkdir(parents=True, exist_ok=True)
        _check_room(pulls)
        for one in pulls:
            if one.left:
                remark = ", less once converted" if one.converts else ""
                log.warning("Downloading %s (%s%s).", one.reference, size_text(one.size), remark)
        with FileLock(store() / ".lock"):
            # The target is last: once it is there, nothing more is looked for.
            for one in reversed(pulls):
                one.fetch()
            for one in reversed(pulls):
                one.fetch()  # again, if two come from one checkpoint
                one.finish()
        return [one.destination for one in pulls]
    except OSError as error:
        raise ModelError(f"cannot write to {store()}: {error.strerror}") from None
