"""Trained draft heads. They give a q as a draft model does, and see all the text through the target's hidden states."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..caches.view import CacheView
from ..planning.costs import Costs
from ..planning.proposer import Offer, Price
from ..smc.node import Node
from ..smc.round import Round, Steps
from ..smc.state import State
from .draft_model import DraftModel

RECENT, MOST_RARE = 256, 0.08  # the short list serves while no more than this share of so many tokens lies beyond it
SUREST = 0.97  # a head is not believed beyond this until a reply has shown it right
SHORTEST_BLOCK = 4  # rows
BLOCK_PRICE = 1.5  # the most that a block may cost over a single row; a guess


class DraftHead(DraftModel):
    """A step for each level, since a row needs the state that its parent's row gave."""

    evidence = 4

    def __init__(self, new_view: Callable[[], CacheView], costs: Costs, state: State) -> None:
        self._short_costs = costs.shortened()
        super().__init__(new_view, costs, state)

    def learn(self, verified: Round | None) -> None:
        self._read, recent, short_list = set[Node](), self._state.tokens[-RECENT:], self._view.model.short_list
        if short_list and self._state.method.guarded:
            self._view.short = sum(token >= short_list for token in recent) <= MOST_RARE * len(recent)

    def price(self) -> Price | None:
        costs = self._short_costs if self._view.short else self._costs
        return Price(costs, backlog=self._view.unread(self._state.particles[0]))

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
        super().__init__(new_view, costs, state)
        cheap = max(rows for rows in range(1, longest + 1) if costs.batch(rows) <= BLOCK_PRICE * costs.batch(1))
        wanted = state.method.depth + 1 if state.method.depth else max(cheap, SHORTEST_BLOCK)
        self._mask, self._rows = mask, min(longest, wanted)

    def learn(self, verified: Round | None) -> None:
        super().learn(verified)
        self._blocks: dict[Node, list[np.ndarray]] = {}  # the logits for each level, by root

    def price(self) -> Price | None:
        return (price := super().price()) and price._replace(block=self._rows)

    def _root(self, node: Node) -> Node:
        return next(step for step in node.back_to(0) if step in self._state.particles)

    def can_read(self, node: Node) -> bool:
        return node.position - self._root(node).position < self._rows - 1

    def read(self, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[None]:
        roots = {node: self._root(node) for node in nodes}
        for root in dict.fromkeys(root for root in roots.values() if root not in self._blocks):
            block = [root]
            while len(block) < min(self._rows, self._view.model.window - root.position):
                block.append(Node(self._mask, block[-1]))
            logits = yield from self._view.evaluate(block[-1:], block)
            self._blocks[root] = [logits[node].copy() for node in block[1:] if node in logits]
        levels = {node: self._blocks[root][node.position - root.position :] for node, root in roots.items()}
        self._logits = {node: ahead[0] for node, ahead in levels.items() if ahead}
