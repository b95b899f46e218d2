"""Intervals and summaries for the reports."""

import math
from collections.abc import Sequence

from ..api.reply import Surprise

Z = 1.96


def ratio_of_sums(numerators: Sequence[float], denominators: Sequence[float]) -> tuple[float, float | None]:
    """The ratio and its standard error, taking each pair, such as a whole reply, as one observation."""
    total, count = sum(denominators), len(denominators)
    if not total:
        return 0.0, None
    ratio = sum(numerators) / total
    spread = sum((top - ratio * bottom) ** 2 for top, bottom in zip(numerators, denominators))
    return ratio, math.sqrt(spread * count / (count - 1)) / total if count > 1 else None


def error_summary(surprises: Sequence[Surprise]) -> dict[str, float | None]:
    tokens = [one.tokens for one in surprises]
    excess, excess_se = ratio_of_sums([one.excess for one in surprises], tokens)
    tail, tail_se = ratio_of_sums([one.in_tail for one in surprises], tokens)
    return {"excess_surprise": excess, "excess_surprise_se": excess_se, "tail_rate": tail, "tail_rate_se": tail_se}


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> tuple[float, float, float]:
    """`second`'s accuracy less `first`'s, with a 95% interval.

    Bonett and Price's adjustment adds one win and one loss, so that a few problems never give a narrow interval.
    """
    count = len(first)
    wins, losses = sum(b and not a for a, b in zip(first, second)), sum(a and not b for a, b in zip(first, second))
    up, down = (wins + 1) / (count + 2), (losses + 1) / (count + 2)
    margin = Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return (wins - losses) / count, max(-1.0, up - down - margin), min(1.0, up - down + margin)


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[max(0, math.ceil(share * len(values)) - 1)] if values else 0.0
