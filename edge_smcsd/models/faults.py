"""Every check that has failed on this machine, with what mends it."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..llama import build
from ..llama.devices.diagnosis import Problem
from ..llama.kernels import verdicts
from ..llama.kernels.choose import Kernels
from ..llama.kernels.findings import Finding, broken_buffers, listed
from ..llama.vetting import rehearsal
from . import setbacks


def _deleting(folder: Path) -> str:
    return f"rm -r {shlex.quote(str(folder))}"


def _accounts(failures: Sequence[Finding]) -> str:
    """A sentence for each set of kernels and each way of failing."""
    groups: dict[str, list[Finding]] = {}
    for failure in failures:
        groups.setdefault(f"{failure.case.owner} {failure.problem}", []).append(failure)
    return " ".join(f"{what} on {listed(cases)}." for what, cases in groups.items())


def _of_llama_cpp() -> Iterator[Problem]:
    verdict = verdicts.of_llama_cpp()
    if verdict.problem:
        yield Problem(f"llama.cpp {verdict.problem} in its check.", build.rebuild_command())
    if verdict.failures:
        broken = broken_buffers(verdict.failures)
        avoidance = " Weights are kept away from those." if broken else ""
        yield Problem(_accounts(verdict.failures) + avoidance, build.rebuild_command(without=broken))


def _of_ours(kernels: Kernels) -> Iterator[Problem]:
    again = f"{_deleting(verdicts.folder())}  # they are then compiled again, by $CXX if it names another compiler"
    if kernels.failed:
        yield Problem(f"Our kernels are off: {kernels.reason}.", again)
    if kernels.failures:
        yield Problem(f"In their check, {_accounts(kernels.failures)} llama.cpp's run in their place.", again)


def _of_models() -> Iterator[Problem]:
    again = f"{_deleting(rehearsal.folder())}  # to try again, as after a new driver. A new build or file is tried anew"
    for setback in setbacks.current():
        command = build.rebuild_command(without=setback.buffers) if setback.buffers else again
        yield Problem(f"{setback.account}.", command)


def faults(kernels: Kernels) -> list[Problem]:
    """It checks llama.cpp's kernels, if that has not been done."""
    return [*_of_llama_cpp(), *_of_ours(kernels), *_of_models()]
