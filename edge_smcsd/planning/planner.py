"""Sets each round's limits from cost tables and acceptance rates. It reads no clock, so a seed reproduces a reply."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..settings import MOST_ROWS
from ..smc.method import Method
from ..smc.round import Round
from .acceptance import Acceptance
from .cost_model import DEEPEST, CostModel, Shape, best_shape, next_row
from .proposer import Proposer

MOST_BRANCHES = 32
LONGEST_GUESS = 48  # levels
# Guesses, like the cost model's.
LEAST_GAIN = 1.04  # over plain decoding, to allow for the model's optimism
EXPECTED_TOKENS = 64  # a reply is taken to go on for this many tokens more than it has already
SMOOTHING = 0.1
COLLAPSED = 0.7  # a variance of the log weights at which ESS is about N/2


class Plan(NamedTuple):
    particles: int  # that walk the trie, and are weighted
    branches: int  # like the next two, a limit
    depth: int
    rows: int
    fixed_width: bool  # the user's branches are to be used, whether they pay or not
    fixed_depth: bool
    free: list[Proposer]
    costs: CostModel
    rate: float  # tokens a second that extra time must earn
    draft: Proposer | None = None  # the one proposer with a cost that runs in this round
    acceptance: float = 0.0  # of its first draw at a node
    shape: Shape = Shape(1, 0, 1.0, 1.0)  # of a typical trie with it

    @property
    def draft_row(self) -> float:
        """The tokens that one more row in a step must earn."""
        return self.rate * (self.costs.step(4) - self.costs.step(1)) / 3

    def least_reach(self, rows: int, forks: bool = False, last: bool = False) -> float:
        """What earns a node a row after these. Until the `last` are settled, later levels may make better use of it."""
        if self.fixed_depth and not forks:
            return 0.0
        if last:
            return 0.0 if self.fixed_width and forks else self.rate * next_row(self.costs, rows)
        price = max(self.rate * next_row(self.costs, max(rows, self.shape.rows - 1)), self.shape.weakest / 2)
        return max(price, self.shape.refused * forks)

    def least_fork(self, rows: int) -> float:
        return self.shape.refused if self.fixed_width else self.least_reach(rows, forks=True)


class Planner:
    """Plans one reply."""

    def __init__(self, proposers: Iterable[Proposer], method: Method) -> None:
        self.acceptance, self._method = {proposer: Acceptance(proposer.evidence) for proposer in proposers}, method
        self._weight_variance = 0.0
        self._tokens = self._time = 1.0  # of recent rounds; the time is in rounds of plain decoding

    def learn(self, verified: Round, tokens: float, time: float) -> None:
        mean_square = sum(walk.log_weight**2 for walk in verified.walks) / len(verified.walks)
        self._weight_variance += SMOOTHING * (min(mean_square, 10.0) - self._weight_variance)
        self._tokens += SMOOTHING * (tokens - self._tokens)
        self._time += SMOOTHING * (time - self._time)

    def plan(self, costs: CostModel, slots: int, produced: int, remaining: int) -> Plan:
        """Use the draft that saves most time over the rest of the reply, once it has caught up; or none."""
        costs = costs._replace(context=costs.context // 64 * 64)
        particles, depth = self._method.particles, self._method.depth
        prices = {proposer: price for proposer in self.acceptance if (price := proposer.price())}
        free, plain = [proposer for proposer, price in prices.items() if not price.costs], costs.scoring(1)
        branches, rate = particles or min(slots, MOST_BRANCHES), max(LEAST_GAIN, self._tokens / self._time) / plain
        limits = branches, LONGEST_GUESS if depth is None else depth, MOST_ROWS
        best = Plan(particles or 1, *limits, (particles or 1) > 1, bool(depth), free, costs, rate)
        if costs.must_replay and not depth:
            return best._replace(depth=0)
        most = -math.inf if particles or depth else 0.0
        for draft, price in prices.items():
            if price.costs:
                priced = costs._replace(draft=price.costs, skipped=price.skipped, block=price.block)
                acceptance = self.acceptance[draft].mean
                shape = best_shape(priced, round(acceptance * 50) / 50, branches, depth)
                saving = (plain - LEAST_GAIN / shape.rate) * min(remaining, EXPECTED_TOKENS + produced)
                if (saving := saving - priced.catching_up(max(0, price.backlog - DEEPEST))) > most:
                    best = best._replace(costs=priced, rate=max(rate, shape.rate), draft=draft, acceptance=acceptance)
                    best, most = best._replace(shape=shape), saving
        for idle in prices.keys() - {*free, best.draft}:
            self.acceptance[idle].forget_a_little()
        # One walk is fastest. Several are weighted against each other if they are to stay apart, or it errs much.
        weighted = self._method.lag or self._weight_variance > COLLAPSED
        return best._replace(particles=best.shape.particles) if weighted and not particles else best
