"""A KV cache has a cell for each token, which any slots may share. A fork or a rollback only changes tags."""

from collections.abc import Collection, Sequence

from ..smc.node import Node
from .model import CACHED_CONVERSATIONS
from .pool import Prefix
from .view import CacheView, Request


class AttentionView(CacheView):
    conversations = CACHED_CONVERSATIONS
    pads = True

    def reusable(self, source: Prefix, shared: int) -> int:
        return shared

    def reuse(self, source: Prefix, path: list[Node]) -> None:
        """A kept conversation that the prompt continues is taken over. Any other shares its cells."""
        if source.slot in self.pool.kept and len(path) == len(source.tokens):
            slot = source.slot
            self.pool.reclaim(slot)
        else:
            slot = self.pool.take()
            self.model.share(source.slot, slot, 0, self.visibility.position_after(path[-1]))
        self.slots = [slot]
        self.table.add(slot)
        self.table.hold(slot, path)

    def begin_round(self, roots: Sequence[Node], most_branches: int) -> None:
        """A new slot would have to be tagged on the whole context, so spare ones keep their part of the trunk."""
        super().begin_round(roots, most_branches)
        table = self.table
        for slot in self._spare_slots():
            table.roll_back(slot, table.deepest(table.end(slot), self.slots[0]))

    def place(self, tips: Sequence[Node]) -> None:
        table = self.table
        ends = [table.deepest(tip) for tip in tips]
        idle = table.slots
        assigned = self._slots_that_hold(ends, idle)
        for branch, slot in assigned.items():
            table.roll_back(slot, ends[branch])
        for branch, end in enumerate(ends):
            if branch not in assigned:
                assigned[branch] = idle.pop(0) if idle else table.add(self.pool.take())
                self._fork(assigned[branch], end)
        self.slots = [assigned[branch] for branch in range(len(tips))]

        spare = max(0, self._most_slots - len(tips)) if tips else 0
        for slot in idle[spare:]:
            table.release(slot)

    def _spare_slots(self) -> list[int]:
        return [slot for slot in self.table.slots if slot not in self.slots]

    def _slots_that_hold(self, ends: Sequence[Node | None], idle: list[int]) -> dict[int, int]:
        """By branch, a slot that holds its path already, as long as there is one. It is taken out of `idle`.

        After those that end just there, the deepest paths choose first. So a cell that is still wanted always keeps a
        holder, and no cycle of copies can arise.
        """
        table = self.table
        by_end = {table.end(slot): slot for slot in reversed(idle)}
        assigned = {}
        others = {}
        for branch, end in enumerate(ends):
            if end in by_end:
                assigned[branch] = by_end.pop(end)
                idle.remove(assigned[branch])
            elif end:
                others[branch] = end
        for branch in sorted(others, key=lambda branch: -others[branch].position):
            holders = table.holders(others[branch], among=idle)
            if holders:
                assigned[branch] = holders[0]
                idle.remove(holders[0])
        return assigned

    def _fork(self, slot: int, end: Node | None) -> None:
        """Make the slot hold the path to `end`, which another slot holds."""
        table = self.table
        shared = table.deepest(end, slot)
        table.roll_back(slot, shared)
        if end and end is not shared:
            start = self.visibility.position_after(shared)
            self.model.share(table.any_holder(end), slot, start, self.visibility.position_after(end))
            table.hold(slot, self.visibility.path(end, after=shared))

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        request = super()._request(tips, wanted, prefill)
        if request and request.shape and request.shape.rows >= len(request.nodes):
            self._add_spare_slots(request.nodes, request.shape.slots)
        return request

    def _add_spare_slots(self, nodes: dict[Node, list[int]], count: int) -> None:
        """Spare slots read the first row too. Empty ones would not do, since a graph's size counts each one's cells."""
        lacking = count - len({slot for slots in nodes.values() for slot in slots})
        spare = self._spare_slots() if lacking > 0 else []
        if not 0 < lacking <= len(spare) + max(0, self._most_slots - len(self.table)):
            return
        riders = next(iter(nodes.values()))
        before = self.table.end(riders[0])
        for _ in range(lacking):
            slot = spare.pop(0) if spare else self.table.add(self.pool.take())
            self._fork(slot, before)
            riders.append(slot)
