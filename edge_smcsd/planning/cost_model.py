"""The tokens and seconds to expect of a trie."""

import functools
import heapq
from typing import NamedTuple

from .acceptance import typical_later_odds
from .costs import Costs

DEEPEST = 16  # levels of a draft
LOOK_AHEAD = 4  # rows
LEAST_REACH = 1e-3
# Guesses that served on SmolLM2.
ADAPTING = 0.2  # the share of misses that is saved by judging a path whole, and by growing where the draft is sure
STEP_SECONDS = 3e-4  # our own work for a level of the trie
ROW_SECONDS = 1.5e-4  # and for a row
GRAMMAR_SECONDS = 3e-4  # a node's mask
REPLAY = 0.2  # of a batch: what is lost, on average, to the round in which a recurrent model reads tokens again


class CostModel(NamedTuple):
    """All that one reply's round costs by, beside its trie."""

    target: Costs
    context: int = 0
    replies: int = 1  # in the same batches
    constrained: bool = False
    replay: int = 0  # tokens that a recurrent target must read again
    draft: Costs | None = None
    skipped: int = 0  # tokens of the context that the draft does not see
    block: int = 0  # the rows of a draft that proposes for all levels in one step

    def scoring(self, rows: float) -> float:
        own = ROW_SECONDS + self.constrained * GRAMMAR_SECONDS
        return self.target.batch(rows + self.replay, self.context, self.replies) + rows * own + self._going_back(rows)

    def _going_back(self, rows: float) -> float:
        target = self.target
        if not target.checkpoint or rows <= max(1, target.rollback + 1 - self.replay):
            return 0.0
        return target.checkpoint + min(REPLAY * target.batch(1), target.batch(6) - target.batch(3))

    @property
    def must_replay(self) -> bool:
        """Whether to read those tokens in a plain round. Otherwise they ride along until none is refused."""
        target, dear = self.target, self.target.batch(3 + self.replay) > (1 + REPLAY) * self.target.batch(3)
        return bool(self.replay and (target.rollback or dear))

    def _drafting(self, rows: float) -> float:
        return self.draft.batch(rows, max(0, self.context - self.skipped), self.replies) if self.draft else 0.0

    def step(self, rows: float) -> float:
        return STEP_SECONDS + (0.0 if self.block else self._drafting(rows))

    @property
    def opening(self) -> float:
        """What the draft costs once a round."""
        return self._drafting(self.block) if self.block else 0.0

    def catching_up(self, tokens: int) -> float:
        """A prefilled row attends to half the context on average, at about half of a drafted row's cost."""
        seen = max(0, self.context - self.skipped)
        return tokens * (self.draft.prompt_row + seen * self.draft.attention / 4) if self.draft else 0.0


@functools.lru_cache(maxsize=4096)
def next_row(costs: CostModel, rows: int) -> float:
    """The seconds that one more row costs, at the best price for the next few."""
    return min((costs.scoring(rows + more) - costs.scoring(rows)) / more for more in range(1, LOOK_AHEAD + 1))


class Shape(NamedTuple):
    particles: int  # branches
    depth: int
    tokens: float  # expected in a round
    seconds: float
    rows: int = 1
    weakest: float = 0.0  # the reach of its last row
    refused: float = 0.0  # the reach of the best fork that the limit on branches kept out

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


@functools.lru_cache(maxsize=512)
def _typical_tries(acceptance: float, branches: int, depth: int) -> list[Shape]:
    """Row by row, the best-first trie of a draft that is equally good everywhere. tokens = Σ reach."""
    shares, left = [1 - (1 - acceptance) * (1 - ADAPTING * acceptance)], 1 - acceptance
    for rank in range(1, branches + 1):
        odds = typical_later_odds(rank, acceptance)
        shares.append(left * odds / (1 + odds))
        left -= shares[-1]
    tries, refused, heap = [Shape(1, 0, 1.0, 0.0)], 0.0, [(-shares[0], 1, 0, 1.0)]
    while heap and (len(tries) == 1 or -heap[0][0] > LEAST_REACH):
        (loss, level, rank, above), last = heapq.heappop(heap), tries[-1]
        if rank and last.particles == branches:
            refused = max(refused, -loss)
            continue
        tries.append(
            Shape(last.particles + bool(rank), max(last.depth, level), last.tokens - loss, 0.0, len(tries) + 1, -loss)
        )
        heapq.heappush(heap, (-above * shares[rank + 1], level, rank + 1, above))
        if level < depth:
            heapq.heappush(heap, (loss * shares[0], level + 1, 0, -loss))
    return [shape._replace(refused=refused) for shape in tries[1:]]


@functools.lru_cache(maxsize=4096)
def best_shape(costs: CostModel, acceptance: float, branches: int, depth: int | None = None) -> Shape:
    """The fastest trie of these limits: seconds = opening + depth·step(inner nodes a level) + scoring(rows)."""
    best = Shape(1, 0, 0.0, 1.0)
    for levels in [depth] if depth else range(1, costs.block or DEEPEST + 1):
        tries, before = _typical_tries(acceptance, branches, levels), best
        sizes = {*range(1, 9), *costs.target.rows, len(tries) + 1}
        for shape in (shape for shape in tries if shape.rows in sizes):
            drafting = costs.opening + levels * costs.step(max(1, (shape.rows - shape.particles) / levels))
            seconds = drafting + costs.scoring(shape.rows)
            if shape.tokens / seconds > best.rate:
                best = shape._replace(seconds=seconds)
        if best is before and levels > best.depth + LOOK_AHEAD // 2:
            break
    return best
