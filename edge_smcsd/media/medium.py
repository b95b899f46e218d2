"""A picture or a sound, as the bytes of its file, from each form in which one may be given."""

import base64
import functools
import hashlib
import io
import mimetypes
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ..errors import InputError
from ..files import read_at_most

IMAGE = "image"
AUDIO = "audio"
MOST_BYTES = 32_000_000
FORMATS = "a picture in PNG, JPEG, WebP, GIF or BMP, or a sound in WAV, MP3 or FLAC"
_SIGNATURES = {
    IMAGE: re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a|BM....\0\0\0\0", re.S),
    AUDIO: re.compile(rb"RIFF....WAVE|fLaC[\0\x80]|ID3[\2-\4]|\xff[\xe3\xf2\xf3\xfa\xfb]", re.S),
}
_SIGNATURE_BYTES = 12
_LONGEST_PATH = 4096


class _PillowImage(Protocol):
    def getbands(self) -> tuple[str, ...]: ...


_Given = str | os.PathLike[str] | bytes | _PillowImage
Attached = _Given | Sequence[_Given]


@dataclass(frozen=True)
class Medium:
    kind: str
    data: bytes = field(repr=False)
    name: str  # what a message calls it: its path, or its place in a request

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def as_base64(self) -> str:
        return base64.b64encode(self.data).decode()


def kind_of(data: bytes) -> str | None:
    """By its first bytes, since names and declared types are often wrong."""
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(data)), None)


def is_medium(path: Path) -> bool:
    """Whether a file is one, or is named like one. A pipe can be read only once, and so counts as text."""
    if not os.path.isfile(path):
        return False
    named = mimetypes.guess_type(path.name)[0] or ""
    start = _read(path, _SIGNATURE_BYTES)
    return bool(kind_of(start)) or (named.startswith((IMAGE, AUDIO)) and not named.endswith("+xml"))


def _read(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            return read_at_most(file, most)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path!s:.200}: {getattr(error, 'strerror', error)}") from None


def from_bytes(data: bytes, name: str, field: str | None = None) -> Medium:
    kind = kind_of(data)
    if kind is None:
        raise InputError(f"{name} must be {FORMATS}", field)
    if len(data) > MOST_BYTES:
        raise InputError(f"{name} is over the limit of {MOST_BYTES // 10**6} MB", field)
    return Medium(kind=kind, data=data, name=name)


def from_file(path: Path) -> Medium:
    return from_bytes(_read(path, MOST_BYTES + 1), str(path))


def from_inline(text: str, field: str) -> Medium:
    """Base64, or a data: URL of that. A text may have come from a request, so it is never taken for a place to read."""
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        data = base64.b64decode(f"{encoded}==", altchars=b"-_")
    except ValueError:
        if len(text) > _LONGEST_PATH:
            raise InputError(f"{field} holds data that is not valid base64", field) from None
        data = b""
    if not kind_of(data) and len(text) <= _LONGEST_PATH:
        rule = "no address is ever fetched, and no path is opened"
        raise InputError(f"{field} takes only inline data, in base64, of {FORMATS}: {rule}", field)
    return from_bytes(data, f"the data in {field}", field)


def _from_pillow(image: Any, name: str) -> Medium:
    """A copy, since its owner may draw on. BMP costs no time to write."""
    from . import pictures

    stored = io.BytesIO()
    pictures.as_shown(image, name).save(stored, "BMP")
    return Medium(kind=IMAGE, data=stored.getvalue(), name=name)


def medium_of(given: object, field: str) -> Medium:
    """From inline data, bytes, a `Path` or a Pillow image."""
    if isinstance(given, Medium):
        return given
    if isinstance(given, str):
        return from_inline(given, field)
    if isinstance(given, bytes | bytearray | memoryview):
        return from_bytes(bytes(given), f"the data in {field}", field)
    if isinstance(given, os.PathLike):
        return from_file(Path(given).expanduser())
    if hasattr(given, "getbands"):
        return _from_pillow(given, f"the picture in {field}")
    raise InputError(f"{field} must hold {FORMATS}, and not a {type(given).__name__}", field)


def media_of(given: object, field: str) -> list[Medium]:
    """A program's own argument: one or several, where a text is a path unless it is a data: URL."""
    if given is None:
        return []
    media = []
    for one in given if isinstance(given, list | tuple) else [given]:
        if isinstance(one, str) and not re.match(r"data:|\w+://", one):
            media.append(from_file(Path(one).expanduser()))
        else:
            media.append(medium_of(one, field))
    return media
