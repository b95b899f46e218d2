"""Sets each round's limits from cost tables and acceptance rates. It reads no clock, so a seed reproduces a reply."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..settings import MOST_ROWS
from ..smc.method import Method
from ..smc.round import Round
from .acceptance import Acceptance
from .cost_model import CostModel, prices_of
from .holding import Holder, sizes_among
from .plan import Plan
from .proposer import Price, Proposer
from .shapes import DEEPEST, Shape, best_shape

MOST_BRANCHES = 32
LONGEST_GUESS = 48  # levels
# Rounded so, most rounds find their best shape already worked out.
CONTEXT_STEP = 256  # tokens
ACCEPTANCE_STEPS = 50
# Guesses that served on SmolLM2.
LEAST_GAIN = 1.04  # over plain decoding, to allow for the model's optimism
EXPECTED_TOKENS = 64  # a reply is taken to go on for this many tokens more than it has already
SMOOTHING = 0.1
DETOUR = 3  # rebuilds: one to leave a shape, one to come back, and one for the graphs that CUDA must record again
COLLAPSED = 0.7  # a variance of the log weights at which ESS is about N/2
MOST_VARIANCE = 10.0  # that one round may add to the average


class Drafting(NamedTuple):
    """What to expect of one draft."""

    draft: Proposer
    costs: CostModel
    acceptance: float
    shape: Shape


class Preview(NamedTuple):
    shape: Shape
    gain: float  # over plain decoding


class Experience:
    """What earlier replies have learnt, for the next to start from. They go on writing to it while they run."""

    def __init__(self) -> None:
        self.acceptance: dict[type, Acceptance] = {}  # by the kind of proposer
        self.target_rows = Holder()
        self.draft_rows = Holder()


class Planner:
    """Plans one reply."""

    def __init__(self, proposers: Iterable[Proposer], method: Method) -> None:
        self.acceptance = {proposer: Acceptance(proposer.prior_draws) for proposer in proposers}
        self.target_rows = Holder()
        self.draft_rows = Holder()
        self._method = method
        self._idle: list[Proposer] = []  # the drafts that the last plan left out
        # Running means over the recent rounds.
        self._weight_variance = 0.0
        self._tokens = 1.0
        self._time = 1.0  # in rounds of plain decoding

    def go_on_from(self, experience: Experience) -> None:
        if not self.acceptance or not self._method.guarded:  # it will learn nothing
            return
        for proposer, rate in self.acceptance.items():
            if earlier := experience.acceptance.get(type(proposer)):
                rate.start_from(earlier)
            experience.acceptance[type(proposer)] = rate
        if not self._is_sized_by_user:
            self.target_rows.start_from(experience.target_rows)
            self.draft_rows.start_from(experience.draft_rows)
            experience.target_rows = self.target_rows
            experience.draft_rows = self.draft_rows

    @property
    def _is_sized_by_user(self) -> bool:
        return bool(self._method.particles or self._method.depth)

    def learn(self, verified: Round, tokens: float, time: float) -> None:
        self.target_rows.learn()
        self.draft_rows.learn()
        for draft in self._idle:
            self.acceptance[draft].forget_a_little()
        mean_square = sum(walk.log_weight**2 for walk in verified.walks) / len(verified.walks)
        self._weight_variance += SMOOTHING * (min(mean_square, MOST_VARIANCE) - self._weight_variance)
        self._tokens += SMOOTHING * (tokens - self._tokens)
        self._time += SMOOTHING * (time - self._time)

    def plan(self, costs: CostModel, slots: int, produced: int, remaining: int, holds_shapes: bool = False) -> Plan:
        """The next rounds of a reply that has `produced` tokens, and may have `remaining` more."""
        costs = costs._replace(context=costs.context // CONTEXT_STEP * CONTEXT_STEP + CONTEXT_STEP // 2)
        prices = self._prices()
        plan = self._without_draft(costs, slots, prices)
        if costs.must_replay and not plan.fixed_depth:
            return plan._replace(depth=0)

        tokens_to_come = min(remaining, EXPECTED_TOKENS + produced)
        chosen = self._choose_draft(costs, prices, plan.branches, tokens_to_come)
        if chosen:
            plan = plan._replace(
                draft=chosen.draft,
                costs=chosen.costs,
                seconds=prices_of(chosen.costs),
                acceptance=chosen.acceptance,
                shape=chosen.shape,
                rate=max(plan.rate, chosen.shape.rate),
            )
        self._idle = [proposer for proposer, price in prices.items() if price.costs and proposer is not plan.draft]

        # One walk is fastest. Several are weighted against each other if they are to stay apart, or it errs much.
        weights_matter = self._method.lag > 0 or self._weight_variance > COLLAPSED
        if weights_matter and self._method.particles is None:
            plan = plan._replace(particles=plan.shape.branches)
        return self._holding(plan) if holds_shapes else plan

    def _holding(self, plan: Plan) -> Plan:
        target = plan.costs.target
        self.target_rows.begin(sizes_among(target.rows), expected=plan.shape.rows)
        plan = plan._replace(target_detour=DETOUR * plan.rate * target.rebuild)
        draft = plan.costs.draft
        if draft and plan.draft and all(view.pads for view in plan.draft.views):
            inner_nodes = plan.shape.rows - plan.shape.branches
            # A round's first step has two rows if the last round ended on a node that the draft had not read.
            self.draft_rows.begin(sizes_among(draft.rows), expected=max(2, inner_nodes // plan.shape.depth))
            plan = plan._replace(draft_detour=DETOUR * plan.rate * draft.rebuild)
        return plan

    def preview(self, costs: CostModel, slots: int, acceptance: float) -> Preview:
        """The typical round once the draft has caught up, if this share of its first draws is accepted."""
        plain = Shape(seconds=costs.scoring(1))
        shapes = [
            self._drafting(draft, price, costs, self._branches(slots), acceptance).shape
            for draft, price in self._prices().items()
            if price.costs
        ]
        paying = [shape for shape in shapes if shape.rate > LEAST_GAIN * plain.rate]
        best = max(paying, key=lambda shape: shape.rate, default=plain)
        return Preview(shape=best, gain=best.rate / plain.rate)

    def _prices(self) -> dict[Proposer, Price]:
        """Of the proposers that the text has not outrun."""
        prices = {proposer: proposer.price() for proposer in self.acceptance}
        return {proposer: price for proposer, price in prices.items() if price is not None}

    def _branches(self, slots: int) -> int:
        return self._method.particles or min(slots, MOST_BRANCHES)

    def _without_draft(self, costs: CostModel, slots: int, prices: Mapping[Proposer, Price]) -> Plan:
        particles = self._method.particles or 1
        depth = self._method.depth
        recent_gain = self._tokens / self._time
        return Plan(
            particles=particles,
            branches=self._branches(slots),
            depth=LONGEST_GUESS if depth is None else depth,
            rows=MOST_ROWS,
            fixed_width=particles > 1,
            fixed_depth=bool(depth),
            guessers=[proposer for proposer, price in prices.items() if price.costs is None],
            costs=costs,
            seconds=prices_of(costs),
            rate=max(LEAST_GAIN, recent_gain) / costs.scoring(1),
        )

    def _choose_draft(
        self, costs: CostModel, prices: Mapping[Proposer, Price], branches: int, tokens_to_come: int
    ) -> Drafting | None:
        """The one that saves most time over the rest of the reply, after the time that it needs to catch up."""
        best = None
        best_saving = -math.inf if self._is_sized_by_user else 0.0  # then one runs even at a loss
        for draft, price in prices.items():
            if price.costs is None:
                continue
            drafting = self._drafting(draft, price, costs, branches, self.acceptance[draft].mean)
            saved_a_token = costs.scoring(1) - LEAST_GAIN / drafting.shape.rate
            # A draft that runs is always up to one round behind.
            catching_up = drafting.costs.catching_up(max(0, price.backlog - DEEPEST))
            saving = saved_a_token * tokens_to_come - catching_up
            if saving > best_saving:
                best = drafting
                best_saving = saving
        return best

    def _drafting(self, draft: Proposer, price: Price, costs: CostModel, branches: int, acceptance: float) -> Drafting:
        priced = costs._replace(draft=price.costs, skipped=price.skipped, block=price.block)
        rounded = round(acceptance * ACCEPTANCE_STEPS) / ACCEPTANCE_STEPS
        shape = best_shape(priced, rounded, branches, self._method.depth)
        return Drafting(draft=draft, costs=priced, acceptance=acceptance, shape=shape)
