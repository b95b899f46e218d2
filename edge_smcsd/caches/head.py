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
from .slots import Visibility
from .view import CacheView, Request


class HeadView(AttentionView):
    """MTP: the row for x[p] takes h[p − 1]."""

    pads = False
    inline_prefill = 4  # these pay for logits too
    unseen_opening = 0  # tokens

    def __init__(self, pool: SlotPool) -> None:
        super().__init__(pool)
        self._guessed_states = self.keep_hidden_states()
        self._guessed_cells: set[Node] = set()
        self._short = False
        self._before_start: Node | None = None
        self._way_back = 0

    def follow(self, target: CacheView) -> None:
        self._target = target
        self._true_states = target.keep_hidden_states()
        # It sees a picture through the target's states. With a row for each position, the two keep in step.
        self.see(Visibility(skipped=target.media.stalled).without(range(self.unseen_opening)))

    @property
    def short(self) -> bool:
        """Whether its rows ask only for the logits of the model's short list."""
        return self._short

    def use_short_list(self, short: bool) -> None:
        self._short = short

    def catch_up(self, roots: Sequence[Node], allowed: int) -> Steps[None]:
        """Read all before the roots, if more than this is unread."""
        parents = [root.parent for root in roots if root.parent]
        if parents and self.unread(parents[0]) > allowed:
            yield from self.evaluate(parents, wanted=(), prefill=True)

    def resume(self, tip: Node, checkpoint_positions: Collection[int] = ()) -> Node:
        """Hidden states are not kept between replies, so the target reads again from the head's last token."""
        super().resume(tip, checkpoint_positions)
        return self.table.deepest(tip) or tip.ancestor(0)

    def retire(self, tip: Node) -> None:
        self._drop_guesses()
        super().retire(tip)

    def settle(self, roots: Sequence[Node], refusable: bool) -> None:
        super().settle(roots, refusable)
        self._drop_guesses()
        oldest = min(map(self._oldest_needed, roots))
        self._true_states.drop_before(oldest - self._way_back, but_for=self._before_start)

    def allow_going_back(self, start: Node, tokens: int) -> None:
        """Later rounds may begin again at the prompt's last token, or go back by so many."""
        self._before_start = start.parent
        self._way_back = tokens

    def row(self, node: Node, slots: list[int], wanted: bool) -> Row:
        row = super().row(node, slots, wanted)._replace(short=self._short)
        if node.parent is None:
            return row
        if node.parent in self._true_states:
            return row._replace(state=self._true_states[node.parent])
        return row._replace(state=self._guessed_states[node.parent], guessed=True)

    def record(self, request: Request, rows: Sequence[Row], states: np.ndarray | None = None) -> None:
        super().record(request, rows, states)
        self._guessed_cells.update(node for node, row in zip(request.nodes, rows) if row.guessed)

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        """Nothing, while the target has yet to give the states again, as after a pause."""
        request = super()._request(tips, wanted, prefill)
        if request and all(self._has_state_for(node, wanted=node in wanted) for node in request.nodes):
            return request
        return None

    def _has_state_for(self, node: Node, wanted: bool) -> bool:
        return node.parent is None or node.parent in self._true_states or node.parent in self._guessed_states

    def _oldest_needed(self, root: Node) -> int:
        """The position of the first true state that it has yet to read."""
        held = self.table.deepest(root)
        return held.position if held else 0

    def _drop_guesses(self) -> None:
        for slot in self.table.slots:
            end = self.table.end(slot)
            while end and end in self._guessed_cells:
                end = end.parent
            self.table.roll_back(slot, self.table.deepest(end, slot))
        self._guessed_cells.clear()
        self._guessed_states.clear()


class EagleView(HeadView):
    """EAGLE-3 has no row for the first token, which has no state before it."""

    unseen_opening = 1


class BlockView(HeadView):
    """DFlash: its cell for x[p] is made from h[p] alone. A block of masks is read at once, and then dropped."""

    inline_prefill = 0

    def row(self, node: Node, slots: list[int], wanted: bool) -> Row:
        state = None if wanted else self._true_states[node]
        position = self.visibility.position(node.position)
        return Row(node.token, position, slots, wants_logits=wanted, state=state, guessed=wanted, short=self.short)

    def _has_state_for(self, node: Node, wanted: bool) -> bool:
        return wanted or node in self._true_states


class AssistantView(HeadView):
    """Gemma 4's assistant has no cells. Each row looks at the target's, from the position of its root."""

    borrows_cells = True

    def resume(self, tip: Node, checkpoint_positions: Collection[int] = ()) -> Node:
        return tip.parent or tip

    def place(self, tips: Sequence[Node]) -> None:
        pass

    def unread(self, tip: Node) -> int:
        return 0

    def row(self, node: Node, slots: list[int], wanted: bool) -> Row:
        root = self._root_of(node) or node
        return super().row(node, slots, wanted)._replace(position=root.position)

    def record(self, request: Request, rows: Sequence[Row], states: np.ndarray | None = None) -> None:
        super().record(request, rows=(), states=states)

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        """Each row takes the target's slot that ends just before its root."""
        nodes = {}
        for node in sorted(wanted, key=lambda node: node.position):
            root = self._root_of(node) or node
            if root.parent is None or not self._has_state_for(node, wanted=True):
                continue
            slot = self._target.table.slot_ending(root.parent)
            if slot is not None:
                nodes[node] = [slot]
        return Request(self, nodes=nodes, wanted=wanted) if nodes else None

    def _oldest_needed(self, root: Node) -> int:
        return root.position - 1
