"""Resumable downloads. huggingface_hub's own start again after an interruption."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from ..errors import ModelError
from ..progress import progress_bar

ATTEMPTS = 4


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    digest: str  # SHA-256 if it has 64 digits; else it only tells versions apart
    headers: dict[str, str] = field(default_factory=dict)

    def partial(self, destination: Path) -> Path:
        return destination.with_name(
            f"{destination.name}.{hashlib.sha256(self.digest.encode()).hexdigest()[:8]}.partial"
        )

    def left(self, destination: Path) -> int:
        if destination.exists():
            return 0
        return self.size - (self.partial(destination).stat().st_size if self.partial(destination).exists() else 0)


def _append(remote: Remote, partial: Path, progress: Callable[[int, int], None]) -> None:
    with partial.open("ab") as file:
        if file.tell() >= remote.size:
            return
        headers = {**remote.headers, "Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
        # httpx drops the token when a redirect leaves the host.
        with httpx.stream("GET", remote.url, headers=headers, follow_redirects=True, timeout=60) as response:
            response.raise_for_status()
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                file.seek(file.truncate(0))
            for block in response.iter_bytes():
                file.write(block)
                progress(file.tell(), remote.size)


def _intact(remote: Remote, path: Path) -> bool:
    if path.stat().st_size != remote.size:
        return False
    if not re.fullmatch("[0-9a-f]{64}", remote.digest):
        return True
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest() == remote.digest


def download(remote: Remote, destination: Path) -> None:
    if destination.exists():
        return
    partial = remote.partial(destination)
    partial.parent.mkdir(parents=True, exist_ok=True)
    with progress_bar(destination.name, in_bytes=True) as progress:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                _append(remote, partial, progress)
                break
            except httpx.HTTPError as error:
                if attempt == ATTEMPTS or isinstance(error, httpx.HTTPStatusError):
                    reason = (str(error) or type(error).__name__).splitlines()[0]
                    raise ModelError(
                        f"downloading {destination.name} failed ({reason}); run it again to resume"
                    ) from None
    if not _intact(remote, partial):
        partial.unlink()
        raise ModelError(f"{destination.name} arrived damaged; run it again")
    partial.replace(destination)
