"""Trained draft heads. They give a q as a draft model does, and see all the text through the target's hidden states."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..caches.head import HeadView
from ..caches.view import CacheView
from ..planning.costs import Costs
from ..planning.proposer import Offer, Price
from ..smc.node import Node
from ..smc.rescue import REACH
from ..smc.round import Steps
from ..smc.state import State
from .draft_model import DraftModel

MOST_BEHIND = 128  # tokens that a head may fall behind, with their hidden states kept for it
RECENT = 256  # tokens
MOST_RARE = 0.08  # the short list serves while no more than this share of the recent tokens lies beyond it
SUREST = 0.97  # a head is not believed beyond this until a reply has shown it right
SHORTEST_BLOCK = 4  # rows
BLOCK_PRICE = 1.5  # the most that a block may cost over a single row; a guess


class DraftHead(DraftModel):
    """A step for each level, since a row needs the state that its parent's row gave."""

    prior_draws = 4
    prompt_stride = MOST_BEHIND  # so a long prompt's hidden states are never all held
    _view: HeadView

    def __init__(self, new_view: Callable[[], CacheView], costs: Costs, state: State) -> None:
        self._short_costs = costs.shortened()
        self._read: set[Node] = set()  # in this round
        super().__init__(new_view, costs, state)

    def attach(self, target: CacheView) -> None:
        self._view.follow(target)
        if self._state.censor or self._state.method.candidates:
            self._view.allow_going_back(self._state.particles[0], tokens=2 * REACH)

    def read_along(self, stop: Node) -> Steps[None]:
        yield from self._view.catch_up([stop], allowed=0)
        self._view.settle([stop], refusable=False)

    def catch_up(self, roots: Sequence[Node]) -> Steps[None]:
        self._prepare_round()
        yield from self._view.catch_up(roots, allowed=MOST_BEHIND)

    def _prepare_round(self) -> None:
        self._read.clear()
        short_list = self._view.model.short_list
        if short_list and self._state.method.guarded:
            recent = self._state.tokens[-RECENT:]
            rare = sum(short_list <= token < self._state.vocabulary_size for token in recent)
            self._view.use_short_list(rare <= MOST_RARE * len(recent))

    def price(self) -> Price:
        costs = self._short_costs if self._view.short else self._costs
        return Price(costs=costs, backlog=self._view.unread(self._state.particles[0]))

    def propose(self, node: Node) -> Offer | None:
        if self._view.short and node in self._logits:  # another reply in the batch may have wanted them all
            self._logits[node] = self._logits[node][: self._view.model.short_list]
        return super().propose(node)

    def odds(self, confidence: float) -> float:
        return super().odds(min(confidence, SUREST))

    def can_read(self, node: Node) -> bool:
        return node.parent in self._read or node in self._state.particles

    def read(self, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[None]:
        yield from super().read(tips, nodes)
        self._read.update(self._logits)


class BlockHead(DraftHead):
    """DFlash reads a root and then masks. Row i predicts the i-th token after the root, whatever is drawn before it."""

    def __init__(self, mask: int, longest: int, new_view: Callable[[], CacheView], costs: Costs, state: State) -> None:
        self._blocks: dict[Node, list[np.ndarray]] = {}  # the logits for each level, by root
        super().__init__(new_view, costs, state)
        self._mask = mask
        cheap = max(rows for rows in range(1, longest + 1) if costs.batch(rows) <= BLOCK_PRICE * costs.batch(1))
        wanted = state.method.depth + 1 if state.method.depth else max(cheap, SHORTEST_BLOCK)
        self._rows = min(longest, wanted)

    def _prepare_round(self) -> None:
        super()._prepare_round()
        self._blocks.clear()

    def price(self) -> Price:
        return super().price()._replace(block=self._rows)

    def _root(self, node: Node) -> Node:
        return next(step for step in node.back_to(0) if step in self._state.particles)

    def can_read(self, node: Node) -> bool:
        return node.position - self._root(node).position < self._rows - 1

    def read(self, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[None]:
        self._logits = {}
        for node in nodes:
            root = self._root(node)
            if root not in self._blocks:
                self._blocks[root] = yield from self._read_block(root)
            level = node.position - root.position
            if level < len(self._blocks[root]):
                self._logits[node] = self._blocks[root][level]

    def _read_block(self, root: Node) -> Steps[list[np.ndarray]]:
        block = [root]
        while len(block) < min(self._rows, self._view.model.window - root.position):
            block.append(Node(self._mask, block[-1]))
        logits = yield from self._view.evaluate(block[-1:], block)
        return [logits[mask].copy() for mask in block[1:] if mask in logits]
