"""Grow one round's trie best first, within a plan.

A node's reach is the estimated chance that the reply passes through it, which is the tokens that its row adds. A node
that the draft draws from keeps its row, since no draw is taken back. All other rows are settled last.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from ..smc.node import Node
from ..smc.round import Round, Steps
from ..smc.state import State
from ..smc.trie import Proposal, Trie
from .acceptance import Acceptance, later_odds, odds_of, typical_later_odds
from .odds import Odds
from .planner import Plan
from .proposer import Offer, Proposer, offers

ONWARD = 1.5  # a step's worth, with the steps that it makes possible, over that of its own draws
SPARE_DRAWS = 0.6  # a draw needs no row, so it is made at this share of a row's price


class Growth:
    def __init__(self, state: State, plan: Plan, rates: Mapping[Proposer, Acceptance]) -> None:
        self._state, self._plan, self._rates = state, plan, rates
        live = [node for node in state.particles if not node.final]
        self._reach = {root: live.count(root) / len(state.particles) for root in live}
        self._first_position = min(root.position for root in state.particles) + 1
        # The last token of a reply comes from the target: drafting it would save nothing.
        self._deepest = min(state.length - 1 + plan.depth, state.last_position - 1)
        self._likeliest = not state.settings["temperature"]  # take q's likeliest tokens as guesses, and draw none
        self._odds: dict[Node, Odds] = {}
        self._read: dict[Node, None] = {}  # by the draft
        self._first: dict[Node, tuple[int, float]] = {}  # its first token there, and that one's predicted chance
        self.tokens = self.seconds = 0.0  # what the round should bring, and cost

    def grow(self, trie: Trie) -> Steps[None]:
        plan, offered = self._plan, dict[Node, Offer]()
        while plan.draft and (nodes := self._worth_reading([*trie.scored, *self._best_first(trie, offered)], trie)):
            self.seconds += plan.costs.step(len(nodes)) + (0.0 if self._read else plan.costs.opening)
            self._read |= dict.fromkeys(nodes)
            inner = {node.parent for node in self._read}
            tips = [node for node in reversed(self._read) if node not in inner][: plan.branches]
            offered = yield from offers(plan.draft, self._state, tips, nodes)
        for node in self._worth_scoring(trie):
            trie.score(node)
        self.tokens = sum(self._reach[node] for node in trie.scored)
        self.seconds += plan.costs.scoring(len(trie.scored))

    def learn(self, verified: Round) -> None:
        for node in verified.walks[0].end.back_to(self._first_position):
            if node.parent not in self._odds:  # as at the depth limit, where the target drew the last token alone
                continue
            self._odds[node.parent].learn(node.token)
            if self._plan.draft and (first := self._first.get(node.parent)):
                self._rates[self._plan.draft].observe(first[1], node.token == first[0])

    def _at(self, node: Node) -> Odds:
        if node not in self._odds:
            self._odds[node] = Odds(self._state, node, self._plan.free, self._rates)
        return self._odds[node]

    def _best_first(self, trie: Trie, offered: dict[Node, Offer], last: bool = False) -> Iterator[Node]:
        """The nodes that may repay a row, by falling reach. The draft's offers are drawn from on the way."""
        plan, reach, order = self._plan, self._reach, itertools.count()
        tips, rows, heap = set(trie.tips), len(trie.scored), list[tuple[float, int, Node, int]]()

        def branch_out(node: Node) -> None:
            if node in offered:
                self._draw(trie, node, offered[node], plan.least_fork(rows))
            for token, chance in self._at(node).children().items() if node.position < self._deepest else ():
                heapq.heappush(heap, (-reach[node] * chance, next(order), node, token))

        for node in list(trie.scored):
            branch_out(node)
        while heap and rows < plan.rows:
            loss, _, parent, token = heapq.heappop(heap)
            forks = parent not in tips
            if -loss < plan.least_reach(rows, forks, last):
                if plan.fixed_depth or plan.fixed_width:
                    continue
                return
            if not (forks and len(tips) >= plan.branches):
                child = trie.child(parent, token)
                if not child.final and child not in trie.scored:
                    tips, rows, reach[child] = tips - {parent} | {child}, rows + 1, -loss
                    yield child
                    branch_out(child)

    def _draw(self, trie: Trie, node: Node, offer: Offer, price: float) -> None:
        """Whether to draw again is settled before each draw, by what it is expected to add."""
        assert self._plan.draft
        draft, odds, left = self._plan.draft, self._at(node), offer.probs.copy()
        proposal, scale = Proposal(offer.tokens, offer.probs, draft.lenient), self._rates[draft].scale
        if not self._likeliest:
            trie.score(node)
        for rank in range(min(self._plan.branches, int(np.count_nonzero(left)))):
            if rank and self._reach[node] * odds.left * odds.chance(-1, scale * later_odds(rank)) < SPARE_DRAWS * price:
                break
            place = int(left.argmax()) if self._likeliest else trie.draw(node, proposal, left)
            stated = later_odds(rank, left[place] / left.sum()) if rank else draft.odds(offer.confidence[place])
            token, left[place] = int(offer.tokens[place]), 0
            self._first.setdefault(node, (token, odds.add_draw(token, scale * stated)))

    def _worth_reading(self, nodes: list[Node], trie: Trie) -> list[Node]:
        """Those at which the draft should run next, with the guesses that lead to them, if they repay its step."""
        plan, price = self._plan, self._plan.least_reach(len(trie.scored))
        unread = [node for node in dict.fromkeys(nodes) if node not in self._read and node.position < self._deepest]
        unread = [node for node in unread if plan.draft and plan.draft.can_read(node)]
        if plan.fixed_depth:
            return unread
        wanted, gain, drafted = set[Node | None](), 0.0, odds_of(plan.acceptance)
        for node in reversed(unread):
            # What a better first child adds, over the price of its row, and what a second one does.
            reach, guess = self._reach[node], self._at(node).best_guess()
            pooled = 1 - 1 / (1 + drafted + guess / (1 - guess))
            own = max(reach * pooled, price) - max(reach * guess, price)
            own += max(0.0, reach * (1 - pooled) * typical_later_odds(1, plan.acceptance) - price) * (plan.branches > 1)
            if node in wanted or ONWARD * own > plan.draft_row:
                wanted, gain = wanted | {node, node.parent}, gain + own
        unread = [node for node in unread if node in wanted]
        return unread if unread and ONWARD * gain > plan.rate * plan.costs.step(len(unread)) else []

    def _worth_scoring(self, trie: Trie) -> list[Node]:
        """The first few by reach that add most tokens beyond their time's worth. Rows may come cheaper in groups."""
        plan, nodes = self._plan, list(self._best_first(trie, {}, last=True))
        if plan.fixed_depth or plan.fixed_width:
            return nodes
        tokens = itertools.accumulate((self._reach[node] for node in nodes), initial=0.0)
        gains = [gain - plan.rate * plan.costs.scoring(rows) for rows, gain in enumerate(tokens, len(trie.scored))]
        return nodes[: gains.index(max(gains))]
