"""The fastest trie for a draft that is equally good everywhere. Real tries are planned by it."""

import functools
import heapq
from typing import NamedTuple

from .acceptance import typical_later_odds
from .cost_model import CostModel

DEEPEST = 16  # levels of a draft
LEAST_REACH = 1e-3
ALWAYS_TRIED = range(1, 9)  # rows; of larger tries only the measured sizes are priced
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


@functools.lru_cache(maxsize=512)
def _typical_tries(acceptance: float, branches: int, depth: int) -> list[Shape]:
    """The best-first trie after each row that is added to its root. Their seconds are not known yet."""
    chances = _chances_by_rank(acceptance, branches)
    draws: list[_Draw] = []

    def offer(level: int, rank: int, parent_reach: float) -> None:
        reach = parent_reach * chances[rank]
        heapq.heappush(draws, _Draw(negated_reach=-reach, level=level, rank=rank, parent_reach=parent_reach))

    offer(level=1, rank=0, parent_reach=1.0)
    trie = Shape()
    tries: list[Shape] = []
    refused = 0.0
    while draws and (not tries or draws[0].reach > LEAST_REACH):
        draw = heapq.heappop(draws)
        forks = draw.rank > 0
        if forks and trie.branches == branches:
            refused = max(refused, draw.reach)
            continue
        trie = Shape(
            branches=trie.branches + 1 if forks else trie.branches,
            depth=max(trie.depth, draw.level),
            tokens=trie.tokens + draw.reach,
            rows=trie.rows + 1,
            weakest=draw.reach,
        )
        tries.append(trie)
        offer(level=draw.level, rank=draw.rank + 1, parent_reach=draw.parent_reach)
        if draw.level < depth:
            offer(level=draw.level + 1, rank=0, parent_reach=draw.reach)
    return [trie._replace(refused=refused) for trie in tries]


def _seconds(costs: CostModel, trie: Shape, levels: int) -> float:
    """opening + levels · step(inner nodes a level) + scoring(rows)"""
    inner_nodes = trie.rows - trie.branches
    drafting = costs.opening + levels * costs.step(max(1, inner_nodes / levels))
    return drafting + costs.scoring(trie.rows)


@functools.lru_cache(maxsize=4096)
def best_shape(costs: CostModel, acceptance: float, branches: int, depth: int | None = None) -> Shape:
    """The trie within these limits that gives most tokens a second."""
    depths = [depth] if depth else range(1, costs.block or DEEPEST + 1)
    best = Shape(tokens=0.0)
    for levels in depths:
        before = best
        tries = _typical_tries(acceptance, branches, levels)
        sizes = {*ALWAYS_TRIED, *costs.target.rows, tries[-1].rows}
        for trie in tries:
            if trie.rows not in sizes:
                continue
            seconds = _seconds(costs, trie, levels)
            if trie.tokens / seconds > best.rate:
                best = trie._replace(seconds=seconds)
        if best is before and levels > best.depth + PATIENCE:
            break
    return best
