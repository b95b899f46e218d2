"""Files: who may read them, what they may be called, and replacing one that is open."""

import contextlib
import errno
import locale
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

if sys.platform == "win32":
    from .access_list import keep_to_this_user

    _PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # seconds. A reader or a virus scanner soon lets go
    _IN_USE = (5, 32)  # Windows' errors: access denied, and a sharing violation
    _FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]|^(?:con|prn|aux|nul|com\d|lpt\d) *(?=\.|$)', re.I)

    def replace(source: Path, destination: Path) -> None:
        """Windows refuses while another program has either open."""
        for pause in _PAUSES:
            try:
                os.replace(source, destination)
            except PermissionError:
                time.sleep(pause)
            else:
                return
        try:
            os.replace(source, destination)
        except PermissionError as error:
            if error.winerror not in _IN_USE or destination.is_dir():
                raise
            raise PermissionError(errno.EACCES, "it is read-only, or open in a program", str(destination)) from None

    def forbidden_in(name: str) -> str | None:
        """The part that a file's name cannot have. A colon would hide the content in another file's stream."""
        found = _FORBIDDEN.search(name)
        return found[0] if found else None

    @contextlib.contextmanager
    def names_in_utf_8() -> Iterator[None]:
        """For native code that opens a file by a narrow name, which is otherwise read in an old code page."""
        usual = locale.setlocale(locale.LC_CTYPE)
        locale.setlocale(locale.LC_CTYPE, ".UTF-8")
        try:
            yield
        finally:
            locale.setlocale(locale.LC_CTYPE, usual)

else:

    def keep_to_this_user(path: Path) -> None:
        """The mode with which it was made has seen to that."""

    def replace(source: Path, destination: Path) -> None:
        os.replace(source, destination)

    def forbidden_in(name: str) -> str | None:
        return "\0" if "\0" in name else None

    @contextlib.contextmanager
    def names_in_utf_8() -> Iterator[None]:
        yield


def make_private_folder(path: Path) -> None:
    """One that exists stays as its owner has set it."""
    if not path.is_dir():
        path.mkdir(0o700, parents=True, exist_ok=True)
        keep_to_this_user(path)


def make_private_file(path: Path) -> None:
    """An empty one, unless it exists."""
    if not path.exists():
        path.touch(0o600)
        keep_to_this_user(path)


def looks_like_a_path(text: str) -> bool:
    """It starts at a root, a drive, a home or a dot, or has a separator that no name on the Hub has."""
    return text.startswith(("/", ".", "~")) or bool(Path(text).drive) or (os.sep != "/" and os.sep in text)
