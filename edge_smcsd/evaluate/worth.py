"""What particles buy: the accuracy of choosing among them, against its seconds.

Candidates that nothing steers are independent samples, so their accuracy comes from one pool of those, put through
the product's own choice. Steered replies are written in full. Seconds always come from real replies.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ..api.reply import Surprise
from ..progress import Progress
from ..smc import choice
from ..smc.choice import Judgement
from ..smc.method import resolve
from ..text.checks.examiner import Examiner, Text
from ..text.expectation import Expectation
from .quality import Arm, Evaluation, Record, Timing
from .statistics import error_summary, paired_difference, ratio_of_sums
from .tasks import Chooser, Problem

GREEDY = Arm("exact", greedy=True)
STEERED = (Arm("exact", chooses="steering", particles=1), Arm("exact", chooses="steering"))
Replies = list[list[Record]]  # for each problem, some that are equally likely


class Way(NamedTuple):
    name: str
    kind: str
    arm: Arm  # as it is timed
    replies: Replies


def replayed(judgements: Sequence[Judgement], votes: bool) -> int:
    """The place of the candidate that a search would take, if these ended in their order."""
    total = len(judgements)
    needed = (n for n in range(1, total) if choice.is_settled([*judgements[:n], *[None] * (total - n)], votes))
    seen = judgements[: next(needed, total)]
    return choice.chosen(seen, shares=np.ones(len(seen)), uniform=0.0)


def _judged(chooser: Chooser, samples: Sequence[Record]) -> list[Judgement]:
    examiner = Examiner(resolve({"vote": chooser.vote}), chooser.complete, Expectation())
    return [examiner.judge(Text(sample["text"], is_finished=True)) for sample in samples]


def _chosen(samples: Sequence[Record], judgements: Sequence[Judgement], count: int, votes: bool) -> list[Record]:
    """Out of `count` samples in a row, from each place in the pool on, so that every sample counts alike."""
    chosen = []
    for first in range(len(samples)):
        places = [(first + step) % len(samples) for step in range(count)]
        chosen.append(samples[places[replayed([judgements[place] for place in places], votes)]])
    return chosen


def _scores(replies: Replies) -> list[float]:
    return [fmean(record["correct"] for record in records) for records in replies]


def _against(baseline: Replies, replies: Replies) -> dict[str, Any]:
    paired = paired_difference(_scores(baseline), _scores(replies))
    return {"difference": paired.difference, "interval": [paired.lowest, paired.highest]}


class Worth:
    def __init__(
        self,
        evaluation: Evaluation,
        problems: Sequence[Problem],
        samples: int,
        modes: Sequence[str],
        progress: Progress,
    ) -> None:
        """It makes whatever replies are not saved yet. The pool's samples take turns in the modes."""
        self._modes = modes
        self._evaluation = evaluation
        self._problems = problems
        self._choosers = [evaluation.task.chooser(problem) for problem in problems]
        pool = [Arm(modes[i % len(modes)], sample=i // len(modes)) for i in range(samples)]
        steered = STEERED if any(chooser.prefix for chooser in self._choosers) else ()
        records = evaluation.records(problems, [GREEDY, *pool, *steered], progress).by_arm
        self._pool: Replies = [list(row) for row in zip(*(records[arm] for arm in pool))]

        self._ways = [
            Way("greedy", "greedy", GREEDY, [[record] for record in records[GREEDY]]),
            Way("one sample", "afterwards", Arm("exact"), self._pool),
            *self._afterwards(samples),
        ]
        for arm in steered:
            name = f"{arm.particles}, steered" if arm.particles else "steered, by default"
            self._ways.append(Way(name, "steering", arm, [[record] for record in records[arm]]))

    def _afterwards(self, samples: int) -> list[Way]:
        judgements = list(map(_judged, self._choosers, self._pool))
        votes = self._choosers[0].vote is not None
        least = 4 if votes else 2  # two votes can only agree or tie
        counts = sorted({samples, *(count for count in (2, 4, 8, 16, 32) if least <= count < samples)})
        return [
            Way(
                name=f"{count}, {'by a vote' if votes else 'checked afterwards'}",
                kind="afterwards",
                arm=Arm("exact", chooses="afterwards", particles=count),
                replies=[_chosen(row, judged, count, votes) for row, judged in zip(self._pool, judgements)],
            )
            for count in counts
        ]

    def report(self, timed: int, progress: Progress) -> dict[str, Any]:
        """So many problems are answered again in each way, by turns, one reply at a time.

        They are spread over the set, since its first ones may be easier, and a search stops sooner on those.
        """
        stride = max(1, len(self._problems) // max(1, timed))
        numbered = list(enumerate(self._problems))[::stride][:timed]
        timings: dict[int, dict[str, Timing]] = {}
        for number, problem in numbered:
            progress(len(timings), len(numbered))
            timings[number] = {way.name: self._evaluation.timed(number, problem, way.arm) for way in self._ways}

        sets = {"all": list(range(len(self._problems)))}
        if breakable := [number for number, chooser in enumerate(self._choosers) if chooser.prefix]:
            sets["a prefix can break"] = breakable
        by_mode = {mode: [row[i :: len(self._modes)] for row in self._pool] for i, mode in enumerate(self._modes)}
        return {
            "task": self._evaluation.task.name,
            "sets": {name: self._table(numbers, timings) for name, numbers in sets.items()},
            "modes": {
                mode: {
                    "correct": sum(one["correct"] for row in replies for one in row),
                    "total": sum(map(len, replies)),
                }
                for mode, replies in by_mode.items()
            },
            "smc_against_exact": _against(by_mode["exact"], by_mode["smc"]) if "smc" in by_mode else None,
        }

    def _table(self, numbers: list[int], timings: dict[int, dict[str, Timing]]) -> dict[str, Any]:
        greedy = self._ways[0]
        timed = [timings[number] for number in numbers if number in timings]
        by_way = {way.name: [way.replies[number] for number in numbers] for way in self._ways}
        rows: dict[str, dict[str, Any]] = {}
        for way in self._ways:
            replies = by_way[way.name]
            records = [record for row in replies for record in row]
            own = [timing[way.name] for timing in timed]
            seconds = ratio_of_sums([one.seconds for one in own], [timing[greedy.name].seconds for timing in timed])
            rows[way.name] = {
                "kind": way.kind,
                "accuracy": fmean(_scores(replies)),
                **_against(by_way[greedy.name], replies),
                "times_greedy": seconds.value if timed else None,
                "times_greedy_se": seconds.standard_error,
                "seconds": fmean(one.seconds for one in own) if timed else None,
                "correct_when_timed": sum(one.correct for one in own),
                "cut_short": fmean(record["finish_reason"] == "length" for record in records),
                # The samples of a problem are one observation.
                **error_summary([_summed(row) for row in replies]),
            }
            if way.kind == "steering" and timed:
                rival = rival_of(rows[way.name]["seconds"], rows)
                rows[way.name]["against_afterwards"] = {"way": rival, **_against(by_way[rival], replies)}
        return {"problems": len(numbers), "timed": len(timed), "ways": rows}


def rival_of(seconds: float, rows: Mapping[str, Mapping[str, Any]]) -> str:
    """The fewest independent samples that take at least as long, or else the most that were drawn."""
    ways = [name for name, row in rows.items() if row["kind"] == "afterwards"]
    return next((name for name in ways if rows[name]["seconds"] >= seconds), ways[-1])


def _summed(records: Sequence[Record]) -> Surprise:
    return Surprise(*map(sum, zip(*(record["surprise"] for record in records))))
