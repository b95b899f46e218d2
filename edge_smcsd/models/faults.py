"""Every check that has failed on this machine, with what mends it."""

from collections.abc import Iterator, Sequence

from ..llama import build
from ..llama.devices.diagnosis import Problem
from ..llama.kernels import verdicts
from ..llama.kernels.choose import FOREIGN_BUILD, Kernels
from ..llama.kernels.findings import Finding, broken_buffers, listed
from ..llama.vetting import rehearsal
from ..system import shell
from . import setbacks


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
    why = "they are then compiled again, by $CXX if it names another compiler"
    again = shell.remarked(shell.deleting(verdicts.folder()), why)
    if kernels.failed:
        yield Problem(f"Our kernels are off: {kernels.reason}.", again)
    if kernels.failures:
        yield Problem(f"In their check, {_accounts(kernels.failures)} llama.cpp's run in their place.", again)


def _of_models() -> Iterator[Problem]:
    why = "to try again, as after a new driver. A new build or file is tried anew"
    again = shell.remarked(shell.deleting(rehearsal.folder()), why)
    for setback in setbacks.current():
        command = build.rebuild_command(without=setback.buffers) if setback.buffers else again
        yield Problem(f"{setback.account}.", command)


def missed_speed(kernels: Kernels) -> list[Problem]:
    """No check has failed for this."""
    if kernels.reason != FOREIGN_BUILD:
        return []
    text = (
        "Our CPU kernels, which score several tokens in little more than the time of one, cannot run with this "
        "llama.cpp. They come with our wheels, and with our script's builds but those for CUDA."
    )
    return [Problem(text, shell.RUN_SCRIPT)]


def faults(kernels: Kernels) -> list[Problem]:
    """It checks llama.cpp's kernels, if that has not been done."""
    return [*_of_llama_cpp(), *_of_ours(kernels), *_of_models()]
