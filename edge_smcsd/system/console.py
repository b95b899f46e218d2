"""The terminal, and the standard streams when they lead elsewhere."""

import contextlib
import errno
import io
import sys
from collections.abc import Iterator
from typing import IO, Any

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _PIPED_ENCODING = "utf-8"  # or it would be the language's old code page, which lacks most characters
    _READER_HAS_GONE = (errno.EPIPE, errno.EINVAL)

    def is_terminal(stream: IO[Any]) -> bool:
        """`isatty` holds for NUL too."""
        if not stream.isatty():
            return False
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(stream.fileno()))
        return bool(ctypes.WinDLL("kernel32").GetConsoleMode(handle, ctypes.byref(wintypes.DWORD())))

    @contextlib.contextmanager
    def unechoed() -> Iterator[None]:
        """A console echoes only while a program reads from it."""
        yield

else:
    import termios

    _PIPED_ENCODING = None  # the locale's
    _READER_HAS_GONE = (errno.EPIPE,)
    _LOCAL_MODES = 3  # their place among a terminal's attributes

    def is_terminal(stream: IO[Any]) -> bool:
        return stream.isatty()

    @contextlib.contextmanager
    def unechoed() -> Iterator[None]:
        """An echo would move the cursor under a line that is being redrawn. What is typed shows at the next prompt."""
        usual = termios.tcgetattr(sys.stdin)
        silent = list(usual)
        silent[_LOCAL_MODES] &= ~termios.ECHO
        termios.tcsetattr(sys.stdin, termios.TCSANOW, silent)
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):  # the terminal may have gone
                termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def prepare_output() -> None:
    """So that any text can be written."""
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=_PIPED_ENCODING, errors=errors)


def reader_has_gone(error: OSError) -> bool:
    """Of standard output, as after `| head`. Other things fail with the same number, so it is tried once more."""
    try:
        sys.stdout.flush()
    except OSError:
        return error.errno in _READER_HAS_GONE
    return False
