"""Trained draft heads. They give a q as a draft model does, and see all the text through the target's hidden states."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..caches.view import CacheView
from ..planning.costs import Costs
from ..planning.proposer import Price
from ..smc.node import Node
from ..smc.round import Round, Steps
from ..smc.state import State
from .draft_model import DraftModel

SHORTEST_BLOCK = 4  # rows
BLOCK_PRICE = 1.5  # the most that a block may cost over a single row; a guess


class DraftHead(DraftModel):
    """A step for each level, since a row needs the state that its parent's row gave."""

    def learn(self, verified: Round | None) -> None:
        self._read = set[Node]()

    def price(self) -> Price | None:
        return Price(self._costs, backlog=self._view.unread(self._state.particles[0]))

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
        self._blocks: dict[Node, list[np.ndarray]] = {}  # the logits for each level, by root

    def price(self) -> Price | None:
        return Price(self._costs, backlog=self._view.unread(self._state.particles[0]), block=self._rows)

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
