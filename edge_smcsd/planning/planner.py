"""Sets each round's limits from cost tables and acceptance rates. It reads no clock, so a seed reproduces a reply."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..smc.round import Round
from .acceptance import Acceptance
from .cost_model import DEEPEST, CostModel, Shape, best_depth
from .proposer import Proposer

WIDTHS = (1, 2, 4, 8, 16)
# Guesses, like the cost model's.
LEAST_GAIN = 1.04  # over plain decoding, to allow for the model's optimism
WIDER_GAIN = 1.03  # what each doubling of the particles must win
COLLAPSE_PRICE = 0.1  # the share of speed given up for more particles when the weights collapse wholly
EXPECTED_TOKENS = 64  # a reply is taken to go on for this many tokens more than it has already


class Plan(NamedTuple):
    particles: int
    depth: int
    free: list[Proposer]
    draft: Proposer | None  # the one proposer with a cost that runs in this round
    costs: CostModel
    acceptance: float  # at a level that is not drawn yet
    rate: float  # tokens a second that extra time must earn; at 0 everything pays


class Planner:
    """Plans one reply. `particles` and `depth` are the user's, if given."""

    def __init__(self, proposers: Iterable[Proposer], particles: int | None = None, depth: int | None = None) -> None:
        self.acceptance = {proposer: Acceptance(proposer.log_odds) for proposer in proposers}
        self._particles, self._depth, self.weight_variance = particles, depth, 0.0

    def learn(self, verified: Round) -> None:
        mean_square = sum(walk.log_weight**2 for walk in verified.walks) / len(verified.walks)
        self.weight_variance += 0.2 * (min(mean_square, 10.0) - self.weight_variance)

    def shape(self, costs: CostModel, acceptance: float, slots: int = WIDTHS[-1]) -> Shape:
        """The best trie that uses the draft."""
        widths = [self._particles] if self._particles else [width for width in WIDTHS if width <= slots]
        shapes = [best_depth(costs, round(acceptance * 50) / 50, width, self._depth) for width in widths]
        fastest = max(shapes, key=lambda shape: shape.rate / WIDER_GAIN ** math.log2(shape.particles))
        # exp(-variance) is about ESS / N, and is known even with one particle.
        collapse = 1 - math.exp(-self.weight_variance)
        affordable = fastest.rate * (1 - COLLAPSE_PRICE * collapse)
        return max(shape for shape in shapes if shape.rate >= affordable) if collapse > 0.5 else fastest

    def plan(self, costs: CostModel, slots: int, produced: int, remaining: int) -> Plan:
        """Use the draft that saves most time over the rest of the reply, once it has caught up; or none."""
        costs = costs._replace(context=costs.context // 32 * 32)
        prices = {proposer: price for proposer in self.acceptance if (price := proposer.price())}
        free, plain = [proposer for proposer, price in prices.items() if not price.costs], costs.scoring(1)
        depth = DEEPEST if self._depth is None else self._depth
        best = Plan(self._particles or 1, depth, free, None, costs, 0.5, LEAST_GAIN / plain)
        most = -math.inf if self._particles or self._depth else 0.0
        for draft, price in prices.items():
            if price.costs:
                priced = costs._replace(draft=price.costs, skipped=price.skipped)
                acceptance = self.acceptance[draft].mean
                shape = self.shape(priced, acceptance, slots)
                saving = (plain - LEAST_GAIN / shape.rate) * min(remaining, EXPECTED_TOKENS + produced)
                if (saving := saving - priced.catching_up(max(0, price.backlog - DEEPEST))) > most:
                    best, most = Plan(shape.particles, depth, free, draft, priced, acceptance, shape.rate), saving
        for estimate in () if best.draft else self.acceptance.values():
            estimate.forget_a_little()
        return best._replace(rate=0.0) if self._depth else best
