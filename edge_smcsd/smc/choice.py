"""Choose among finished candidates, and know when no further one is needed.

Candidates count in the order in which they were started. The order in which they end would favour short ones.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from . import weights
from .node import Node
from .round import Steps

LEAD = 3  # votes over the runner-up, which settle it. From 3 to 0, the leader is truly the likelier with chance 15/16


class Judgement(NamedTuple):
    """ψ of one text."""

    log_weight: float = 0.0
    graded: bool = False  # it is a number and not a yes, so another text may do better
    doomed: bool = False  # nothing that begins so can pass
    faults: tuple[str, ...] = ()  # why it fails
    ballot: int | None = None  # in a vote, the same for equal answers

    @property
    def passed(self) -> bool:
        return self.log_weight > -math.inf


class Potential(Protocol):
    steers: bool  # it judges unfinished texts too
    votes: bool
    end_tokens: Collection[int]

    def judge(self, nodes: Sequence[Node]) -> Steps[list[Judgement]]:
        """The text up to each of these. It is a finished one if the node is final."""


def _tally(judgements: Sequence[Judgement], shares: Sequence[float]) -> dict[int | None, float]:
    """By ballot, the greatest first, and of equals the earliest."""
    totals: dict[int | None, float] = {}
    for judgement, share in zip(judgements, shares):
        if judgement.passed:
            totals[judgement.ballot] = totals.get(judgement.ballot, 0.0) + share
    return dict(sorted(totals.items(), key=lambda item: -round(item[1], 9)))


class _Lead(NamedTuple):
    ballot: int | None
    votes: float  # over the runner-up


def _lead(judgements: Sequence[Judgement]) -> _Lead:
    tally = _tally(judgements, shares=[1.0] * len(judgements))
    first, second, *_ = *tally.values(), 0.0, 0.0
    return _Lead(ballot=next(iter(tally), None), votes=first - second)


def is_settled(judgements: Sequence[Judgement | None], votes: bool) -> bool:
    """For candidates of equal weight. None stands for one that is unfinished, or not yet started."""
    finished = [judgement for judgement in judgements if judgement]
    unbroken = finished[: judgements.index(None)] if None in judgements else finished
    if not votes:
        return any(judgement.passed for judgement in unbroken)
    overall = _lead(finished)
    if overall.votes > len(judgements) - len(finished):
        return True
    in_order = _lead(unbroken)
    return in_order.votes >= LEAD and in_order.ballot == overall.ballot


def chosen(judgements: Sequence[Judgement], shares: np.ndarray, uniform: float) -> int:
    """The place of the reply among the candidates.

    It is drawn by weight from those with the commonest answer, which without a vote is all that passed. Where none is
    graded, the order is a fair draw already. If none passed, it is the first with the fewest faults.
    """
    places = range(len(judgements))
    tally = _tally(judgements, shares.tolist())
    if not tally:
        return min(places, key=lambda place: len(judgements[place].faults))
    commonest = next(iter(tally))
    among = [place for place in places if judgements[place].passed and judgements[place].ballot == commonest]
    if len({shares.item(place) for place in among}) == 1 and not any(one.graded for one in judgements):
        return among[0]
    with np.errstate(divide="ignore"):
        return among[weights.systematic(np.log(shares[among]), 1, uniform)[0]]
