"""Run one of our modules in a child process, where a crash in native code harms nobody."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from ..system import endings

REFUSED = 65  # the status of a child that met an ordinary error, and printed it. An abort gives 3 on Windows

Finished = subprocess.CompletedProcess[bytes]


def run_module(module: str, *arguments: str, timeout: float) -> Finished:
    package = Path(__file__).parents[1]
    search = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    # Not in the caller's folder, whose files would shadow modules. An abort prints no backtrace, which is slow.
    environment = {**os.environ, "PYTHONPATH": search, "GGML_NO_BACKTRACE": "1", "PYTHONFAULTHANDLER": ""}
    environment["PYTHONIOENCODING"] = "utf-8"
    command = [sys.executable, "-m", __name__, module, *arguments]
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
    words = last_words(done)
    caught = words.startswith("OSError: ") and endings.status_behind(words)
    crash = endings.crash_behind(caught or done.returncode)
    if crash == endings.ABORTED and done.stderr.strip():
        return words.split(": ", 1)[-1]  # a failed assertion follows its place in the source
    return crash


def failure_of(done: Finished) -> str:
    """For a child that neither succeeded nor crashed."""
    if endings.was_ended_from_outside(done.returncode):
        return "the child process was ended from outside, perhaps for lack of memory"
    return f"the child process ended with status {done.returncode} ({last_words(done)})"


def refuse(reason: object) -> NoReturn:
    """For the child to call."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(REFUSED)


if __name__ == "__main__":
    endings.crash_quietly()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
