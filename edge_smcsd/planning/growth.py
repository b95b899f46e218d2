"""Grow one round's trie best first, within a plan.

A node's reach is the estimated chance that the reply passes through it, which is the tokens that its row adds. A node
that the draft draws from keeps its row, since no draw is taken back. All other rows are settled last.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..smc.node import Node
from ..smc.round import Round, Steps
from ..smc.state import State
from ..smc.trie import Proposal, Trie
from .acceptance import Acceptance, later_odds, odds_of, typical_later_odds
from .odds import Odds
from .plan import Plan
from .proposer import Offer, Proposer, offers

ONWARD = 1.5  # a step's worth, with the steps that it makes possible, over that of its own draws
SPARE_DRAWS = 0.6  # a draw needs no row, so it is made at this share of a row's price


class Candidate(NamedTuple):
    """A child that may get a row. In a heap the likeliest comes first, and of equals the oldest."""

    negated_reach: float
    age: int
    parent: Node
    token: int

    @property
    def reach(self) -> float:
        return -self.negated_reach


class FirstDraw(NamedTuple):
    token: int
    chance: float  # of being accepted, as it was predicted


class Growth:
    def __init__(self, state: State, plan: Plan, rates: Mapping[Proposer, Acceptance]) -> None:
        self._state = state
        self._plan = plan
        self._rates = rates
        self._first_position = min(root.position for root in state.particles) + 1
        # The last token of a reply comes from the target: drafting it would save nothing.
        self._deepest = min(state.length - 1 + plan.depth, state.last_position - 1)
        self._greedy = state.settings["temperature"] == 0  # take q's likeliest tokens as guesses, and draw none

        live = [node for node in state.particles if not node.final]
        self._reach = {root: live.count(root) / len(state.particles) for root in live}
        self._odds: dict[Node, Odds] = {}
        self._read: dict[Node, None] = {}  # by the draft, in order
        self._first_draws: dict[Node, FirstDraw] = {}
        self.tokens = 0.0  # that the round should bring
        self.seconds = 0.0  # that it should take

    def grow(self, trie: Trie) -> Steps[None]:
        if self._plan.draft:
            yield from self._run_draft(self._plan.draft, trie)
        for node in self._worth_scoring(trie):
            trie.score(node)
        self.tokens = sum(self._reach[node] for node in trie.scored)
        self.seconds += self._plan.costs.scoring(len(trie.scored))

    def learn(self, verified: Round) -> None:
        """Correct each proposer's odds by the tokens that the first walk took."""
        for node in verified.walks[0].end.back_to(self._first_position):
            if node.parent not in self._odds:  # as at the depth limit, where the target drew the last token alone
                continue
            self._odds[node.parent].learn(node.token)
            first = self._first_draws.get(node.parent)
            if first and self._plan.draft:
                self._rates[self._plan.draft].observe(first.chance, accepted=node.token == first.token)

    def _run_draft(self, draft: Proposer, trie: Trie) -> Steps[None]:
        """Step after step, until the next would not repay its time."""
        costs = self._plan.costs
        offered: dict[Node, Offer] = {}
        while True:
            likely = [*trie.scored, *self._best_first(trie, offered)]
            nodes = self._worth_reading(draft, likely, trie)
            if not nodes:
                return
            opening = 0.0 if self._read else costs.opening
            self.seconds += costs.step(len(nodes)) + opening
            self._read |= dict.fromkeys(nodes)
            inner = {node.parent for node in self._read}
            newest_tips = [node for node in reversed(self._read) if node not in inner]
            offered = yield from offers(draft, self._state, newest_tips[: self._plan.branches], nodes)

    def _odds_at(self, node: Node) -> Odds:
        if node not in self._odds:
            self._odds[node] = Odds(self._state, node, self._plan.guessers, self._rates)
        return self._odds[node]

    def _best_first(self, trie: Trie, offered: dict[Node, Offer], settling: bool = False) -> Iterator[Node]:
        """The nodes that may repay a row, by falling reach. The draft's offers are drawn from on the way."""
        plan = self._plan
        tips = set(trie.tips)
        rows = len(trie.scored)
        candidates: list[Candidate] = []
        ages = itertools.count()

        def branch_out(node: Node) -> None:
            if node in offered:
                self._draw(trie, node, offered[node], plan.least_fork(rows))
            if node.position < self._deepest:
                for token, chance in self._odds_at(node).children().items():
                    reach = self._reach[node] * chance
                    candidate = Candidate(negated_reach=-reach, age=next(ages), parent=node, token=token)
                    heapq.heappush(candidates, candidate)

        for node in list(trie.scored):
            branch_out(node)
        while candidates and rows < plan.rows:
            best = heapq.heappop(candidates)
            forks = best.parent not in tips
            if best.reach < plan.least_reach(rows, forks=forks, settling=settling):
                if plan.fixed_depth or plan.fixed_width:
                    continue  # the user's size may still call for a less likely one
                return
            if forks and len(tips) >= plan.branches:
                continue
            child = trie.child(best.parent, best.token)
            if child.final or child in trie.scored:
                continue
            tips.discard(best.parent)
            tips.add(child)
            rows += 1
            self._reach[child] = best.reach
            yield child
            branch_out(child)

    def _draw(self, trie: Trie, node: Node, offer: Offer, price: float) -> None:
        """Draw a node's children. Whether to draw again is settled before each draw, by what it is expected to add."""
        draft = self._plan.draft
        assert draft
        odds = self._odds_at(node)
        scale = self._rates[draft].scale
        proposal = Proposal(tokens=offer.tokens, probs=offer.probs, lenient=draft.lenient)
        left = offer.probs.copy()  # q without the draws so far
        if not self._greedy:
            trie.score(node)
        for rank in range(min(self._plan.branches, int(np.count_nonzero(left)))):
            if rank > 0:
                expected_reach = self._reach[node] * odds.all_refused * odds.chance(scale * later_odds(rank))
                if expected_reach < SPARE_DRAWS * price:
                    return
            place = int(left.argmax()) if self._greedy else trie.draw(node, proposal, left)
            token = int(offer.tokens[place])
            stated = draft.odds(offer.confidence[place]) if rank == 0 else later_odds(rank, left[place] / left.sum())
            left[place] = 0
            chance = odds.add_draw(token, scale * stated)
            if rank == 0:
                self._first_draws[node] = FirstDraw(token, chance)

    def _worth_reading(self, draft: Proposer, nodes: list[Node], trie: Trie) -> list[Node]:
        """Those at which the draft should run next, with the guesses that lead to them, if they repay its step."""
        plan = self._plan
        unread = [
            node
            for node in dict.fromkeys(nodes)
            if node not in self._read and node.position < self._deepest and draft.can_read(node)
        ]
        if plan.fixed_depth:
            return unread

        row_price = plan.least_reach(len(trie.scored))
        wanted: set[Node | None] = set()
        gain = 0.0
        for node in reversed(unread):  # children before their parents
            own_gain = self._gain_of_reading(node, row_price)
            if node in wanted or ONWARD * own_gain > plan.draft_row:
                wanted |= {node, node.parent}
                gain += own_gain
        chosen = [node for node in unread if node in wanted]
        repays = chosen and ONWARD * gain > plan.rate * plan.costs.step(len(chosen))
        return chosen if repays else []

    def _gain_of_reading(self, node: Node, row_price: float) -> float:
        """The tokens that the draft's draws here should add: by a first child that beats the guesses, and a second."""
        plan = self._plan
        reach = self._reach[node]
        guessed = self._odds_at(node).best_guess()
        with_draft = 1 - 1 / (1 + odds_of(plan.acceptance) + guessed / (1 - guessed))
        gain = max(reach * with_draft, row_price) - max(reach * guessed, row_price)
        if plan.branches > 1:
            second_reach = reach * (1 - with_draft) * typical_later_odds(1, plan.acceptance)
            gain += max(0.0, second_reach - row_price)
        return gain

    def _worth_scoring(self, trie: Trie) -> list[Node]:
        """The first few by reach that add most tokens beyond their time's worth. Rows may come cheaper in groups."""
        plan = self._plan
        nodes = list(self._best_first(trie, offered={}, settling=True))
        if plan.fixed_depth or plan.fixed_width:
            return nodes
        added_tokens = itertools.accumulate((self._reach[node] for node in nodes), initial=0.0)
        gains = [
            tokens - plan.rate * plan.costs.scoring(rows)
            for rows, tokens in enumerate(added_tokens, start=len(trie.scored))
        ]
        return nodes[: gains.index(max(gains))]
