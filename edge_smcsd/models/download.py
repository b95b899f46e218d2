"""Downloads that resume in a later run and are verified. huggingface_hub's own do neither, but its client is used:
it waits out rate limits and servers' errors, and trusts the system's certificates.
"""

import hashlib
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

from huggingface_hub.constants import MAX_HTTP_DOWNLOAD_SIZE
from huggingface_hub.utils import hf_raise_for_status, http_stream_backoff

from ..errors import ModelError
from ..progress import Progress, progress_bar
from ..system import storage

PAUSES = (0, 1, 2, 4)  # seconds, after tries in a row that broke off and got no further


class _BrokenOff(Exception):
    pass


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    digest: str  # SHA-256 if it has 64 digits; else it only tells versions apart
    headers: dict[str, str] = field(default_factory=dict)
    whole: Callable[..., str] | None = None  # fetches it into a `local_dir`, if it is too large for plain HTTP

    def partial(self, destination: Path) -> Path:
        """Named by the version, so that a download never resumes from another one's bytes."""
        version = hashlib.sha256(self.digest.encode()).hexdigest()[:8]
        return destination.with_name(f"{destination.name}.{version}.partial")

    def left(self, destination: Path) -> int:
        if destination.exists():
            return 0
        partial = self.partial(destination)
        arrived = partial.stat().st_size if partial.exists() else 0
        return self.size - arrived


def reason_of(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _blocks(remote: RemoteFile, start: int) -> Iterator[tuple[int, bytes]]:
    """Each with its offset, since a server may ignore the range."""
    headers = {**remote.headers, "Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    # The client drops the token when a redirect leaves the host.
    with http_stream_backoff("GET", remote.url, headers=headers, timeout=60) as response:
        hf_raise_for_status(response)
        offset = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        try:
            for block in response.iter_bytes():
                yield offset, block
                offset += len(block)
        except Exception as error:
            raise _BrokenOff(reason_of(error)) from None
    if offset < remote.size:
        raise _BrokenOff("it ended early")


def _append(remote: RemoteFile, partial: Path, progress: Progress) -> None:
    """A link that breaks is tried again for as long as it gets further."""
    with partial.open("ab") as file:
        furthest = file.tell()
        fruitless_tries = 0
        while file.tell() < remote.size:
            try:
                for offset, block in _blocks(remote, file.tell()):
                    if offset < file.tell():
                        file.truncate(offset)
                        file.seek(offset)
                    file.write(block)
                    progress(file.tell(), remote.size)
            except _BrokenOff:
                if file.tell() > furthest:
                    furthest = file.tell()
                    fruitless_tries = 0
                if fruitless_tries == len(PAUSES):
                    raise
                time.sleep(PAUSES[fruitless_tries])
                fruitless_tries += 1


def _fetch(remote: RemoteFile, partial: Path, name: str) -> None:
    if remote.whole and remote.size > MAX_HTTP_DOWNLOAD_SIZE:
        folder = partial.with_name(f".{partial.name}")
        Path(remote.whole(local_dir=folder)).replace(partial)
        shutil.rmtree(folder)
    else:
        with progress_bar(name, in_bytes=True) as progress:
            _append(remote, partial, progress)


def _intact(remote: RemoteFile, path: Path) -> bool:
    if path.stat().st_size != remote.size:
        return False
    if not re.fullmatch("[0-9a-f]{64}", remote.digest):
        return True
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest() == remote.digest


def download(remote: RemoteFile, destination: Path) -> None:
    if destination.exists():
        return
    partial = remote.partial(destination)
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        _fetch(remote, partial, destination.name)
    except Exception as error:  # the client's error classes change with its HTTP library
        problem = f"downloading {destination.name} failed ({reason_of(error)})"
        raise ModelError(f"{problem}; run it again to resume") from None
    if not _intact(remote, partial):
        partial.unlink()
        raise ModelError(f"{destination.name} arrived damaged; run it again")
    storage.replace(partial, destination)
