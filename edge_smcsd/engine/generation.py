"""One reply: prefill, then rounds. Statistics, planning, the proposers and the caller all read each round's record."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import numpy as np

from ..caches.model import Row
from ..caches.view import INLINE_PREFILL, CacheView, Request
from ..planning.cost_model import CostModel
from ..planning.growth import Growth
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..planning.proposer import Proposer, offers
from ..smc.node import Node, common_ancestor
from ..smc.round import Round, Steps, draw_independently, smc_round
from ..smc.state import State
from ..smc.trie import Proposal
from .job import Job
from .runner import Runner
from .statistics import Tally

LEAST_DEPTH = 2  # if the caches cannot hold this for every particle, the particles are merged


class Generation(Job):
    def __init__(
        self,
        state: State,
        runner: Runner,
        kinds: Iterable[Callable[[State], Proposer]],
        deliver: Callable[[Round], bool],
        *,
        alone: bool = False,
        checkpoint_positions: Collection[int] = (),
    ) -> None:
        """`deliver` says whether to go on. With `alone` it plans as if it shared no batch."""
        self._runner = runner
        self._deliver = deliver
        self._alone = alone
        self._checkpoint_positions = checkpoint_positions

        method = state.method
        made = [] if method.depth == 0 else [make(state) for make in kinds]
        self.proposers = [proposer for proposer in made if proposer.lenient or method.guarded]
        draft_views = [view for proposer in self.proposers for view in proposer.views]
        super().__init__(state, runner.view(), draft_views, self._steps())
        for proposer in self.proposers:
            proposer.attach(self.target)
        self.planner = Planner(self.proposers, method)
        self.tally = Tally()

    def record(self, request: Request, rows: Sequence[Row], states: np.ndarray | None, seconds: float) -> None:
        super().record(request, rows, states, seconds)
        usage = self.tally.target if request.view is self.target else self.tally.drafts
        usage.add_batch(seconds, is_prefill=request.is_prefill)

    def readmit(self) -> None:
        # Proposers that read along, and checkpoints, need the prompt read in their own strides.
        if self.state.settings["cache"] and self._prompt_stride() is None and self._shares_rows():
            for view in self.views:
                view.resume(common_ancestor(self.state.particles), self._checkpoint_positions)

    def _shares_rows(self) -> bool:
        return all(view.shares_rows for view in self.views)

    def _prompt_stride(self) -> int | None:
        return min((one.prompt_stride for one in self.proposers if one.prompt_stride), default=None)

    def _steps(self) -> Steps[None]:
        yield from self._prefill()
        while True:
            plan = yield from self._begin_round()
            if self.state.method.guarded:
                verified = yield from self._guarded_round(plan)
            else:
                verified = yield from self._unguarded_round(plan)
            self.tally.learn(verified)
            for proposer in self.proposers:
                proposer.learn(verified)
            goes_on = self._deliver(verified)
            if not goes_on or any(node.final for node in verified.committed):
                return

    def _prefill(self) -> Steps[None]:
        tip = self.state.particles[0]
        if self.state.settings["cache"]:
            # The target comes last, since a proposer may need it to read again from an earlier token.
            start = tip
            for view in reversed(self.views):
                start = view.resume(start, self._checkpoint_positions)
        self.tally.start(cached_tokens=self.target.cells)
        self.reading_from = self.target.cells

        stride = self._prompt_stride()
        pauses = tip.since(self.target.cells)[stride:-1:stride] if stride else []
        for stop in (*pauses, tip):
            yield from self.target.prefill(stop)
            for proposer in self.proposers:
                yield from proposer.read_along(stop)
        for view in _draft_views(self._plan()):
            yield from view.prefill(tip)
        self.tally.end_prefill()
        self.reading_from = None

    def _begin_round(self) -> Steps[Plan]:
        """Bring every cache to the particles, and plan."""
        state = self.state
        for view in self.views:
            view.settle(state.roots, refusable=state.method.guarded)
        for proposer in self.proposers:
            yield from proposer.catch_up(state.roots)
        plan = self._fitted(self._plan())
        for view in self.views:
            view.begin_round(state.roots, most_branches=plan.branches)
        return plan

    def _guarded_round(self, plan: Plan) -> Steps[Round]:
        growth = Growth(self.state, plan, self.planner.acceptance)
        verified = yield from smc_round(self.state, growth.grow, self.target.evaluate)
        growth.learn(verified)
        self.planner.learn(verified, tokens=growth.tokens, time=growth.seconds / plan.costs.scoring(1))
        return verified

    def _unguarded_round(self, plan: Plan) -> Steps[Round]:
        grow = partial(draw_independently, self.state, plan.depth, partial(self._proposals, plan.draft))
        return (yield from smc_round(self.state, grow, self.target.evaluate))

    def _proposals(self, draft: Proposer | None, tips: list[Node]) -> Steps[dict[Node, Proposal]]:
        distinct = list(dict.fromkeys(tips))
        # The last token of a reply comes from the target: drafting it would save nothing.
        nodes = [tip for tip in distinct if not tip.final and tip.position + 1 < self.state.last_position]
        if draft is None or not nodes:
            return {}
        offered = yield from offers(draft, self.state, distinct, nodes)
        return {node: Proposal(offer.tokens, offer.probs, lenient=True) for node, offer in offered.items()}

    def _plan(self) -> Plan:
        state = self.state
        if any(proposer.price() is None for proposer in self.proposers):
            self.tally.outrun = True
        # A chain keeps its cells in order, so on a CPU its greedy text is plain decoding's to the last bit.
        greedy_on_cpu = state.settings["temperature"] == 0 and not self._runner.static_shapes
        may_branch = self._shares_rows() and not greedy_on_cpu
        length = state.length
        costs = CostModel(
            target=self._runner.costs,
            context=length,
            replies=1 if self._alone else self.replies,
            constrained=state.constrained,
            replay=0 if self.target.shares_rows else max(0, self.target.unread(state.particles[0]) - 1),
        )
        return self.planner.plan(
            costs,
            slots=self.slots if may_branch else 1,
            produced=length - state.prompt_length,
            remaining=state.last_position + 1 - length,
        )

    def _fitted(self, plan: Plan) -> Plan:
        """Bring the particles to the plan's count, and its depth to what the caches could hold for this reply alone."""
        least_rows = plan.particles * (min(plan.depth, LEAST_DEPTH) + 1)
        if self._room(plan) < least_rows:
            self.state.decide()
        if plan.particles != len(self.state.particles):
            self.state.resample(plan.particles)
        # A head gives logits for the rows that are prefilled inline, too.
        rows = min(plan.rows, self._room(plan), self.target.model.most_outputs - INLINE_PREFILL)
        depth = max(0, min(plan.depth, rows // plan.particles - 1))
        return plan._replace(rows=rows, depth=depth)

    def _room(self, plan: Plan) -> int:
        """The cells that a trie may take, in the fullest of the caches that the round uses."""
        trunk = common_ancestor(self.state.particles).position + 1
        branches = [node for tip in self.state.roots for node in tip.since(trunk)]
        return min(view.room(trunk, branches) for view in (self.target, *_draft_views(plan)))


def _draft_views(plan: Plan) -> Sequence[CacheView]:
    return plan.draft.views if plan.draft else ()
