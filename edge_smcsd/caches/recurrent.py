"""A recurrent or hybrid model sums its tokens up in one state, so each branch is a whole chain in a slot of its own.

A slot goes back by the model's rollback, which reaches a few rows into the last batch. Otherwise it returns to a
checkpoint, and the tokens since then are read again.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..smc.node import Node, common_ancestor
from . import spans
from .model import RECURRENT_CONVERSATIONS, Checkpoint, Recurrent, Row
from .pool import Prefix, SlotPool
from .view import CacheView, Request

LONGEST_PREFILL = 512  # rows, over all chains
MOST_CHECKPOINTS = 4  # that stay with a conversation


class _Taker(NamedTuple):
    """A branch that is to go on from a slot."""

    branch: int
    shared: Node  # the last of its nodes that the slot holds


class RecurrentView(CacheView):
    conversations = RECURRENT_CONVERSATIONS
    shares_rows = False
    model: Recurrent

    def __init__(self, pool: SlotPool) -> None:
        super().__init__(pool)
        self._for_later_prompts: dict[Node, Checkpoint] = {}
        self._for_refusals: dict[Node, Checkpoint] = {}  # from before tokens that may be refused
        self._refusable = False

    def reusable(self, source: Prefix, shared: int) -> int:
        lengths = (len(source.tokens), *source.checkpoints)
        return max((length for length in lengths if length <= shared), default=0)

    def reuse(self, source: Prefix, path: list[Node]) -> None:
        """From its last checkpoint on, the prompt is taken for a kept conversation's next turn, and replaces it."""
        checkpoints = source.checkpoints
        self._for_later_prompts = {
            path[length - 1]: checkpoint for length, checkpoint in checkpoints.items() if length <= len(path)
        }
        if source.slot in self.pool.kept and len(path) >= max(checkpoints, default=0):
            slot = source.slot
            self.pool.reclaim(slot)
        else:
            slot = self.pool.take()
            self.model.fork(source.slot, slot)
        self.slots = [slot]
        self.table.add(slot)
        takes_all = len(path) == len(source.tokens)
        if takes_all or self.model.restore(slot, checkpoints[len(path)], self.visibility.position_after(path[-1])):
            self.table.hold(slot, path)

    def _so_far(self, prompt: np.ndarray) -> Prefix | None:
        prefix = super()._so_far(prompt)
        if prefix is None:
            return None
        held = [node for node in self._for_later_prompts if node in self.table]
        return prefix._replace(checkpoints=self._by_length(held))

    def _by_length(self, nodes: Sequence[Node]) -> dict[int, Checkpoint]:
        return {self.visibility.length(node): self._for_later_prompts[node] for node in nodes}

    def room(self, trunk: int, branches: list[Node]) -> int:
        """Chains have their own cells for equal tokens, and for the last round's part of the trunk."""
        repeated_trunk = (len(self.slots) - 1) * self.inline_prefill // 2
        return self.model.cells - self.visibility.seen(trunk) - len(branches) - repeated_trunk

    def retire(self, tip: Node) -> None:
        self.place([tip] if self.cells else [])
        for slot in self.slots:
            self.pool.checkpoints[slot] = self._by_length(self._worth_keeping())
        super().retire(tip)
        self._drop_checkpoints()

    def _worth_keeping(self) -> list[Node]:
        """The checkpoint that best serves each place where a later prompt may part, and then the newest others."""
        held = [node for node in self._for_later_prompts if node in self.table]
        newest_first = sorted(held, key=lambda node: -node.position)
        serving: list[Node] = []
        for position in self._checkpoint_positions:
            not_later = [node for node in newest_first if node.position <= position]
            serving += not_later[:1]
        return list(dict.fromkeys([*serving, *newest_first]))[:MOST_CHECKPOINTS]

    def _drop_checkpoints(self) -> None:
        self._for_later_prompts = {}
        self._for_refusals = {}

    def settle(self, roots: Sequence[Node], refusable: bool) -> None:
        """Go back to the roots now, before another batch ends the chance to rewind."""
        super().settle(roots, refusable)
        self.place(roots)
        if self._for_refusals:
            needed = {self._last_checkpointed(root) for root in roots}
            self._for_refusals = {node: saved for node, saved in self._for_refusals.items() if node in needed}
        self._refusable = refusable

    def place(self, tips: Sequence[Node]) -> None:
        takers = self._takers(tips)
        for slot in set(self.table.slots) - takers.keys():
            self.table.release(slot)
        if not takers:
            self._drop_checkpoints()
        # Any other call would end the chance to rewind.
        for slot, taking in takers.items():
            self._rewind(slot, taking)
        assigned = {}
        for source, taking in takers.items():
            for taker in taking:
                slot = source if taker is taking[0] else self._fork(source)
                self._go_back(slot, self.table.deepest(taker.shared, slot))
                assigned[taker.branch] = slot
        for branch in range(len(tips)):
            if branch not in assigned:
                assigned[branch] = self.table.add(self.pool.take())
        self.slots = [assigned[branch] for branch in range(len(tips))]

    def _takers(self, tips: Sequence[Node]) -> dict[int, list[_Taker]]:
        """The branches that each slot serves best, deepest first. Best is a slot that need not go back, or fork."""
        takers: dict[int, list[_Taker]] = {}
        for branch, tip in enumerate(tips):
            shared = self.table.deepest(tip)
            if shared is None:
                continue
            holders = self.table.holders(shared)
            in_place = [slot for slot in holders if self.table.end(slot) is shared]
            best = min(in_place or holders, key=lambda slot: slot in takers)
            takers.setdefault(best, []).append(_Taker(branch, shared))
        for taking in takers.values():
            taking.sort(key=lambda taker: -taker.shared.position)
        return takers

    def _rewind(self, slot: int, taking: list[_Taker]) -> None:
        """A slot has one rewind, so it goes as far back as it can for any taker."""
        for taker in reversed(taking):
            must_go_back = taker.shared is not self.table.end(slot)
            if must_go_back and self.model.rewind(slot, self.visibility.position_after(taker.shared)):
                self.table.forget(slot, taker.shared)
                return

    def record(self, request: Request, rows: Sequence[Row], states: np.ndarray | None = None) -> None:
        super().record(request, rows, states)
        if request.is_prefill:
            slot = rows[-1].sequences[0]
            end = self.table.end(slot)
            if end and end.position in self._checkpoint_positions:
                self._for_later_prompts[end] = self.model.save(slot)

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        trunk = next((node for node in common_ancestor(tips).back_to(0) if node not in wanted), None)
        if trunk and len(tips) > 1 and self._is_read_first(trunk, chains=len(tips)):
            request = super()._request([trunk], wanted=(), prefill=True)  # once, rather than in each chain
        else:
            request = super()._request(tips, wanted, prefill)
        if request is None:
            return None
        if request.is_prefill:
            request = request._replace(nodes=self._next_stride(request))
        if self._refusable:
            self._prepare_to_go_back(request)
        return request

    def _is_read_first(self, trunk: Node, chains: int) -> bool:
        return self.unread(trunk) * chains > self.inline_prefill or self._lacks_a_piece(trunk)

    def _next_stride(self, request: Request) -> dict[Node, list[int]]:
        """A prefill pauses wherever a checkpoint is to be saved."""
        nodes = {}
        rows = 0
        for node, slots in request.nodes.items():
            nodes[node] = slots
            rows += len(slots)
            may_pause = node.position in self._checkpoint_positions or rows >= LONGEST_PREFILL
            if may_pause and not spans.goes_on(node.token):
                break
        return nodes

    def _prepare_to_go_back(self, request: Request) -> None:
        """Save each slot that is about to read tokens which may be refused, and which no rewind could take back."""
        chains: dict[int, list[Node]] = {}
        for node, slots in request.nodes.items():
            for slot in slots:
                chains.setdefault(slot, []).append(node)
        rewinds = not request.is_prefill and self.model.can_rewind([len(chain) for chain in chains.values()])
        for slot, chain in chains.items():
            last_to_stay = chain[0] if rewinds else chain[-1]  # a rewind keeps at least the chain's first row
            end = self.table.end(slot)
            if end is None or self._unsettled(end) or not self._unsettled(last_to_stay):
                continue
            if end not in self._for_refusals and end not in self._for_later_prompts:
                self._for_refusals[end] = self.model.save(slot)

    def _unsettled(self, node: Node) -> bool:
        """Whether it lies below a root."""
        return self._root_of(node) not in (None, node)

    def _checkpoints(self) -> dict[Node, Checkpoint]:
        return self._for_later_prompts | self._for_refusals

    def _last_checkpointed(self, node: Node | None) -> Node | None:
        checkpoints = self._checkpoints()
        if node is None or not checkpoints:
            return None
        return next((step for step in node.back_to(0) if step in checkpoints), None)

    def _fork(self, source: int) -> int:
        slot = self.table.add(self.pool.take())
        end = self.table.end(source)
        if end:
            self.model.fork(source, slot)
            self.table.hold(slot, self.visibility.path(end))
        return slot

    def _go_back(self, slot: int, end: Node | None) -> None:
        """To `end`, or to the last checkpoint before it, or else to the start."""
        if end is self.table.end(slot):
            return
        saved = self._last_checkpointed(end)
        if saved and self.model.restore(slot, self._checkpoints()[saved], self.visibility.position_after(saved)):
            self.table.forget(slot, saved)
        else:
            self.table.roll_back(slot, None)
