"""What scripts/run and scripts/test do, from any shell. Standard library only."""

from __future__ import annotations

import os
import sys

import host
from environment import VENV, install

_OF_THE_GROUP = ("--help", "-h", "--version")


def run(*given: str) -> None:
    """With no command among the arguments, chat."""
    first = given[0] if given else "-"
    arguments = ("chat", *given) if first.startswith("-") and first not in _OF_THE_GROUP else given
    install("evaluate" if first in ("bench", "eval") else "", *arguments)
    host.hand_over(host.program_in(VENV, "edge-smcsd"), *arguments)


def test(*arguments: str) -> None:
    os.chdir(host.ROOT)
    install("dev")
    os.environ["PYTHONUTF8"] = "1"  # the tests' own files are in UTF-8, on Windows too
    # The tests start Python hundreds of times, and without its bytecode each start takes twice as long.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    host.hand_over(host.program_in(VENV, "python"), "-m", "pytest", *arguments)


if __name__ == "__main__":
    {"run": run, "test": test}[sys.argv[1]](*sys.argv[2:])
