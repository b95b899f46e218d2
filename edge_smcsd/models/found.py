"""A model file on this machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import files

OURS = "edge-smcsd"
POOLING = "1_Pooling/config.json"  # in the checkpoint of an embedding model
PREPROCESSING = "preprocessor_config.json"  # in that of a model that sees
NO_PROJECTOR = "none"


def store() -> Path:
    """Our own files, as owner/repo/file.gguf."""
    return files.cache_folder() / "models"


@dataclass(frozen=True)
class Found:
    name: str
    path: Path
    owner: str = ""
    paired: bool = False  # a line of models.txt has settled its draft
    # Options of `load`, with their paths made whole.
    stored: dict[str, Any] = field(default_factory=dict)  # by its store
    set_up: dict[str, Any] = field(default_factory=dict)  # by the user's name for it, and perhaps with `think`
    notices: tuple[str, ...] = ()
    draft: Path | None = None  # that its store keeps with it
    projector: Path | None = None  # likewise

    @property
    def options(self) -> dict[str, Any]:
        return self.stored | self.set_up

    @property
    def ctx(self) -> int | None:
        """Unlike a caller's, it gives way to a lack of memory, and to a request for more."""
        return self.options.get("ctx")

    @property
    def fixed_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name != "ctx"}
