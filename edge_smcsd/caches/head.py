"""A trained draft head reads the target's hidden states. Past the last verified token it reads its own guesses at them.

Cells that were made from guesses are dropped after the round, and the accepted tokens are read again from true states.
"""

from collections.abc import Collection, Sequence

import numpy as np

from ..smc.node import Node
from ..smc.round import Steps
from .attention import AttentionView
from .model import Row
from .pool import SlotPool
from .view import CacheView, Request


class HeadView(AttentionView):
    """MTP: the row for x[p] takes h[p − 1]."""

    pads = False
    ride_along = 4  # these pay for logits too

    def __init__(self, pool: SlotPool) -> None:
        super().__init__(pool)
        self._guessed = set[Node | None]()

    def follow(self, target: CacheView) -> None:
        self._target, self.keeps_states, target.keeps_states = target, True, True

    def catch_up(self, roots: Sequence[Node], allowed: int) -> Steps[None]:
        """Read all before the roots, if more than this is unread."""
        if (parents := [root.parent for root in roots if root.parent]) and self.unread(parents[0]) > allowed:
            yield from self.evaluate(parents, (), prefill=True)

    def resume(self, tip: Node) -> Node:
        """Hidden states are not kept between replies, so the target reads again from the head's last token."""
        return self._deepest(super().resume(tip)) or tip.ancestor(0)

    def retire(self, tip: Node) -> None:
        self._drop_guesses()
        super().retire(tip)

    def settle(self, roots: Sequence[Node], refusable: bool) -> None:
        super().settle(roots, refusable)
        self._drop_guesses()
        oldest = min(map(self._oldest_needed, roots))
        self._target.states = {node: state for node, state in self._target.states.items() if node.position >= oldest}

    def root_of(self, node: Node) -> Node:
        return self._root_of(node) or node

    def row(self, node: Node, slots: list[int], wanted: bool) -> Row:
        row = super().row(node, slots, wanted)
        if not node.parent:
            return row
        true = self._target.states.get(node.parent)
        return row._replace(state=self.states[node.parent] if true is None else true, guessed=true is None)

    def record(self, request: Request, rows: Sequence[Row], seconds: float, states: np.ndarray | None = None) -> None:
        super().record(request, rows, seconds, states)
        self._guessed.update(node for node, row in zip(request.nodes, rows) if row.guessed)

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        """Nothing, while the target has yet to give the states again, as after a pause."""
        request = super()._request(tips, wanted, prefill)
        return request if request and all(self.can_read(node, node in wanted) for node in request.nodes) else None

    def can_read(self, node: Node, wanted: bool = True) -> bool:
        return not node.parent or node.parent in self._target.states or node.parent in self.states

    def _oldest_needed(self, root: Node) -> int:
        return held.position if (held := self._deepest(root)) else 0

    def _drop_guesses(self) -> None:
        for slot, end in self._ends.items():
            while end and end in self._guessed:
                end = end.parent
            self._roll_back(slot, self._deepest(end, 1 << slot))
        self._guessed, self.states = set(), {}


class EagleView(HeadView):
    """EAGLE-3 has no row for the first token, which has no state before it."""

    def __init__(self, pool: SlotPool) -> None:
        super().__init__(pool)
        self.skip(range(1))


class BlockView(HeadView):
    """DFlash: its cell for x[p] is made from h[p] alone. A block of masks is read at once, and then dropped."""

    ride_along = 0

    def row(self, node: Node, slots: list[int], wanted: bool) -> Row:
        state = None if wanted else self._target.states[node]
        return Row(node.token, node.position, slots, wanted, state, guessed=wanted, short=self.short)

    def can_read(self, node: Node, wanted: bool = True) -> bool:
        return wanted or node in self._target.states


class AssistantView(HeadView):
    """Gemma 4's assistant has no cells. Each row looks at the target's, from the position of its root."""

    def resume(self, tip: Node) -> Node:
        return tip.parent or tip

    def place(self, tips: Sequence[Node]) -> None:
        pass

    def unread(self, tip: Node) -> int:
        return 0

    def row(self, node: Node, slots: list[int], wanted: bool) -> Row:
        return super().row(node, slots, wanted)._replace(position=self.root_of(node).position)

    def record(self, request: Request, rows: Sequence[Row], seconds: float, states: np.ndarray | None = None) -> None:
        super().record(request, (), seconds, states)

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        request = Request(self, {}, wanted)
        for node in sorted(wanted, key=lambda node: node.position):
            before = self.root_of(node).parent
            if before and self.can_read(node) and (slot := self._target.slot_ending(before)) is not None:
                request.nodes[node] = [slot]
        return request if request.nodes else None

    def _oldest_needed(self, root: Node) -> int:
        return root.position - 1
