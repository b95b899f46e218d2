"""A signal lets a command keep what it has. The process then ends by that signal, or a shell's loop would go on."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from ..system import endings


class Terminated(SystemExit):
    """By SIGTERM, SIGHUP or Ctrl-Break. Event loops let only its base class and Ctrl-C pass."""


def _terminate(number: int, _frame: FrameType | None) -> NoReturn:
    signal.signal(number, lambda *_: None)  # a closing terminal and its shell each send one
    raise Terminated(number)


def _catch(number: int, handler: Any) -> None:
    if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
        signal.signal(number, handler)


def catch_ctrl_c() -> None:
    _catch(signal.SIGINT, signal.default_int_handler)
    usual_hook = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        """An exception cannot leave a finalizer, or a callback of the import system or of a C library."""
        if number := _signal_behind(unraisable.exc_value):
            _end_by(number)
        usual_hook(unraisable)

    sys.unraisablehook = hook


def catch_termination() -> None:
    """For the commands that have something to keep."""
    for number in endings.TERMINATING:
        _catch(number, _terminate)


def _signal_behind(error: BaseException | None) -> int | None:
    """Clearing up can fail in its turn, as on a terminal that has gone, and an import makes its own error of Ctrl-C."""
    while error:
        if isinstance(error, Terminated):
            return int(error.args[0])
        if isinstance(error, KeyboardInterrupt):
            return signal.SIGINT
        error = error.__cause__ or error.__context__
    return None


def _end_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one need not wait for the flush
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    endings.end_by(number)


@contextlib.contextmanager
def ending_by_signal() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if number := _signal_behind(error):
            _end_by(number)
        raise
