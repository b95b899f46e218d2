"""One round's steps of the draft: where it reads, what it draws there, and when it stops.

A node that it draws from keeps its row, since no draw is taken back.
"""

import bisect
import itertools
from typing import NamedTuple

from ..caches.model import BatchShape
from ..smc.draws import draw_in_turn, heaviest_in_turn
from ..smc.node import Node
from ..smc.round import Steps
from ..smc.state import State
from ..smc.trie import Proposal
from .acceptance import later_odds, odds_of, typical_later_odds, usual_later_odds
from .frontier import Frontier
from .holding import rows_needed
from .plan import Plan
from .planner import Planner
from .proposer import Offer, offers

ONWARD = 1.5  # a step's worth, with the steps that it makes possible, over that of its own draws
SPARE_DRAWS = 0.3  # a draw needs no row, so it is made at this share of a row's price


class FirstDraw(NamedTuple):
    token: int
    chance: float  # of being accepted, as it was predicted


class DraftSteps:
    def __init__(self, state: State, plan: Plan, planner: Planner, frontier: Frontier) -> None:
        assert plan.draft
        self._state = state
        self._plan = plan
        self._draft = plan.draft
        self._rate = planner.acceptance[plan.draft]
        self._holder = planner.draft_rows
        self._frontier = frontier
        self._trie = frontier.trie
        self._greedy = state.settings["temperature"] == 0  # take q's likeliest tokens as guesses, and draw none
        self._read: set[Node] = set()
        self._read_tips: dict[Node, None] = {}  # those of them with no child that it has read, oldest first
        self._first_draws: dict[Node, FirstDraw] = {}
        self.seconds = 0.0  # that they should take

    def learn(self, taken: Node) -> None:
        if taken.parent in self._first_draws:
            first = self._first_draws[taken.parent]
            self._rate.observe(first.chance, accepted=taken.token == first.token)

    def run(self) -> Steps[None]:
        """Step after step, until the next would not repay its time."""
        while nodes := self._next_step():
            for node in nodes:
                self._read.add(node)
                if node.parent in self._read_tips:
                    del self._read_tips[node.parent]
                self._read_tips[node] = None
            newest_tips = list(self._read_tips)[: -self._plan.branches - 1 : -1]
            # A root that is left out would lose its cells, and a particle may have a whole reply's.
            idle_roots = [root for root in self._state.roots if root not in self._read]
            newest_tips += idle_roots[: self._plan.branches - len(newest_tips)]
            offered = yield from offers(self._draft, self._state, newest_tips, nodes)
            for node in nodes:
                self._take_offer(node, offered.get(node))

    def _may_repay_a_row(self, reach: float, rows: int, forks: bool) -> bool:
        plan = self._plan
        if plan.fixed_depth and not forks:
            return True
        return reach >= plan.least_reach(rows) and (not forks or reach >= plan.shape.refused)

    def _next_step(self) -> list[Node]:
        """The nodes at which the draft should run next, parents first; none if it should stop."""
        plan = self._plan
        unread = self._unread()
        gains = dict.fromkeys(unread, 0.0) if plan.fixed_depth else self._worth_reading(unread)
        if not gains:
            return []
        price = plan.step(len(gains)) + self._outgrowing(len(gains))
        if not plan.fixed_depth and ONWARD * sum(gains.values()) <= price:
            return []

        behind = 0 if self._read else self._draft.rows_behind()
        nodes = list(gains)
        shape = None
        if plan.draft_detour:
            nodes, shape = self._held_step(gains, behind)
        for view in self._draft.views:
            view.expect(shape)
        opening = 0.0 if self._read else plan.costs.opening
        self.seconds += plan.seconds.step(shape.rows if shape else behind + len(nodes)) + opening
        return nodes

    def _held_step(self, gains: dict[Node, float], behind: int) -> tuple[list[Node], BatchShape]:
        """The first few of these nodes, and the shape that is chosen for them."""
        plan = self._plan
        nodes = list(gains)
        needed = list(rows_needed(nodes, behind))
        brought = list(itertools.accumulate(gains.values()))
        least = needed[-1] if plan.fixed_depth else needed[0]
        tokens = [brought[bisect.bisect(needed, rows) - 1] for rows in range(least, needed[-1] + 1)]
        rows = self._holder.choose(least, tokens, plan.step, plan.draft_detour)
        assert plan.costs.draft
        return nodes[: bisect.bisect(needed, rows)], plan.batch_shape(plan.costs.draft.padded(rows))

    def _unread(self) -> list[Node]:
        """The likely nodes that the draft could draw at. It must have drawn at their parents, or do so first."""
        frontier = self._frontier
        likely = frontier.best_first(self._may_repay_a_row)
        unread: list[Node] = []
        for node in (*frontier.open_roots, *likely):
            follows = node.parent in unread or frontier.reach_if_waiting(node) is not None
            if follows and node not in self._read and frontier.may_grow(node) and self._draft.can_read(node):
                unread.append(node)
        return unread[: max(0, self._plan.rows - len(self._read))]  # one that loses its row still holds a draft's cell

    @property
    def _kept_rows(self) -> int:
        """Of the nodes that it has drawn at."""
        return len(self._trie.scored) - len(self._frontier.open_roots)

    def _outgrowing(self, count: int) -> float:
        """The price of keeping this many more rows, if they leave their children no room in the usual shape."""
        kept = self._kept_rows
        return self._plan.target_detour if kept < self._frontier.expected_rows <= kept + count else 0.0

    def _worth_reading(self, unread: list[Node]) -> dict[Node, float]:
        """With the guesses that lead to them, and what each should add."""
        plan = self._plan
        least_gain = plan.draft_row / ONWARD
        wanted: set[Node | None] = set()
        gains = {}
        rows_up_to = dict(zip(unread, itertools.count(self._kept_rows + 1)))
        for node in reversed(unread):  # children before their parents
            gain = self._gain_of_reading(node, row_price=plan.least_reach(rows_up_to[node]))
            if node in wanted or gain > least_gain:
                wanted.add(node.parent)
                gains[node] = gain
        return dict(reversed(gains.items()))

    def _gain_of_reading(self, node: Node, row_price: float) -> float:
        """The tokens that the draft's draws here should add: by a first child that beats the guesses, and a second."""
        plan = self._plan
        reach = self._frontier.reach[node]
        guessed = self._frontier.odds_at(node).best_guess()
        with_draft = 1 - 1 / (1 + odds_of(plan.acceptance) + guessed / (1 - guessed))
        gain = max(reach * with_draft, row_price) - max(reach * guessed, row_price)
        if plan.branches > 1:
            second_reach = reach * (1 - with_draft) * typical_later_odds(1, plan.acceptance)
            gain += max(0.0, second_reach - row_price)
        return gain

    def _take_offer(self, node: Node, offer: Offer | None) -> None:
        """Keep a node and draw its children, unless the draws above it in the same step have made it unlikely."""
        frontier = self._frontier
        reach = frontier.reach_if_waiting(node)
        if reach is None or not (node in self._trie.scored or self._deserves_its_row(node, reach)):
            return
        frontier.reach[node] = reach
        frontier.keep(node)
        if offer:
            self._draw(node, offer)
        frontier.settle(node)

    def _deserves_its_row(self, node: Node, reach: float) -> bool:
        """Once its likelier siblings have theirs."""
        trie = self._trie
        ahead = self._frontier.likelier_siblings(node)
        rows = len(trie.scored) + ahead
        new_branches = ahead if node.parent in trie.tips else ahead + 1
        lacks_slots = new_branches > 0 and len(trie.tips) + new_branches > self._frontier.most_branches(rows + 1)
        if rows >= self._plan.rows or lacks_slots:
            return False
        return self._may_repay_a_row(reach, rows, forks=new_branches > 0)

    def _draw(self, node: Node, offer: Offer) -> None:
        """Whether to take another draw is settled before it is looked at, by what it is expected to add."""
        plan = self._plan
        odds = self._frontier.odds_at(node)
        scale = self._rate.scale
        proposal = Proposal(tokens=offer.tokens, probs=offer.probs, lenient=self._draft.lenient)
        row_price = 0.0 if plan.fixed_width else plan.least_reach(len(self._trie.scored))
        least_reach = SPARE_DRAWS * max(row_price, plan.shape.refused)
        count = self._frontier.most_branches(len(self._trie.scored))
        if self._greedy:
            draws = heaviest_in_turn(offer.probs, count)
        else:
            draws = draw_in_turn(offer.probs, self._state.rng.random(count))
        for rank, (place, share) in enumerate(draws):
            if rank > 0:
                expected = odds.all_refused * odds.chance(scale * usual_later_odds(rank))
                if self._frontier.reach[node] * expected < least_reach:
                    return
            token = offer.tokens.item(place)
            if not self._greedy:
                self._trie.add_draw(node, proposal, token)
            stated = self._draft.odds(offer.confidence.item(place)) if rank == 0 else later_odds(rank, share)
            chance = odds.add_draw(token, scale * stated)
            if rank == 0:
                self._first_draws[node] = FirstDraw(token, chance)
