"""A line on standard error if native code brings the process down."""

import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from . import endings, signal_handlers

Result = TypeVar("Result")
MESSAGE = "\nedge-smcsd: the process crashed ({}); `edge-smcsd doctor --check` looks for the cause.\n"

if sys.platform == "win32":
    # Windows tells of a crash by an ordinary call on the thread that had it, so Python can answer.

    def _die(status: int) -> None:
        os.write(2, MESSAGE.format(endings.crash_behind(status)).encode())
        endings.end_at_once(status)

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def _on_abort(_: int) -> None:
        _die(endings.ABORT_STATUS)

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint32)))
    def _on_unhandled(exception: Any) -> None:
        _die(exception[0][0])  # its record comes first, and opens with the status

    def _watch() -> None:
        if not signal_handlers.is_handled(signal.SIGABRT):
            signal_handlers.set_handler(signal.SIGABRT, ctypes.cast(_on_abort, ctypes.c_void_p).value)
            ctypes.WinDLL("kernel32").SetUnhandledExceptionFilter(_on_unhandled)

    def call(function: Callable[..., Result], *arguments: Any) -> Result:
        """ctypes would make an OSError of a crash in this function, and leave its other threads waiting for ever."""
        try:
            return function(*arguments)
        except OSError as error:
            if status := endings.status_behind(str(error)):
                _die(status)
            raise

else:
    _FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)

    def _watch() -> None:
        unhandled = (fatal for fatal in _FATAL if not signal_handlers.is_handled(fatal))
        signal_handlers.install({fatal: MESSAGE.format(endings.crash_behind(-fatal)) for fatal in unhandled})

    def call(function: Callable[..., Result], *arguments: Any) -> Result:
        """A native function that computes, and so may crash."""
        return function(*arguments)


@functools.cache
def prepare() -> None:
    """The process still ends as it would have. What the program already handles is left alone."""
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or an abort would start a debugger, and print pages
    _watch()
