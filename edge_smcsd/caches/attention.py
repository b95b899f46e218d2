"""A KV cache has a cell for each token, which any slots may share. A fork or a rollback only changes tags."""

from collections.abc import Sequence

from ..smc.node import Node
from .model import CACHED_CONVERSATIONS
from .pool import Prefix
from .view import CacheView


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
            self.model.share(source.slot, slot, 0, len(path))
        self.slots = [slot]
        self.table.add(slot)
        self.table.hold(slot, path)

    def place(self, tips: Sequence[Node]) -> None:
        table = self.table
        ends = [table.deepest(tip) for tip in tips]
        most_slots = max(len(tips), self._most_slots) if tips else 0
        if ends == [table.end(slot) for slot in self.slots] and len(table) <= most_slots:
            return

        assigned = self._slots_that_hold(ends)
        for branch, slot in assigned.items():
            table.roll_back(slot, ends[branch])
        taken = set(assigned.values())
        idle = [slot for slot in table.slots if slot not in taken]
        for branch, end in enumerate(ends):
            if branch not in assigned:
                assigned[branch] = idle.pop(0) if idle else table.add(self.pool.take())
                self._fork(assigned[branch], end)
        self.slots = [assigned[branch] for branch in range(len(tips))]

        # A new slot would have to be tagged on the whole context, so spare ones keep what they share with a live one.
        spare = most_slots - len(tips)
        for slot in idle[:spare]:
            table.roll_back(slot, table.deepest(ends[0], slot))
        for slot in idle[spare:]:
            table.release(slot)

    def _slots_that_hold(self, ends: Sequence[Node | None]) -> dict[int, int]:
        """By branch, a slot that holds its path already, as long as there is one. The deepest paths choose first.

        So a cell that is still wanted always keeps a holder, and no cycle of copies can arise.
        """
        held = {branch: end for branch, end in enumerate(ends) if end}
        idle = self.table.slots
        assigned = {}
        for branch in sorted(held, key=lambda branch: -held[branch].position):
            holders = self.table.holders(held[branch], among=idle)
            if holders:
                assigned[branch] = holders[0]
                idle.remove(holders[0])
        return assigned

    def _fork(self, slot: int, end: Node | None) -> None:
        """Make the slot hold the path to `end`, which another slot holds."""
        shared = self.table.deepest(end, slot)
        self.table.roll_back(slot, shared)
        if end and end is not shared:
            source = max(self.table.holders(end))
            self.model.share(source, slot, self.visibility.length(shared), self.visibility.length(end))
            self.table.hold(slot, self.visibility.path(end, after=shared))
