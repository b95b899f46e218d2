"""Find the projector that lets a model see or hear."""

import contextlib
import os
from pathlib import Path

from ..errors import ModelError
from ..llama.gguf.header import Header, read_header
from ..llama.gguf.projector import ProjectorFile
from ..settings import PathOrName
from .finder import is_projector_file, projectors_for, tag_of
from .found import NO_PROJECTOR, Found


def named_projector(path: Path) -> ProjectorFile:
    file = ProjectorFile(read_header(path))
    if not file.kinds:
        raise ModelError(f"{path} is no projector of pictures or sounds; such a file has mmproj in its name")
    return file


def _near(model: Path) -> list[Path]:
    """Publishers put a large quantization into a folder of its own, and leave the projector above."""
    folders = [model.parent]
    if model.parent.name.upper() == tag_of(model).upper():
        folders.append(model.parent.parent)
    return [path for folder in folders for path in sorted(folder.glob("*.gguf")) if is_projector_file(path.name)]


def projector_of(found: Found, target: Header, given: PathOrName | None = None) -> ProjectorFile | None:
    """The one that is given, or that its name or its store brings, or else one beside it that fits."""
    named = os.fspath(given or found.options.get("mmproj") or "")
    if named == NO_PROJECTOR or target.pools:
        return None
    if named:
        return named_projector(Path(named).expanduser())
    for path in [found.projector] if found.projector else projectors_for(target.path, _near(target.path)):
        with contextlib.suppress(ModelError, OSError):  # nobody asked for this one
            file = named_projector(path)
            if found.projector or file.fits(target):
                return file
    return None
