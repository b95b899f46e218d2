"""A KV cache has a cell for each token, which any slots may share. A fork or a rollback only changes tags."""

from collections.abc import Sequence

from ..smc.node import Node
from .model import CACHED_CONVERSATIONS
from .pool import Prefix
from .view import CacheView


class AttentionView(CacheView):
    conversations, pads = CACHED_CONVERSATIONS, True

    def reusable(self, source: Prefix, shared: int) -> int:
        return shared

    def reuse(self, source: Prefix, path: list[Node]) -> None:
        if source.slot in self.pool.kept and len(path) == len(source.tokens):
            self.pool.reclaim(slot := source.slot)
        else:
            self.model.share(source.slot, slot := self.pool.take(), 0, len(path))
        self.slots = [slot]
        self._hold(slot, path)

    def place(self, tips: Sequence[Node]) -> None:
        """Slots go to the deepest paths first, each preferring one that holds its path already.

        So a cell that is still wanted always keeps a holder, and no cycle of copies can arise.
        """
        wanted = [self._deepest(tip) for tip in tips]
        if wanted == [self._ends[slot] for slot in self.slots] and self.held <= max(
            len(tips), self.most_slots * bool(tips)
        ):
            return
        idle, assigned = list(self._ends), {}
        for i, node in sorted(enumerate(wanted), key=lambda item: -item[1].position if item[1] else 1):
            if node and (slot := next((s for s in idle if self._holders[node] >> s & 1), None)) is not None:
                idle.remove(slot)
                assigned[i] = slot
        for i, slot in assigned.items():
            self._roll_back(slot, wanted[i])
        for i, node in enumerate(wanted):
            if i not in assigned:
                assigned[i] = idle.pop(0) if idle else self.pool.take()
                self._fork(assigned[i], node)
        # A new slot would have to be tagged on the whole context, so spare ones keep what they share with a live one.
        spare = max(0, self.most_slots - len(tips)) if tips else 0
        for slot in idle[:spare]:
            self._roll_back(slot, self._deepest(wanted[0], 1 << slot))
        for slot in idle[spare:]:
            self._release(slot)
        self.slots = [assigned[i] for i in range(len(tips))]

    def _fork(self, slot: int, end: Node | None) -> None:
        shared = self._deepest(end, 1 << slot)
        self._roll_back(slot, shared)
        if end and end is not shared:
            start, source = shared.position + 1 if shared else 0, self._holders[end].bit_length() - 1
            self.model.share(source, slot, self.seen(start), self.seen(end.position + 1))
            self._hold(slot, self._path(end, start))
