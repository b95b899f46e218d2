"""One reply: prefill, then rounds. Statistics, planning, the proposers and the caller all read each round's record."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..caches.model import Row
from ..caches.spans import Media, goes_on
from ..caches.view import INLINE_PREFILL, CacheView, Request
from ..planning.cost_model import CostModel
from ..planning.costs import HostCosts
from ..planning.growth import Growth
from ..planning.plan import Plan
from ..planning.planner import Experience, Planner
from ..planning.proposer import Proposer, offers
from ..smc.node import Node, common_ancestor
from ..smc.round import Grow, Logits, Round, Score, Steps, draw_independently, smc_round
from ..smc.state import State
from ..smc.trie import Proposal
from .job import Job
from .runner import Runner
from .statistics import Tally

LEAST_DEPTH = 2  # if the caches cannot hold this for every particle, the particles are merged
PLANNED_ROUNDS = 6  # that one plan serves, unless the reply's company or its room changes


class Circumstances(NamedTuple):
    replies: int
    slots: int
    replay: int
    roots: int = 1  # of a search, each of which is planned for as a reply is


class Generation(Job):
    def __init__(
        self,
        state: State,
        runner: Runner,
        kinds: Iterable[Callable[[State], Proposer]],
        deliver: Callable[[Round], bool],
        *,
        host: HostCosts,
        experience: Experience | None = None,
        alone: bool = False,
        checkpoint_positions: Collection[int] = (),
        media: Media | None = None,
    ) -> None:
        """`deliver` says whether to go on. With `alone` it plans as if it shared no batch."""
        self._runner = runner
        self._deliver = deliver
        self._host = host
        self._experience = experience
        self._alone = alone
        self._checkpoint_positions = checkpoint_positions

        method = state.method
        made = [] if method.depth == 0 else [make(state) for make in kinds]
        self.proposers = [proposer for proposer in made if proposer.lenient or method.guarded]
        draft_views = [view for proposer in self.proposers for view in proposer.views]
        super().__init__(state, runner.view(), draft_views, self._steps(), media)
        for proposer in self.proposers:
            proposer.attach(self.target)
        self.planner = Planner(self.proposers, method)
        self.tally = Tally(self.target.media.rows, self.viewer)
        self._shares_rows = all(view.shares_rows for view in self.views)
        # What is left to do about the last round.
        self._chores: deque[Callable[[], None]] = deque()
        self._chores_on_logits: deque[Callable[[], None]] = deque()
        self._goes_on = True

    def record(self, request: Request, rows: Sequence[Row], states: np.ndarray | None, seconds: float) -> None:
        super().record(request, rows, states, seconds)
        usage = self.tally.target if request.view is self.target else self.tally.drafts
        usage.add_batch(seconds, is_prefill=request.is_prefill)

    def finish_with_logits(self) -> None:
        while self._chores_on_logits:
            self._chores_on_logits.popleft()()

    def do_chores(self) -> None:
        self.finish_with_logits()
        while self._chores:
            self._chores.popleft()()

    def _report(self, verified: Round) -> None:
        if self._goes_on:  # or else the round before has ended the reply, while this one was under way
            self.tally.learn(verified)
            self._goes_on = self._deliver(verified)

    def readmit(self) -> None:
        # Proposers that read along, and checkpoints, need the prompt read in their own strides.
        if self.state.settings["cache"] and self._prompt_stride() is None and self._shares_rows:
            for view in self.views:
                view.resume(common_ancestor(self.state.particles), self._checkpoint_positions)

    def _prompt_stride(self) -> int | None:
        return min((one.prompt_stride for one in self.proposers if one.prompt_stride), default=None)

    def _steps(self) -> Steps[None]:
        if self._experience:  # not before, since it may have waited for other replies
            self.planner.go_on_from(self._experience)
        yield from self._prefill()
        plans = self._plans()
        while self._goes_on:
            plan = yield from self._begin_round(plans)
            method = self.state.method
            grows_by_reach = method.guarded and method.depth != 0
            verified = yield from self._planned_round(plan) if grows_by_reach else self._unplanned_round(plan)
            self._chores.append(partial(self._report, verified))
            is_last = any(node.final for node in verified.committed)
            # A CPU leaves no time while its batch runs, so there the text would only come later.
            if is_last or not self._runner.on_gpu:
                self.do_chores()
            if is_last:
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
        pauses = [node for node in pauses if node.parent and not goes_on(node.parent.token)]
        for stop in (*pauses, tip):
            yield from self.target.prefill(stop)
            for proposer in self.proposers:
                yield from proposer.read_along(stop)
        for view in _draft_views(self._plan(self._circumstances())):
            yield from view.prefill(tip)
        self.tally.end_prefill()
        self.reading_from = None

    def _begin_round(self, plans: Iterator[Plan]) -> Steps[Plan]:
        """Bring every cache to the particles, and plan."""
        state = self.state
        roots = state.roots
        for view in self.views:
            view.settle(roots, refusable=state.method.guarded)
        for proposer in self.proposers:
            yield from proposer.catch_up(roots)
        plan = self._fitted(next(plans))
        for view in self.views:
            view.begin_round(state.roots, most_branches=plan.branches)
        return plan

    def _round(self, grow: Grow, score: Score) -> Steps[Round]:
        verified = yield from smc_round(self.state, grow, score)
        self._teach_proposers(verified)
        return verified

    def _teach_proposers(self, verified: Round) -> None:
        self._chores_on_logits.extend(partial(proposer.learn, verified) for proposer in self.proposers)

    def _planned_round(self, plan: Plan) -> Steps[Round]:
        growth = Growth(self.state, plan, self.planner)

        def score(tips: Sequence[Node], nodes: Collection[Node]) -> Steps[Logits]:
            self.target.expect(growth.shape)
            return self.target.evaluate(tips, nodes)

        verified = yield from self._round(growth.grow, score)
        self._chores.append(partial(growth.learn, verified))
        return verified

    def _unplanned_round(self, plan: Plan) -> Steps[Round]:
        """Each particle draws for itself down to the plan's depth, which in plain decoding is 0."""
        grow = partial(draw_independently, self.state, plan.depth, partial(self._proposals, plan.draft))
        return (yield from self._round(grow, self.target.evaluate))

    def _proposals(self, draft: Proposer | None, tips: list[Node]) -> Steps[dict[Node, Proposal]]:
        distinct = list(dict.fromkeys(tips))
        # The last token of a reply comes from the target: drafting it would save nothing.
        nodes = [tip for tip in distinct if not tip.final and tip.position + 1 < self.state.last_position]
        if draft is None or not nodes:
            return {}
        offered = yield from offers(draft, self.state, distinct, nodes)
        return {node: Proposal(offer.tokens, offer.probs, lenient=True) for node, offer in offered.items()}

    def _circumstances(self) -> Circumstances:
        # A chain keeps its cells in order, so on a CPU its greedy text is plain decoding's to the last bit.
        greedy_on_cpu = self.state.settings["temperature"] == 0 and not self._runner.on_gpu
        return Circumstances(
            replies=1 if self._alone else self.replies,
            slots=self.slots if self._shares_rows and not greedy_on_cpu else 1,
            replay=0 if self.target.shares_rows else max(0, self.target.unread(self.state.particles[0]) - 1),
        )

    def _plans(self) -> Iterator[Plan]:
        """One for each round. Only a guarded reply does well with a stale one, since its trie adapts by itself."""
        while True:
            circumstances = self._circumstances()
            plan = self._plan(circumstances)
            for _ in range(PLANNED_ROUNDS if self.state.method.guarded else 1):
                yield plan
                if self._circumstances() != circumstances:
                    break

    def _plan(self, circumstances: Circumstances) -> Plan:
        state = self.state
        if any(proposer.price() is None for proposer in self.proposers):
            self.tally.outrun = True
        length = state.length
        sharers = circumstances.replies * circumstances.roots
        costs = CostModel(
            target=self._runner.costs,
            context=length,
            replies=sharers,
            constrained=state.constrained,
            replay=circumstances.replay,
            host=self._host,
        )
        plan = self.planner.plan(
            costs,
            slots=circumstances.slots,
            produced=length - state.prompt_length,
            remaining=state.last_position + 1 - length,
            holds_shapes=sharers == 1 and self.target.pads and state.method.guarded,
        )
        return plan.for_roots(circumstances.roots)

    def _fitted(self, plan: Plan) -> Plan:
        """Bring the particles to the plan's count, and its depth to what the caches could hold for this reply alone."""
        state = self.state
        room = self._room(plan)
        if room < plan.particles * (min(plan.depth, LEAST_DEPTH) + 1):
            state.decide()
            room = self._room(plan)
        if plan.particles != len(state.particles):
            state.resample(plan.particles)
            room = self._room(plan)
        return self._within(plan, room)

    def _within(self, plan: Plan, room: int) -> Plan:
        # A head gives logits for the rows that are prefilled inline, too.
        rows = min(plan.rows, room, self.target.model.most_outputs - INLINE_PREFILL)
        depth = max(0, min(plan.depth, rows // plan.particles - 1))
        return plan if (rows, depth) == (plan.rows, plan.depth) else plan._replace(rows=rows, depth=depth)

    def _room(self, plan: Plan) -> int:
        """The cells that a trie may take, in the fullest of the caches that the round uses."""
        return room_beside(self.state.roots, (self.target, *_draft_views(plan)))


def room_beside(roots: Sequence[Node], views: Iterable[CacheView]) -> int:
    trunk = common_ancestor(roots).position + 1
    branches = [node for tip in roots for node in tip.since(trunk)]
    return min(view.room(trunk, branches) for view in views)


def _draft_views(plan: Plan) -> Sequence[CacheView]:
    return plan.draft.views if plan.draft else ()
