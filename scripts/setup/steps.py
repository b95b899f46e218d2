"""Run the steps of a set-up, several at once, and show how far each has come. Standard library only."""

from __future__ import annotations

import re
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

LINE_SECONDS = 15  # between reports, where there is no terminal
LAST_LINES_SECONDS = 3
_BUILT = re.compile(r"\s*\[(?:(\d+)/(\d+)| *(\d+)%)\] ")  # by Ninja, or by make
_OURS = re.compile(r"([\w.-]+): (\d+)%$")
_WIDTH = 79
_CLEAR_LINE = f"\r{' ' * _WIDTH}\r"  # an older Windows console would print an escape

_states: dict[str, str] = {}
_showing = threading.Lock()
_shown = time.monotonic()


def say(text: str) -> None:
    with _showing:
        start = _CLEAR_LINE if sys.stderr.isatty() else ""
        print(f"{start}edge-smcsd: {text}", file=sys.stderr, flush=True)


def _show(step: str, state: str | None) -> None:
    global _shown
    with _showing:
        if state is None:
            _states.pop(step, None)
        else:
            _states[step] = state
        line = "; ".join(_states.values())
        if sys.stderr.isatty():
            print(_CLEAR_LINE + line[:_WIDTH], end="", file=sys.stderr, flush=True)
        elif line and time.monotonic() - _shown > LINE_SECONDS:
            _shown = time.monotonic()
            print(line, file=sys.stderr, flush=True)


def progress_in(line: str) -> str | None:
    if built := _BUILT.match(line):
        done, total, percent = built.groups()
        return f"compiling {percent or 100 * int(done) // int(total)}%"
    if ours := _OURS.match(line):
        return f"{ours[1]} {ours[2]}%"
    return None


class Step:
    """It starts at once. Leaving its block ends it."""

    def __init__(self, what: str, *command: str | Path, env: dict[str, str] | None = None) -> None:
        self._what = what
        self._lines: deque[str] = deque(maxlen=40)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(command, env=env, encoding="utf-8", errors="replace", **pipes)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._lines.append(line.rstrip()[:400])
            if state := progress_in(line):
                _show(self._what, None if state.endswith("100%") else state)
            elif re.match(r"Downloading \S+/\S+ \(.*\)\.$", line):
                say(line.strip())
        _show(self._what, None)

    def succeeds(self) -> bool:
        status = self._process.wait()
        self._reader.join(LAST_LINES_SECONDS)  # a helper that stays, as MSBuild's do, keeps the pipe open
        return status == 0

    def output(self) -> str:
        """Its last lines. If it failed, the program ends with them."""
        if not self.succeeds():
            sys.exit("\n".join([*self._lines, f"edge-smcsd: could not {self._what}"]))
        return "\n".join(self._lines)

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()


def run(what: str, *command: str | Path, env: dict[str, str] | None = None) -> str:
    return Step(what, *command, env=env).output()
