"""`--check COMMAND`: the user's own program judges each candidate. Only a command line can name one."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import click

from ..errors import InputError
from ..system.processes import kill_with_descendants
from . import options
from .grouping import GroupedOption

if TYPE_CHECKING:
    from ..smc.choice import Judgement

SECONDS = 60.0
LAST_BYTES = 2000  # of its output, in which the reason for a failure is sought
_NOT_RUN = (126, 127)  # the statuses by which a shell says so


def check_options(command: options.Command) -> options.Command:
    grouped: dict[str, Any] = {"cls": GroupedOption, "heading": options.CHOOSING}
    check = click.option(
        "--check", metavar="COMMAND", help="Pipe each candidate to this shell command; status 0 passes it.", **grouped
    )
    timeout = click.option(
        "--check-timeout",
        type=click.FloatRange(0, 10**6, min_open=True),
        metavar="SECONDS",
        help=f"After this long the command is ended, and the candidate fails. [default: {SECONDS:g}]",
        **grouped,
    )
    return options.decorated(command, [check, timeout])


class CommandCheck:
    def __init__(self, command: str, seconds: float) -> None:
        self.command = command
        self._seconds = seconds
        self._running: set[subprocess.Popen[bytes]] = set()  # replies in a batch each have their thread

    def __call__(self, text: str) -> "bool | Judgement":
        from ..text.checks.check import failure

        # With files, nothing waits for a command that does not read, or for a child that it leaves behind.
        with tempfile.TemporaryFile() as candidate, tempfile.TemporaryFile() as output:
            candidate.write(text.encode())
            candidate.seek(0)
            status = self._run(candidate, output)
            last_words = _last_line(output)
        if status == 0:
            return True
        if status in _NOT_RUN:
            raise InputError(f"--check cannot be run: {last_words or f'its status is {status}'}", "check")
        if status is None:
            return failure(f"the check took over {self._seconds:g} s")
        return failure(f"the check ends with status {status}" + (f": {last_words}" if last_words else ""))

    def _run(self, candidate: IO[bytes], output: IO[bytes]) -> int | None:
        """Its status; None if it took too long."""
        process = subprocess.Popen(self.command, shell=True, stdin=candidate, stdout=output, stderr=output)
        self._running.add(process)
        try:
            return process.wait(self._seconds)
        except subprocess.TimeoutExpired:
            kill_with_descendants(process)
            process.wait()
            return None
        finally:
            self._running.discard(process)

    def stop(self) -> None:
        """End whatever it is running now."""
        for process in list(self._running):
            kill_with_descendants(process)


def _last_line(output: IO[bytes]) -> str:
    size = output.seek(0, os.SEEK_END)
    output.seek(max(0, size - LAST_BYTES))
    lines = output.read(LAST_BYTES).decode(errors="replace").strip().splitlines()
    return lines[-1].strip()[:200] if lines else ""


@contextlib.contextmanager
def command_check(given: dict[str, Any]) -> Iterator[CommandCheck | None]:
    """It takes its options out of a command's."""
    command = given.pop("check")
    seconds = given.pop("check_timeout")
    if command is None:
        if seconds is not None:
            raise InputError("--check-timeout needs a --check")
        yield None
        return
    if not command.strip():
        raise InputError("--check needs a command")
    if given["server"]:
        raise InputError("a server runs no program for a client, so --check cannot go with --server; give --server ''")
    check = CommandCheck(command, seconds or SECONDS)
    try:
        yield check
    finally:
        check.stop()
