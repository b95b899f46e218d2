"""Grow one round's trie best first, within a plan.

A node that the draft draws from keeps its row, since no draw is taken back. All other rows are settled last.
"""

import bisect
import itertools
from typing import NamedTuple

from ..caches.model import BatchShape
from ..smc.draws import draw_in_turn, heaviest_in_turn
from ..smc.node import Node
from ..smc.round import Round, Steps
from ..smc.state import State
from ..smc.trie import Proposal, Trie
from .acceptance import later_odds, odds_of, typical_later_odds, usual_later_odds
from .costs import Costs
from .frontier import Frontier
from .holding import branches_for, rows_needed
from .plan import Plan
from .planner import Planner
from .proposer import Offer, Proposer, offers

ONWARD = 1.5  # a step's worth, with the steps that it makes possible, over that of its own draws
SPARE_DRAWS = 0.3  # a draw needs no row, so it is made at this share of a row's price


class FirstDraw(NamedTuple):
    token: int
    chance: float  # of being accepted, as it was predicted


class Growth:
    def __init__(self, state: State, plan: Plan, planner: Planner) -> None:
        self._state = state
        self._plan = plan
        self._planner = planner
        self._first_position = min(root.position for root in state.particles) + 1
        self._greedy = state.settings["temperature"] == 0  # take q's likeliest tokens as guesses, and draw none
        self._fixed = plan.fixed_depth or plan.fixed_width
        self._held_rows = planner.target_rows.usual if plan.target_detour else 0
        self._expected_rows = max(self._held_rows, plan.shape.rows) if plan.target_detour else 0
        self._read: set[Node] = set()  # by the draft
        self._read_tips: dict[Node, None] = {}  # those of them with no child that it has read, oldest first
        self._first_draws: dict[Node, FirstDraw] = {}
        self._tokens = 0.0  # that the round should bring
        self._seconds = 0.0  # that it should take
        self.shape: BatchShape | None = None  # of the target's batch, if one is held

    def grow(self, trie: Trie) -> Steps[None]:
        self._trie = trie
        self._frontier = Frontier(self._state, self._plan, self._planner.acceptance, trie)
        if self._plan.draft:
            yield from self._run_draft(self._plan.draft)
        self._settle_rows()

    def learn(self, verified: Round) -> None:
        """Correct each proposer's odds by the tokens that the first walk took."""
        self._planner.learn(verified, tokens=self._tokens, time=self._seconds / self._plan.seconds.scoring(1))
        odds = self._frontier.odds
        for node in verified.walks[0].end.back_to(self._first_position):
            if node.parent not in odds:  # as at the depth limit, where the target drew the last token alone
                continue
            odds[node.parent].learn(node.token)
            first = self._first_draws.get(node.parent)
            if first and self._plan.draft:
                self._planner.acceptance[self._plan.draft].observe(first.chance, accepted=node.token == first.token)

    def _most_branches(self, rows: int) -> int:
        """Of a trie of this size. While a shape is held, no more than that has slots for."""
        plan = self._plan
        if not self._held_rows or plan.fixed_width:
            return plan.branches
        return min(plan.branches, branches_for(max(rows, self._held_rows)))

    def _run_draft(self, draft: Proposer) -> Steps[None]:
        """Step after step, until the next would not repay its time."""
        while nodes := self._next_step(draft):
            for node in nodes:
                self._read.add(node)
                self._read_tips.pop(node.parent, None)  # type: ignore[arg-type]
                self._read_tips[node] = None
            newest_tips = list(self._read_tips)[: -self._plan.branches - 1 : -1]
            offered = yield from offers(draft, self._state, newest_tips, nodes)
            for node in nodes:
                self._take_offer(draft, node, offered.get(node))

    def _may_repay_a_row(self, reach: float, rows: int, forks: bool) -> bool:
        plan = self._plan
        if plan.fixed_depth and not forks:
            return True
        return reach >= plan.least_reach(rows) and (not forks or reach >= plan.shape.refused)

    def _next_step(self, draft: Proposer) -> list[Node]:
        """The nodes at which the draft should run next, parents first; none if it should stop."""
        plan = self._plan
        unread = self._unread(draft)
        gains = dict.fromkeys(unread, 0.0) if plan.fixed_depth else self._worth_reading(unread)
        if not gains:
            return []
        price = plan.step(len(gains)) + self._outgrowing(len(gains))
        if not plan.fixed_depth and ONWARD * sum(gains.values()) <= price:
            return []

        behind = 0 if self._read else draft.rows_behind()
        nodes = list(gains)
        shape = None
        if plan.draft_detour:
            nodes, shape = self._held_step(gains, behind)
        for view in draft.views:
            view.expect(shape)
        opening = 0.0 if self._read else plan.costs.opening
        self._seconds += plan.seconds.step(shape.rows if shape else behind + len(nodes)) + opening
        return nodes

    def _held_step(self, gains: dict[Node, float], behind: int) -> tuple[list[Node], BatchShape]:
        """The first few of these nodes, and the shape that is chosen for them."""
        plan = self._plan
        nodes = list(gains)
        needed = list(rows_needed(nodes, behind))
        brought = list(itertools.accumulate(gains.values()))
        least = needed[-1] if plan.fixed_depth else needed[0]
        tokens = [brought[bisect.bisect(needed, rows) - 1] for rows in range(least, needed[-1] + 1)]
        rows = self._planner.draft_rows.choose(least, tokens, plan.step, plan.draft_detour)
        return nodes[: bisect.bisect(needed, rows)], self._shape_of(rows, plan.costs.draft)

    def _shape_of(self, rows: int, costs: Costs | None, branches: int = 1) -> BatchShape:
        slots = max(branches, min(self._plan.branches, branches_for(rows)))
        return BatchShape(rows=costs.padded(rows) if costs else rows, slots=slots)

    def _unread(self, draft: Proposer) -> list[Node]:
        """The likely nodes that the draft could draw at. It must have drawn at their parents, or do so first."""
        frontier = self._frontier
        likely = frontier.best_first(self._may_repay_a_row, self._most_branches, strict=not self._fixed)
        unread: list[Node] = []
        for node in (*frontier.open_roots, *likely):
            follows = node.parent in unread or frontier.reach_if_waiting(node) is not None
            if follows and node not in self._read and node.position < frontier.deepest and draft.can_read(node):
                unread.append(node)
        return unread

    def _outgrowing(self, count: int) -> float:
        """The price of keeping this many more rows, if they leave their children no room in the usual shape."""
        kept = len(self._trie.scored) - len(self._frontier.open_roots)
        return self._plan.target_detour if kept < self._expected_rows <= kept + count else 0.0

    def _worth_reading(self, unread: list[Node]) -> dict[Node, float]:
        """With the guesses that lead to them, and what each should add."""
        plan = self._plan
        row_price = plan.least_reach(len(self._trie.scored))
        least_gain = plan.draft_row / ONWARD
        wanted: set[Node | None] = set()
        gains = {}
        for node in reversed(unread):  # children before their parents
            gain = self._gain_of_reading(node, row_price)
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

    def _take_offer(self, draft: Proposer, node: Node, offer: Offer | None) -> None:
        """Keep a node and draw its children, unless the draws above it in the same step have made it unlikely."""
        frontier = self._frontier
        reach = frontier.reach_if_waiting(node)
        if reach is None or not (node in self._trie.scored or self._deserves_its_row(node, reach)):
            return
        frontier.reach[node] = reach
        frontier.keep(node)
        if offer:
            self._draw(draft, node, offer)
        frontier.settle(node)

    def _deserves_its_row(self, node: Node, reach: float) -> bool:
        """Once its likelier siblings have theirs."""
        trie = self._trie
        ahead = self._frontier.likelier_siblings(node)
        rows = len(trie.scored) + ahead
        new_branches = ahead if node.parent in trie.tips else ahead + 1
        if rows >= self._plan.rows or (new_branches and len(trie.tips) + new_branches > self._most_branches(rows + 1)):
            return False
        return self._may_repay_a_row(reach, rows, forks=new_branches > 0)

    def _draw(self, draft: Proposer, node: Node, offer: Offer) -> None:
        """Whether to take another draw is settled before it is looked at, by what it is expected to add."""
        plan = self._plan
        odds = self._frontier.odds_at(node)
        scale = self._planner.acceptance[draft].scale
        proposal = Proposal(tokens=offer.tokens, probs=offer.probs, lenient=draft.lenient)
        row_price = 0.0 if plan.fixed_width else plan.least_reach(len(self._trie.scored))
        least_reach = SPARE_DRAWS * max(row_price, plan.shape.refused)
        count = self._most_branches(len(self._trie.scored))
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
            stated = draft.odds(offer.confidence.item(place)) if rank == 0 else later_odds(rank, share)
            chance = odds.add_draw(token, scale * stated)
            if rank == 0:
                self._first_draws[node] = FirstDraw(token, chance)

    def _gets_a_look(self, reach: float, rows: int, forks: bool) -> bool:
        """For the last rows. Up to the size that is held, any real node is better than filler."""
        plan = self._plan
        is_asked_for = plan.fixed_width if forks else plan.fixed_depth
        return is_asked_for or rows < self._expected_rows or reach >= plan.next_row(rows)

    def _settle_rows(self) -> None:
        """The first few by reach that add most tokens beyond their time's worth. Rows may come cheaper in groups."""
        plan = self._plan
        trie = self._trie
        reach = self._frontier.reach
        nodes = list(self._frontier.best_first(self._gets_a_look, self._most_branches, strict=not self._fixed))
        kept = len(trie.scored)
        kept_tokens = sum(reach[node] for node in trie.scored)
        tokens = list(itertools.accumulate((reach[node] for node in nodes), initial=kept_tokens))
        least = len(nodes) if self._fixed else 0
        rows = self._planner.target_rows.choose(kept + least, tokens[least:], plan.scoring, plan.target_detour)
        added = nodes[: rows - kept]
        for node in added:
            trie.score(node)
        self._tokens = tokens[len(added)]
        self._seconds += plan.seconds.scoring(rows)
        if plan.target_detour:
            self.shape = self._shape_of(rows, plan.costs.target, branches=len(trie.tips))
