"""Grow one round's trie best first, within a plan: the draft's steps, and then the rows that are left."""

import itertools

from ..caches.model import BatchShape
from ..smc.round import Round, Steps
from ..smc.state import State
from ..smc.trie import Trie
from .drafting import DraftSteps
from .frontier import Frontier
from .plan import Plan
from .planner import Planner


class Growth:
    def __init__(self, state: State, plan: Plan, planner: Planner) -> None:
        self._state = state
        self._plan = plan
        self._planner = planner
        self._first_position = min(root.position for root in state.particles) + 1
        self._steps: DraftSteps | None = None
        self._tokens = 0.0  # that the round should bring
        self._seconds = 0.0  # that it should take
        self.shape: BatchShape | None = None  # of the target's batch, if one is held

    def grow(self, trie: Trie) -> Steps[None]:
        self._frontier = Frontier(self._state, self._plan, self._planner, trie)
        if self._plan.draft:
            self._steps = DraftSteps(self._state, self._plan, self._planner, self._frontier)
            yield from self._steps.run()
            self._seconds += self._steps.seconds
        self._settle_rows(trie)

    def learn(self, verified: Round) -> None:
        """Each proposer's odds are corrected by the tokens that the first walk took."""
        plain_round = self._plan.seconds.scoring(self._plan.roots)
        self._planner.learn(verified, tokens=self._tokens, time=self._seconds / plain_round)
        odds = self._frontier.odds
        for node in verified.walks[0].end.back_to(self._first_position):
            if node.parent in odds:  # not at the depth limit, where the target drew the last token alone
                odds[node.parent].learn(node.token)
            if self._steps:
                self._steps.learn(node)

    def _gets_a_look(self, reach: float, rows: int, forks: bool) -> bool:
        """Up to the size that is held, any real node is better than filler."""
        plan = self._plan
        is_asked_for = plan.fixed_width if forks else plan.fixed_depth
        return is_asked_for or rows < self._frontier.expected_rows or reach >= plan.next_row(rows)

    def _settle_rows(self, trie: Trie) -> None:
        """The first few by reach that add most tokens beyond their time's worth. Rows may come cheaper in groups."""
        plan = self._plan
        reach = self._frontier.reach
        nodes = list(self._frontier.best_first(self._gets_a_look))
        kept = len(trie.scored)
        kept_tokens = sum(reach[node] for node in trie.scored)
        tokens = list(itertools.accumulate((reach[node] for node in nodes), initial=kept_tokens))
        least = len(nodes) if plan.has_fixed_size else 0
        rows = self._planner.target_rows.choose(kept + least, tokens[least:], plan.scoring, plan.target_detour)
        added = nodes[: rows - kept]
        for node in added:
            trie.score(node)
        self._tokens = tokens[len(added)]
        self._seconds += plan.seconds.scoring(rows)
        if plan.target_detour:
            self.shape = plan.batch_shape(plan.costs.target.padded(rows), branches=len(trie.tips))
