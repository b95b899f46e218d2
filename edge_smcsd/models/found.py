"""A model file on this machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import files

OURS = "edge-smcsd"
POOLING = "1_Pooling/config.json"  # in the checkpoint of an embedding model


def store() -> Path:
    """Our own files, as owner/repo/file.gguf."""
    return files.cache_folder() / "models"


@dataclass(frozen=True)
class Found:
    name: str
    path: Path
    owner: str = ""
    paired: bool = False  # a line of models.txt has settled its draft
    system: str | None = None
    ctx: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    draft: Path | None = None  # that its store keeps with it
    problem: str | None = None  # why it cannot run, to follow its name
