"""Run one of our modules in a child process, where a crash in native code harms nobody."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

REFUSED = 3  # the status of a child that met an ordinary error, and printed it
# Others send these, or the system does when memory runs out, so they say nothing about the code that ran.
_SENT_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")

Finished = subprocess.CompletedProcess[bytes]


def run_module(module: str, *arguments: str, timeout: float) -> Finished:
    package = Path(__file__).parents[1]
    search = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    # Not in the caller's folder, whose files would shadow modules. An abort prints no backtrace, which is slow.
    environment = {**os.environ, "PYTHONPATH": search, "GGML_NO_BACKTRACE": "1", "PYTHONFAULTHANDLER": ""}
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, timeout=timeout, cwd=package.parent, env=environment
    )


def survives(module: str, *arguments: str, timeout: float) -> bool:
    try:
        return run_module(module, *arguments, timeout=timeout).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def last_words(done: Finished) -> str:
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    return lines[-1][:300] if lines else "no reason given"


def crash_of(done: Finished) -> str | None:
    """What went wrong, if the child's own code brought it down."""
    number = -done.returncode
    if number <= 0 or number in (getattr(signal, name, None) for name in _SENT_SIGNALS):
        return None
    if number == signal.SIGABRT and done.stderr.strip():
        return last_words(done).split(": ", 1)[-1]  # a failed assertion follows its place in the source
    return signal.strsignal(number) or f"signal {number}"


def failure_of(done: Finished) -> str:
    """For a child that neither succeeded nor crashed."""
    if done.returncode < 0:
        return "the child process was ended from outside, perhaps for lack of memory"
    return f"the child process ended with status {done.returncode} ({last_words(done)})"


def refuse(reason: object) -> NoReturn:
    """For the child to call."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(REFUSED)
