"""One reply: prefill, then rounds. Statistics, planning, the proposers and the caller all read each round's record."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

from ..caches.head import HeadView
from ..caches.view import RIDE_ALONG
from ..planning.cost_model import CostModel
from ..planning.growth import Growth
from ..planning.planner import Plan, Planner
from ..planning.proposer import Proposer, offers
from ..smc.node import Node, common_ancestor
from ..smc.round import Round, Steps, draw_independently, smc_round
from ..smc.state import State
from ..smc.trie import Proposal
from .job import Job
from .runner import Runner
from .statistics import Tally

FOLLOWING = 128  # tokens that a head may fall behind, with their hidden states kept for it


class Generation(Job):
    def __init__(
        self,
        state: State,
        runner: Runner,
        kinds: Iterable[Callable[[State], Proposer]],
        deliver: Callable[[Round], bool],
        alone: bool = False,
        landmarks: Collection[int] = (),
    ) -> None:
        """`deliver` says whether to go on. With `alone` it plans as if it shared no batch."""
        method, self._runner, self._deliver, self._alone = state.method, runner, deliver, alone
        made = [make(state) for make in kinds if method.depth != 0]
        self.proposers = [proposer for proposer in made if proposer.lenient or method.guarded]
        super().__init__(state, runner.view(), (view for one in self.proposers for view in one.views), self._steps())
        self.planner = Planner(self.proposers, method)
        self.tally = Tally(self.target, self.views[1:])
        self._heads, self._landmarks = [view for view in self.views if isinstance(view, HeadView)], landmarks
        for head in self._heads:
            head.follow(self.target)

    def _steps(self) -> Steps[None]:
        yield from self._prefill()
        while True:
            roots = list(dict.fromkeys(self.state.particles))
            for view in self.views:
                view.settle(roots, self.state.method.guarded)
            for head in self._heads:
                yield from head.catch_up(roots, FOLLOWING)
            plan, state = self._fitted(self._plan()), self.state
            for view in self.views:
                view.most_slots = plan.branches
                view.place(list(dict.fromkeys(state.particles)))
            if state.method.guarded:
                growth = Growth(state, plan, self.planner.acceptance)
                verified = yield from smc_round(state, growth.grow, self.target.evaluate)
                growth.learn(verified)
                self.planner.learn(verified, growth.tokens, growth.seconds / plan.costs.scoring(1))
            else:
                grow = partial(draw_independently, state, plan.depth, partial(self._unguarded, plan.draft))
                verified = yield from smc_round(state, grow, self.target.evaluate)
            for learn in (self.tally.learn, *(proposer.learn for proposer in self.proposers)):
                learn(verified)
            if not self._deliver(verified) or any(node.final for node in verified.committed):
                return

    def _unguarded(self, draft: Proposer | None, tips: list[Node]) -> Steps[dict[Node, Proposal]]:
        # The last token of a reply comes from the target: drafting it would save nothing.
        nodes = {tip: None for tip in tips if not tip.final and tip.position + 1 < self.state.last_position}
        found = (yield from offers(draft, self.state, list(dict.fromkeys(tips)), nodes)) if draft and nodes else {}
        return {node: Proposal(offer.tokens, offer.probs, True) for node, offer in found.items()}

    def _prefill(self) -> Steps[None]:
        tip = start = self.state.particles[0]
        for view in reversed(self.views) if self.state.settings["cache"] else ():
            start, view.landmarks = view.resume(start), self._landmarks
        self.tally.start()
        self.reading_from = self.target.cells
        # A head reads along, so that a long prompt's hidden states are never all held.
        strides = tip.since(self.target.cells)[FOLLOWING:-1:FOLLOWING] if self._heads else []
        for stop in (*strides, tip):
            yield from self.target.prefill(stop)
            for head in self._heads:
                yield from head.catch_up([stop], 0)
                head.settle([stop], False)
        for view in draft.views if (draft := self._plan().draft) else ():
            yield from view.prefill(tip)
        self.tally.end_prefill()
        self.reading_from = None

    def readmit(self) -> None:
        # Heads and checkpoints need the prompt read in their own strides.
        if self.state.settings["cache"] and not self._heads and all(view.shares_rows for view in self.views):
            for view in self.views:
                view.resume(common_ancestor(self.state.particles))

    def _plan(self) -> Plan:
        state, length = self.state, self.state.length
        self.tally.outrun |= not all(proposer.price() for proposer in self.proposers)
        # A chain keeps its cells in order, so on a CPU its greedy text is plain decoding's to the last bit.
        branches = state.settings["temperature"] or self._runner.static_shapes
        slots = self.slots if branches and all(view.shares_rows for view in self.views) else 1
        replay = 0 if self.target.shares_rows else max(0, self.target.unread(state.particles[0]) - 1)
        costs = CostModel(self._runner.costs, length, 1 if self._alone else self.replies, state.constrained, replay)
        return self.planner.plan(costs, slots, length - state.prompt_length, state.last_position + 1 - length)

    def _fitted(self, plan: Plan) -> Plan:
        """Bring the particles to the plan's count, and its depth to what the caches could hold for this reply alone."""
        if self._room(plan) < plan.particles * (min(plan.depth, 2) + 1):
            self.state.decide()
        if plan.particles != len(self.state.particles):
            self.state.resample(plan.particles)
        # A head gives logits for the rows that ride along, too.
        rows = min(plan.rows, self._room(plan), self.target.model.most_outputs - RIDE_ALONG)
        return plan._replace(rows=rows, depth=max(0, min(plan.depth, rows // plan.particles - 1)))

    def _room(self, plan: Plan) -> int:
        trunk = common_ancestor(self.state.particles).position + 1
        branches = [node for tip in set(self.state.particles) for node in tip.since(trunk)]
        views = [self.target, *(plan.draft.views if plan.draft else ())]
        return min(view.room(trunk, branches) for view in views)
