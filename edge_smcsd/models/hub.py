"""Bring a Hub reference into our store, converting it if the repository holds safetensors."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from filelock import FileLock

from ..errors import ModelError
from ..files import size_text
from ..llama.gguf.parts import parts_of
from ..progress import progress_bar
from .finder import HEAD_PREFIXES, is_head_file, is_main_file, tag_of
from .found import POOLING, store

log = logging.getLogger("edge_smcsd")
DEFAULT_TAG = "Q4_K_M"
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
        return cls(found[1], found[2], found[3]) if found and not found[1].endswith(".gguf") else None

    def __str__(self) -> str:
        return f"{self.repository}/{self.file}" if self.file else f"{self.repository}:{self.tag or DEFAULT_TAG}"


@contextmanager
def _hub_errors(reference: Reference) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's error classes change with its HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise ModelError(
                f"the Hub has no {reference} for us ({status}); check the name, or set HF_TOKEN if it is gated"
            ) from None
        raise ModelError(
            f"cannot reach the Hub for {reference}: {(str(error) or repr(error)).splitlines()[0]}"
        ) from None


def _listing(reference: Reference) -> list[PurePosixPath]:
    from huggingface_hub import constants, utils

    with _hub_errors(reference):
        url = f"{constants.ENDPOINT}/api/models/{reference.repository}"
        response = utils.http_backoff("GET", url, headers=utils.build_hf_headers(), timeout=60, max_retries=3)
        utils.hf_raise_for_status(response)
        names = [file["rfilename"] for file in response.json()["siblings"]]
    return [PurePosixPath(name) for name in names if ".." not in name]


def head_beside(reference: Reference) -> Reference | None:
    """The repository's draft head, in the quantization that drafts fastest."""

    def rank(path: PurePosixPath) -> tuple[int, int]:
        kinds, tags = (
            [path.name.lower().startswith(one) for one in HEAD_PREFIXES],
            [tag in path.name.upper() for tag in ("Q4", "Q8")],
        )
        return (*kinds, True).index(True), (*tags, "F16" not in path.name.upper(), True).index(True)

    heads = [path for path in _listing(reference) if is_main_file(path.name) and is_head_file(path)]
    best = min((path for path in heads if "dspark" not in path.name.lower()), key=rank, default=None)
    wanted = PurePosixPath(reference.file or reference.tag or "")
    return Reference(reference.repository, None, str(best)) if best and not is_head_file(wanted) else None


class Pull:
    """What a reference needs. Making one asks the Hub, and downloads nothing."""

    def __init__(self, reference: Reference) -> None:
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers

        from .download import Remote

        self.reference, self._tag = reference, (reference.tag or DEFAULT_TAG).upper()
        folder = store() / reference.repository
        listing = [] if reference.file else _listing(reference)
        file = reference.file or self._choose_file(listing)
        self.converts = file is None
        self._work = folder / ".checkpoint"
        self._unquantized = self._work / "f16.gguf"
        self.destination = folder / (file or f"{folder.name}-{self._tag}.gguf")
        checkpoint = [POOLING] * (PurePosixPath(POOLING) in listing) + list(_CHECKPOINT)
        paths = [self._work / name for name in checkpoint] if self.converts else parts_of(self.destination)
        self._files = {}
        for path in paths:
            name = path.relative_to(self._work if self.converts else folder).as_posix()
            url, whole = (
                hub.hf_hub_url(reference.repository, name),
                partial(hub.hf_hub_download, reference.repository, name),
            )
            with _hub_errors(reference):
                found = hub.get_hf_file_metadata(url, retry_on_errors=True)
            self._files[path] = Remote(url, found.size or 0, found.etag or "", build_hf_headers(), whole)
        self.size = sum(remote.size for remote in self._files.values())

    def _choose_file(self, paths: list[PurePosixPath]) -> str | None:
        names, files = set(map(str, paths)), [path for path in paths if is_main_file(path.name)]
        ggufs = {tag_of(path).upper(): str(path) for path in files}
        models = [str(path) for path in files if not is_head_file(path)]
        if self._tag in ggufs or (len(models) == 1 and not self.reference.tag):
            return ggufs.get(self._tag) or models[0]
        if not ggufs and _WEIGHTS in names and self._tag in CONVERTIBLE_TAGS:
            return None
        offered = sorted(ggufs) or (CONVERTIBLE_TAGS if _WEIGHTS in names else ["no GGUF"])
        raise ModelError(f"{self.reference.repository} has no {self._tag}; it offers {', '.join(offered)}")

    @property
    def left(self) -> int:
        """To download."""
        return 0 if self._unquantized.exists() else sum(remote.left(path) for path, remote in self._files.items())

    @property
    def disk_needed(self) -> int:
        """At its peak a conversion holds the checkpoint and a copy of it as a GGUF."""
        return self.left + self.size * self.converts

    def fetch(self) -> None:
        """All that needs no llama.cpp."""
        from .download import download

        self.destination.parent.mkdir(parents=True, exist_ok=True)
        if not self.converts:
            # The first part comes last, since it makes the set appear.
            for path, remote in reversed(self._files.items()):
                download(remote, path)
        elif not self.destination.exists():
            from .convert import check_convertible, convert

            for leftover in (*self._work.glob(".*.unfinished"), *self.destination.parent.glob(".*.unfinished")):
                leftover.unlink()
            if not self._unquantized.exists():
                for path, remote in self._files.items():
                    if path.name == _WEIGHTS:
                        check_convertible(self._work, self.reference.repository)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    download(remote, path)
                with progress_bar("Converting") as progress:
                    convert(self._work, self._unquantized, self.destination.parent.name, progress)
            (self._work / _WEIGHTS).unlink(missing_ok=True)

    def finish(self) -> None:
        if self.destination.exists():
            return
        from ..llama.gguf.quantize import quantize

        log.info("Quantizing %s.", self.destination.name)
        quantize(self._unquantized, self.destination, self._tag)
        shutil.rmtree(self._work)


def pull(references: list[Reference], with_head: bool = False) -> list[Path]:
    """With `with_head`, any head of the first comes too, and is last in the list."""
    pulls = [Pull(reference) for reference in references]
    if with_head and not pulls[0].converts and (head := head_beside(references[0])):
        pulls.append(Pull(head))
    try:
        store().mkdir(parents=True, exist_ok=True)
        needed, free = sum(one.disk_needed for one in pulls), shutil.disk_usage(store()).free
        if needed > free:
            raise ModelError(
                f"this needs {size_text(needed)} and {store()} has {size_text(free)} free; EDGE_SMCSD_HOME moves it"
            )
        for one in (one for one in pulls if one.left):
            log.warning(
                "Downloading %s (%s%s).", one.reference, size_text(one.size), ", less once converted" * one.converts
            )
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
