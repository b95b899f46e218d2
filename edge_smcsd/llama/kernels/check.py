"""The child process of the first-use check. It tries each case that is not settled yet, and may crash on any.

Its arguments are the findings so far, and our compiled library. Without that, it checks llama.cpp's kernels.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import buffers, runtime
from .exercises import FORMATS_OF, Exercise, exercises
from .findings import Case, Finding, broken_buffers, decoded, encoded
from .graph import Result
from .plugin import Operation, Plugin

TOLERANCE = 0.03  # kernels round their inputs, often to 8 bits, which costs about a third of this
REPEATS = 10
SLOW_SECONDS = 0.1  # a run this long is timed once
WRONG = "gave wrong results"


def _is_right(found: Result, exercise: Exercise) -> bool:
    expected = exercise.answer()
    return bool(np.linalg.norm(found.values - expected) <= TOLERANCE * np.linalg.norm(expected))


def _llamas_ways(operation: Operation, kind: str, findings: list[Finding]) -> dict[Case, int]:
    """The buffer types that llama.cpp may use for this, best first, less those that have failed."""
    weighted = operation in (Operation.PRODUCTS, Operation.EXPERT_PRODUCTS)
    types = (buffers.special() if weighted else {}) | {buffers.PLAIN: runtime.plain_buffer_type()}
    broken = broken_buffers(findings)
    failed = {finding.case for finding in findings if finding.problem}
    ways = {Case(name, operation, kind): buffer_type for name, buffer_type in types.items() if name not in broken}
    return {case: buffer_type for case, buffer_type in ways.items() if case not in failed}


def _try_llamas(case: Case, buffer_type: int) -> Finding:
    for exercise in exercises(case.operation, case.format):
        found = exercise.run(buffer_type, 2, 1)
        if found and not _is_right(found, exercise):
            return Finding(case, WRONG)
    return Finding(case)


def _try_ours(case: Case, plugin: Plugin, rivals: list[int]) -> Finding:
    """Two threads must give the right result. The race is on one, against the first rival that takes part."""
    gains = []
    for exercise in exercises(case.operation, case.format):
        with plugin.accepting():
            found = exercise.run(plugin.buffer_type, 2, 1)
            repeats = 1 if found and found.seconds > SLOW_SECONDS else REPEATS
            timed = exercise.run(plugin.buffer_type, 1, repeats)
        if not (found and timed and _is_right(found, exercise)):
            return Finding(case, WRONG)
        runs = (exercise.run(rival, 1, repeats) for rival in rivals)
        if theirs := next(filter(None, runs), None):
            gains.append(theirs.seconds / timed.seconds)
    return Finding(case, gains=tuple(gains))


def check(findings: list[Finding], plugin: Plugin | None) -> Iterator[Finding]:
    """Each case is first reported as crashed, and that stands unless a second report follows."""
    settled = {finding.case for finding in findings}
    for operation, kinds in FORMATS_OF.items():
        for kind in kinds:
            ways = _llamas_ways(operation, kind, findings)
            cases = [Case(buffers.OURS, operation, kind)] if plugin else list(ways)
            for case in cases:
                if case in settled:
                    continue
                yield Finding(case, "crashed")
                finding = _try_ours(case, plugin, list(ways.values())) if plugin else _try_llamas(case, ways[case])
                findings.append(finding)
                yield finding


if __name__ == "__main__":
    given = Plugin(Path(sys.argv[2])) if sys.argv[2:] else None
    for reported in check(decoded(json.loads(sys.argv[1])), given):
        print(json.dumps(encoded([reported])), flush=True)
