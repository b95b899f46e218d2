"""A reply that is chosen among candidates. They share one trie, and so their rows and cells as long as they agree."""

from collections.abc import Iterator
from typing import Any

from ..planning.costs import CHEAP
from ..planning.plan import Plan
from ..smc.round import Grow, Round, Score, Steps, explore
from ..smc.search import Search
from .generation import LEAST_DEPTH, Circumstances, Generation, room_beside

SPECULATING_ROWS = 2  # the fewest with which a particle gains from its proposers


class Searching(Generation):
    def __init__(self, search: Search, *arguments: Any, **options: Any) -> None:
        """The rest are a `Generation`'s."""
        super().__init__(*arguments, **options)
        self.search = search

    def _begin_round(self, plans: Iterator[Plan]) -> Steps[Plan]:
        self.search.start_more(cheap=self._cheap_particles(), most=self.slots)
        roots = self.search.roots[: self.slots]
        # Those for which there is no room give their cells back, and are read again once others have ended.
        while len(roots) > 1 and room_beside(roots, [self.target]) < len(roots) * (LEAST_DEPTH + 1):
            roots.pop()
        self.search.move(roots)
        return super()._begin_round(plans)

    def _cheap_particles(self) -> int:
        rows = self._runner.costs.rows_within(CHEAP) // self._circumstances().replies
        return max(1, rows // SPECULATING_ROWS if self.proposers else rows)

    def _circumstances(self) -> Circumstances:
        usual = super()._circumstances()
        roots = len(self.state.roots)
        return usual._replace(roots=roots, slots=max(1, usual.slots // roots))

    def _fitted(self, plan: Plan) -> Plan:
        return self._within(plan, self._room(plan))

    def _round(self, grow: Grow, score: Score) -> Steps[Round]:
        explored = yield from explore(self.state, grow, score)
        self._teach_proposers(explored)  # first, since other replies' batches run while a check does
        return (yield from self.search.conclude(explored))
