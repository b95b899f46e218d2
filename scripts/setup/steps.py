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
_BUILT = re.compile(r"\s*\[(?:(\d+)/(\d+)| *(\d+)%)\] ")  # by Ninja, or by make
_OURS = re.compile(r"([\w.-]+): (\d+)%$")

_states: dict[str, str] = {}
_showing = threading.Lock()
_shown = time.monotonic()


def say(text: str) -> None:
    with _showing:
        print("\r\x1b[K" * sys.stderr.isatty() + f"edge-smcsd: {text}", file=sys.stderr, flush=True)


def _show(step: str, state: str | None) -> None:
    global _shown
    with _showing:
        _states.pop(step, None) if state is None else _states.update({step: state})
        line = "; ".join(_states.values())
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line[:79]}", end="", file=sys.stderr, flush=True)
        elif line and time.monotonic() - _shown > LINE_SECONDS:
            _shown = time.monotonic()
            print(line, file=sys.stderr, flush=True)


def progress_in(line: str) -> str | None:
    if built := _BUILT.match(line):
        return f"compiling {built[3] or 100 * int(built[1]) // int(built[2])}%"
    return f"{ours[1]} {ours[2]}%" if (ours := _OURS.match(line)) else None


class Step:
    """It starts at once. Leaving its block ends it."""

    def __init__(self, what: str, *command: str | Path, env: dict[str, str] | None = None) -> None:
        self._what, self._lines = what, deque[str](maxlen=40)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(command, env=env, text=True, errors="replace", **pipes)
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
        self._reader.join()
        return self._process.wait() == 0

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
