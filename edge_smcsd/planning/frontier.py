"""The children that a growing trie could give rows to next.

A node's reach is the estimated chance that the reply passes through it, which is the tokens that its row adds.
"""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ..smc.node import Node
from ..smc.state import State
from ..smc.trie import Trie
from .holding import branches_for
from .odds import Odds
from .plan import Plan
from .planner import Planner

NEGLIGIBLE = 0.004  # a reach that would not repay our own time for its row


class Admits(Protocol):
    def __call__(self, reach: float, rows: int, forks: bool) -> bool:
        """Whether a node should have a row after so many others. It `forks` if it would start a branch."""


class Candidate(NamedTuple):
    """A child that may get a row. In a heap the likeliest comes first, and of equals the oldest."""

    negated_reach: float
    age: int
    parent: Node
    token: int


class Frontier:
    """It lasts through all of a round's draft steps, so none of them visits the nodes that have their rows."""

    def __init__(self, state: State, plan: Plan, planner: Planner, trie: Trie) -> None:
        self._state = state
        self._plan = plan
        self._rates = planner.acceptance
        self._held_rows = planner.target_rows.usual if plan.target_detour else 0
        self.expected_rows = max(self._held_rows, plan.shape.rows) if plan.target_detour else 0
        self.trie = trie
        # By node, the deepest position below it. The last token of a reply comes from the target: drafting it would
        # save nothing.
        self._deepest = {root: min(root.position + plan.depth, state.last_position - 1) for root in trie.scored}
        self.reach = {root: state.particles.count(root) / len(state.particles) for root in trie.scored}
        self.odds: dict[Node, Odds] = {}
        self.open_roots = list(trie.scored)  # not yet settled
        self._waiting: dict[tuple[Node, int], Candidate] = {}  # the children of settled nodes
        self._ages = itertools.count()
        self._least_reach = 0.0 if plan.has_fixed_size else NEGLIGIBLE

    def most_branches(self, rows: int) -> int:
        """Of a trie of this size. While a shape is held, no more than that has slots for."""
        plan = self._plan
        if not self._held_rows or plan.fixed_width:
            return plan.branches
        return min(plan.branches, branches_for(max(rows, self._held_rows)))

    def may_grow(self, node: Node) -> bool:
        """Whether its children could have rows."""
        if node not in self._deepest:
            self._deepest[node] = next(self._deepest[step] for step in node.back_to(0) if step in self._deepest)
        return node.position < self._deepest[node]

    def odds_at(self, node: Node) -> Odds:
        if node not in self.odds:
            self.odds[node] = Odds(self._state, node, self._plan.guessers, self._rates)
        return self.odds[node]

    def keep(self, node: Node) -> None:
        """Give a node its row for good. Its parent has one."""
        if node in self.trie.scored:
            self.open_roots.remove(node)
        else:
            assert node.parent
            del self._waiting[node.parent, node.token]
            self.trie.score(node)

    def settle(self, node: Node) -> None:
        """No more is drawn at this kept node, so its children's reaches are final."""
        for candidate in self._candidates(node):
            self._waiting[node, candidate.token] = candidate

    def reach_if_waiting(self, node: Node) -> float | None:
        """None if its parent is not settled."""
        if node in self.open_roots:
            return self.reach[node]
        candidate = self._waiting.get((node.parent, node.token)) if node.parent else None
        return -candidate.negated_reach if candidate else None

    def likelier_siblings(self, node: Node) -> int:
        """How many of them are still without a row."""
        assert node.parent
        chances = self.odds_at(node.parent).children()
        own = chances[node.token]
        return sum(chance > own and (node.parent, token) in self._waiting for token, chance in chances.items())

    def best_first(self, admits: Admits) -> Iterator[Node]:
        """Nodes without rows, by falling reach, and always after their parents. Nothing is kept."""
        strict = not self._plan.has_fixed_size  # a size that the user has fixed may call for a less likely node
        trie = self.trie
        heap = list(self._waiting.values())
        for root in self.open_roots:
            heap += self._candidates(root)
        heapq.heapify(heap)
        tips = set(trie.tips)
        rows = len(trie.scored)
        while heap and rows < self._plan.rows:
            best = heapq.heappop(heap)
            reach = -best.negated_reach
            forks = best.parent not in tips
            if not admits(reach, rows, forks):
                if strict:
                    return
                continue
            if forks and len(tips) >= self.most_branches(rows + 1):
                continue
            child = trie.child(best.parent, best.token)
            if child.final:
                continue
            tips.discard(best.parent)
            tips.add(child)
            rows += 1
            self.reach[child] = reach
            yield child
            if not strict or admits(reach, rows, forks=False):  # no child is likelier, and guessing takes time
                for candidate in self._candidates(child):
                    heapq.heappush(heap, candidate)

    def _candidates(self, node: Node) -> list[Candidate]:
        if not self.may_grow(node):
            return []
        reach = self.reach[node]
        return [
            Candidate(-reach * chance, next(self._ages), node, token)
            for token, chance in self.odds_at(node).children().items()
            if reach * chance >= self._least_reach
        ]
