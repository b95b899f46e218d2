"""Intervals and summaries for the reports."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..api.reply import Surprise

Z = 1.96  # standard errors to either side of a 95% interval


class Ratio(NamedTuple):
    value: float
    standard_error: float | None


class Difference(NamedTuple):
    difference: float
    # Of its 95% interval.
    lowest: float
    highest: float


def ratio_of_sums(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """Each pair, such as a whole reply, is one observation."""
    total = sum(denominators)
    if not total:
        return Ratio(0.0, standard_error=None)
    ratio = sum(numerators) / total
    count = len(denominators)
    if count == 1:
        return Ratio(ratio, standard_error=None)
    spread = sum((top - ratio * bottom) ** 2 for top, bottom in zip(numerators, denominators))
    return Ratio(ratio, standard_error=math.sqrt(spread * count / (count - 1)) / total)


def error_summary(surprises: Sequence[Surprise]) -> dict[str, float | None]:
    tokens = [one.tokens for one in surprises]
    excess = ratio_of_sums([one.excess for one in surprises], tokens)
    tail = ratio_of_sums([one.in_tail for one in surprises], tokens)
    return {
        "excess_surprise": excess.value,
        "excess_surprise_se": excess.standard_error,
        "tail_rate": tail.value,
        "tail_rate_se": tail.standard_error,
    }


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """`second`'s accuracy less `first`'s. Each has, for each problem, the share of its replies that are right.

    Bonett and Price's adjustment adds one win and one loss, so that a few problems never give a narrow interval.
    """
    differences = [after - before for before, after in zip(first, second)]
    padded = [*differences, 1.0, -1.0]
    centre = sum(padded) / len(padded)
    margin = Z * math.sqrt(sum((one - centre) ** 2 for one in padded)) / len(padded)
    mean = sum(differences) / len(differences)
    return Difference(mean, lowest=max(-1.0, centre - margin), highest=min(1.0, centre + margin))


def percentile(values: Sequence[float], share: float) -> float:
    """By the nearest rank."""
    if not values:
        return 0.0
    rank = max(1, math.ceil(share * len(values)))
    return sorted(values)[rank - 1]
