"""How a process ends: by a crash, by a signal, or at the wish of another."""

import ctypes
import os
import re
import signal
import sys

SEGMENTATION_FAULT = "Segmentation fault"
ILLEGAL_INSTRUCTION = "Illegal instruction"
ABORTED = "Aborted"

if sys.platform == "win32":
    TERMINATING = (signal.SIGTERM, signal.SIGBREAK)
    ABORT_STATUS = 3
    _CONTROL_C = 0xC000_013A
    _ERRORS = 0xC000_0000  # and above, among the statuses
    _NO_DIALOGS = 0x0003  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
    _CRASHES = {
        ABORT_STATUS: ABORTED,
        0xC000_0409: ABORTED,  # as Microsoft's runtime ends, in place of the above
        0xC000_0005: SEGMENTATION_FAULT,
        0xC000_001D: ILLEGAL_INSTRUCTION,
        0xC000_0094: "Floating point exception",
        0xC000_00FD: "Stack overflow",
    }
    # ctypes turns a crash on the calling thread into an OSError. For these it has words, and for others a number.
    _CAUGHT = {"access violation": 0xC000_0005, "integer divide by zero": 0xC000_0094, "stack overflow": 0xC000_00FD}

    def crash_behind(status: int) -> str | None:
        """None for a status that a program chose, or that says nothing about the code that ran."""
        if status in _CRASHES:
            return _CRASHES[status]
        return f"exception {status:#x}" if status >= _ERRORS and status != _CONTROL_C else None

    def status_behind(error: str) -> int | None:
        """Of the crash that an OSError with this text stands for."""
        if worded := re.search(rf"exception: ({'|'.join(_CAUGHT)})", error):
            return _CAUGHT[worded[1]]
        numbered = re.search(r"\[WinError (-\d+)\]", error)
        return int(numbered[1]) % 2**32 if numbered else None

    def was_ended_from_outside(status: int) -> bool:
        return status == _CONTROL_C

    def end_at_once(status: int) -> None:
        """No library gets to clear up, since its threads may be stuck."""
        ctypes.WinDLL("kernel32").TerminateProcess(ctypes.c_void_p(-1), ctypes.c_uint(status))

    def end_by(number: int) -> None:
        """With the status by which a shell knows of Ctrl-C."""
        end_at_once(_CONTROL_C)

    def crash_quietly() -> None:
        """Otherwise a dialog would hold this process once it has crashed."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.SetErrorMode(kernel.GetErrorMode() | _NO_DIALOGS)

else:
    TERMINATING = (signal.SIGTERM, signal.SIGHUP)
    # Others send these, or the system does when memory runs out, so they say nothing about the code that ran.
    _SENT = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    # macOS words them otherwise.
    _CRASHES: dict[int, str] = {
        signal.SIGABRT: ABORTED,
        signal.SIGSEGV: SEGMENTATION_FAULT,
        signal.SIGILL: ILLEGAL_INSTRUCTION,
    }

    def crash_behind(status: int) -> str | None:
        """None for a status that a program chose, or that says nothing about the code that ran."""
        if status >= 0 or -status in _SENT:
            return None
        return _CRASHES.get(-status) or signal.strsignal(-status) or f"signal {-status}"

    def status_behind(error: str) -> int | None:
        """No crash becomes an exception here."""
        return None

    def was_ended_from_outside(status: int) -> bool:
        return -status in _SENT

    def end_by(number: int) -> None:
        """It must have no handler."""
        os.kill(os.getpid(), number)

    def crash_quietly() -> None:
        """Nothing holds a process that has crashed here."""
