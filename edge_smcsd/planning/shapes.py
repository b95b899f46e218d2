"""The fastest trie for a draft that is equally good everywhere. Real tries are planned by it."""

import functools
import heapq
import math
from typing import NamedTuple

from .acceptance import typical_later_odds
from .cost_model import CostModel, prices_of
from .holding import sizes_among

DEEPEST = 16  # levels of a draft
LEAST_REACH = 1e-3
PATIENCE = 2  # levels that may gain nothing before the search ends
ADAPTING = 0.2  # a guess at the share of misses saved by judging a path whole, and by growing where the draft is sure


class Shape(NamedTuple):
    """By default a round of plain decoding."""

    branches: int = 1
    depth: int = 0
    tokens: float = 1.0  # expected in a round: Σ reach
    seconds: float = 1.0
    rows: int = 1
    weakest: float = 0.0  # the reach of its last row
    refused: float = 0.0  # the reach of the best fork that the limit on branches kept out

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class _Draw(NamedTuple):
    """One that may get a row. In a heap the likeliest comes first."""

    negated_reach: float
    level: int
    rank: int  # among its parent's draws
    parent_reach: float

    @property
    def reach(self) -> float:
        return -self.negated_reach


def _chances_by_rank(acceptance: float, branches: int) -> list[float]:
    """For each of a node's draws, the chance that it is the one accepted."""
    chances = [1 - (1 - acceptance) * (1 - ADAPTING * acceptance)]
    all_refused = 1 - acceptance
    for rank in range(1, branches + 1):
        odds = typical_later_odds(rank, acceptance)
        chances.append(all_refused * odds / (1 + odds))
        all_refused -= chances[-1]
    return chances


@functools.lru_cache(maxsize=1024)
def _typical_tries(acceptance: float, branches: int, depth: int, measured: tuple[int, ...]) -> list[Shape]:
    """The best-first trie at each size that a batch may be held to, and at its largest; without its seconds."""
    sizes = sizes_among(measured)
    chances = _chances_by_rank(acceptance, branches)
    draws = [_Draw(negated_reach=-chances[0], level=1, rank=0, parent_reach=1.0)]
    tries: list[Shape] = []
    rows = 1
    tips = 1
    levels = 0
    tokens = 1.0
    weakest = 0.0
    refused = 0.0

    def so_far() -> Shape:
        return Shape(branches=tips, depth=levels, tokens=tokens, rows=rows, weakest=weakest)

    while draws and rows < sizes[-1] and (rows == 1 or draws[0].reach > LEAST_REACH):
        draw = heapq.heappop(draws)
        if draw.rank > 0:
            if tips == branches:
                refused = max(refused, draw.reach)
                continue
            tips += 1
        rows += 1
        weakest = draw.reach
        tokens += weakest
        levels = max(levels, draw.level)
        if rows in sizes:
            tries.append(so_far())
        sibling_reach = draw.parent_reach * chances[draw.rank + 1]
        heapq.heappush(draws, _Draw(-sibling_reach, draw.level, draw.rank + 1, draw.parent_reach))
        if draw.level < depth:
            heapq.heappush(draws, _Draw(-weakest * chances[0], draw.level + 1, 0, weakest))
    return [trie._replace(refused=refused) for trie in (*tries, so_far())]


@functools.lru_cache(maxsize=4096)
def best_shape(costs: CostModel, acceptance: float, branches: int, depth: int | None = None) -> Shape:
    """The trie within these limits that gives most tokens a second."""
    prices = prices_of(costs)
    opening = costs.opening
    depths = [depth] if depth else range(1, costs.block or DEEPEST + 1)
    best = Shape(tokens=0.0)
    for levels in depths:
        before = best
        for trie in _typical_tries(acceptance, branches, levels, costs.target.rows):
            step_rows = math.ceil((trie.rows - trie.branches) / levels)  # the inner nodes of a level
            seconds = opening + levels * prices.step(step_rows) + prices.scoring(trie.rows)
            if trie.tokens / seconds > best.rate:
                best = trie._replace(seconds=seconds)
        if best is before and levels > best.depth + PATIENCE:
            break
    return best
