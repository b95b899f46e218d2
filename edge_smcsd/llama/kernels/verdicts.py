"""Run the first-use check, once for each build and CPU.

llama.cpp's kernels go first, in a process that holds nothing of ours. What fails only beside ours is ours.
"""

import hashlib
import json
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import geometric_mean

from filelock import FileLock

from ... import files
from .. import build, runtime
from ..child import crash_of, failure_of, run_module
from .compile import Failed, Unavailable, compiled
from .findings import Case, Finding, decoded, encoded
from .plugin import Operation

VERSION = 3
SECONDS = 300  # for one child, which usually needs a few. A slow one that has made progress gets a successor
_LLAMA_CPP = "llama.cpp"  # the subject of its verdict. That of ours is our library's name
# Ours must be quicker in each of these groups. A hybrid's recurrence comes along with them.
_RACES = ({Operation.PRODUCTS, Operation.EXPERT_PRODUCTS}, {Operation.ATTENTION})


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...] = ()
    problem: str | None = None  # that came outside any case, and so condemns them all
    library: str | None = None  # the digest of ours, as it was checked

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.problem]

    @property
    def gain(self) -> float:
        """That of the products or of attention, whichever is less; infinite where llama.cpp's have all failed."""
        means = []
        for operations in _RACES:
            gains = [gain for one in self.findings if one.case.operation in operations for gain in one.gains]
            if gains:
                means.append(geometric_mean(gains))
        return min(means, default=float("inf"))


def folder() -> Path:
    """Deleting it has everything compiled and checked again."""
    return files.cache_folder() / "kernels"


def _reports(output: bytes | None) -> list[Finding]:
    """Two for each case: as it starts, and as it ends. Native code may print lines of its own."""
    lines = [line for line in (output or b"").splitlines() if line.startswith(b'[{"case"')]
    return [finding for line in lines for finding in decoded(json.loads(line))]


def run_check(library: Path | None, known: Sequence[Finding] = ()) -> Verdict:
    """Of our library, or with None of llama.cpp. After a crash a new child goes on from the next case."""
    found: dict[Case, Finding] = {}
    while True:
        arguments = [json.dumps(encoded([*known, *found.values()])), *([str(library)] if library else [])]
        try:
            done = run_module(f"{__package__}.check", *arguments, timeout=SECONDS)
        except subprocess.TimeoutExpired as late:
            reports = _reports(late.stdout)
            finished = reports[1::2]
            if not finished:
                stuck = [replace(report, problem="hung") for report in reports]
                return Verdict((*found.values(), *stuck), "hung")
            found |= {report.case: report for report in finished}
            continue
        reports = _reports(done.stdout)
        found |= {report.case: report for report in reports}
        if done.returncode == 0:
            return Verdict(tuple(found.values()))
        crash = crash_of(done)
        if crash is None:
            raise Failed(f"the check could not run: {failure_of(done)}")
        problem = f"crashed ({crash})"
        within_a_case = len(reports) % 2 == 1
        if not within_a_case:
            return Verdict(tuple(found.values()), problem)
        found[reports[-1].case] = replace(reports[-1], problem=problem)


def _memo(subject: str) -> files.Memo:
    return files.Memo(folder(), (subject, build.fingerprint()), VERSION)


def _saved(subject: str) -> Verdict | None:
    content = _memo(subject).read()
    try:
        return Verdict(tuple(decoded(content["findings"])), problem=content["problem"], library=content["library"])
    except (KeyError, TypeError, ValueError):
        return None


def known_of_llama_cpp() -> Verdict:
    """An empty one, if it has not been checked yet."""
    return _saved(_LLAMA_CPP) or Verdict()


def of_llama_cpp() -> Verdict:
    verdict = _saved(_LLAMA_CPP)
    if verdict is None:
        runtime.log.info("Checking llama.cpp's CPU kernels (once).")
        verdict = run_check(None)
        _memo(_LLAMA_CPP).write(asdict(verdict))
    return verdict


def _digest(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()


def of_ours(instruction_set: str) -> tuple[Path, Verdict]:
    """Our library, and the verdict on exactly its bytes."""
    folder().mkdir(parents=True, exist_ok=True)
    with FileLock(folder() / "check.lock"):  # two checks at once would spoil each other's times
        library = compiled(instruction_set)
        verdict = _saved(library.name)
        if verdict and verdict.library == _digest(library):
            return library, verdict
        if verdict and library.parent == folder():
            library.unlink()  # it was damaged
            library = compiled(instruction_set)
        theirs = of_llama_cpp()
        if theirs.problem:
            raise Unavailable(f"llama.cpp {theirs.problem} in its own check, so ours cannot be checked")
        runtime.log.info("Checking our CPU kernels (once).")
        verdict = replace(run_check(library, theirs.failures), library=_digest(library))
        _memo(library.name).write(asdict(verdict))
    return library, verdict
