"""Where our files live, and how they are read and written."""

import codecs
import errno
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from .errors import InputError
from .system import storage

APPLICATION = "edge-smcsd"
LONGEST_TEXT = 256_000_000  # bytes
_BLOCK = 2**16  # bytes that are read at a time


def _folder(default: Path) -> Path:
    home = os.environ.get("EDGE_SMCSD_HOME")
    return Path(home).expanduser().absolute() if home else default


def cache_folder() -> Path:
    return _folder(platformdirs.user_cache_path(APPLICATION, appauthor=False))


def data_folder() -> Path:
    return _folder(platformdirs.user_data_path(APPLICATION, appauthor=False))


def config_folder() -> Path:
    return _folder(platformdirs.user_config_path(APPLICATION, appauthor=False))


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A temporary name that becomes `path` only if the block succeeds."""
    if forbidden := storage.forbidden_in(path.name):
        raise OSError(errno.EINVAL, f"a file's name cannot have {forbidden!r} here", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex[:12]}.unfinished")
    try:
        yield unfinished
        if durable:
            with unfinished.open("rb+") as file:
                os.fsync(file.fileno())
        storage.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_versioned(path: Path, version: int, content: dict[str, Any], private: bool = False) -> None:
    with replacing(path) as unfinished:
        if private:
            storage.make_private_file(unfinished)
        unfinished.write_bytes(json.dumps({"version": version, **content}, indent=1).encode() + b"\n")


def read_versioned(path: Path, version: int) -> dict[str, Any] | None:
    """A file that we can make again; None if it is missing, damaged or of another version."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.get("version") == version else None


def identity(path: Path) -> str:
    """Changes when the file is written, without the cost of reading it."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def digest(key: object) -> str:
    """A short name for a key whose `repr` says all about it."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


class Memo:
    """What we found out once and can find out again. So it does no harm if the file is lost or cannot be written."""

    def __init__(self, folder: Path, key: object, version: int) -> None:
        self.path = folder / f"{digest(key)}.json"
        self._version = version

    def read(self) -> dict[str, Any]:
        """Empty if nothing is remembered."""
        return read_versioned(self.path, self._version) or {}

    def write(self, content: dict[str, Any]) -> OSError | None:
        """Gives what hindered it, for a caller to whom finding out again is dear."""
        try:
            write_versioned(self.path, self._version, content)
        except OSError as error:
            return error
        return None


def decode_text(data: bytes, source: object, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with its byte-order mark, with any line ending."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source} is not text in UTF-8: line {line} has the byte {byte:#04x}") from None
    if "\0" in text:
        raise InputError(f"{source} is not text in UTF-8: it has zero bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, path, errors)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_at_most(file: BinaryIO, most: int) -> bytes:
    """file.read(most) would take that much memory for the smallest file, and Windows does not lend it lazily."""
    data = io.BytesIO()
    while block := file.read(min(_BLOCK, most - data.tell())):
        data.write(block)
    return data.getvalue()


def read_stream(file: BinaryIO, source: object, errors: str = "strict") -> str:
    data = read_at_most(file, LONGEST_TEXT + 1)
    if len(data) > LONGEST_TEXT:
        raise InputError(f"{source} is over the limit of {size_text(LONGEST_TEXT)}")
    return decode_text(data, source, errors)


def parse_json(text: str, source: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        before = text[: getattr(error, "pos", 0) + 1]
        trailing_comma = re.search(r",\s*[]}]\Z", before[-200:])
        hint = "; JSON allows no comma before a closing bracket" if trailing_comma else ""
        raise InputError(f"{source} is not valid JSON: {error}{hint}") from None


def parse_json_lines(text: str, source: object) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line that is not empty."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield number, parse_json(line, f"{source}, line {number},")


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(f"{path}, line {number}: not valid JSON; each line holds one object") from None
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}: not a JSON object")
        rows.append(row)
    if not rows:
        raise InputError(f"{path} is empty")
    return rows


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
