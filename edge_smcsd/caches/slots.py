"""Which of a reply's tokens a model sees, and which of them each of its sequence slots holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..smc.node import Node
from .pool import SlotPool


def _count(ranges: Sequence[range], length: int) -> int:
    """How many of the first `length` positions lie in them."""
    return sum(min(max(0, length - one.start), len(one)) for one in ranges)


@dataclass(frozen=True)
class Visibility:
    """The model sees all positions but the skipped ones. Those after them close up."""

    skipped: tuple[range, ...] = ()  # in order, and apart
    stalled: tuple[range, ...] = ()  # rows of pictures that it sees, and gives no positions of their own

    def seen(self, length: int) -> int:
        """How many of the first `length` tokens it sees."""
        return length - _count(self.skipped, length) if self.skipped else length

    def position(self, length: int) -> int:
        """Its own position for the token that follows so many."""
        return self.seen(length) - _count(self.stalled, length) if self.stalled else self.seen(length)

    def length(self, end: Node | None) -> int:
        """The tokens that it sees up to this node, and with it."""
        return self.seen(end.position + 1) if end else 0

    def position_after(self, end: Node | None) -> int:
        return self.position(end.position + 1) if end else 0

    def path(self, end: Node | None, after: Node | None = None) -> list[Node]:
        """The nodes that it sees below `after`, down to `end`."""
        if end is None:
            return []
        first = after.position + 1 if after else 0
        nodes = end.since(first)
        for hidden in reversed(self.skipped):
            del nodes[max(0, hidden.start - first) : max(0, hidden.stop - first)]
        return nodes

    def without(self, stretch: range) -> "Visibility":
        """With a stretch of what it sees now skipped too."""
        if not stretch:
            return self
        hidden = range(self._place_of(stretch.start), self._place_of(stretch.stop))
        apart = [one for one in self.skipped if one.start not in hidden]
        return Visibility(skipped=tuple(sorted([*apart, hidden], key=lambda one: one.start)))

    def _place_of(self, seen: int) -> int:
        """In the whole text, of the token that it sees after so many others."""
        place = seen
        for hidden in self.skipped:
            if hidden.start <= place:
                place += len(hidden)
        return place


class SlotTable:
    """Each slot holds one path from the start of the text. None stands for the end of an empty one."""

    def __init__(self, pool: SlotPool, visibility: Visibility) -> None:
        self._pool = pool
        self._visibility = visibility
        self._ends: dict[int, Node | None] = {}
        self._holders: dict[Node, int] = {}  # a bit for each slot that holds the node

    @property
    def slots(self) -> list[int]:
        """Oldest first."""
        return list(self._ends)

    @property
    def cells(self) -> int:
        return len(self._holders)

    def __len__(self) -> int:
        return len(self._ends)

    def __contains__(self, node: Node) -> bool:
        return node in self._holders

    def end(self, slot: int) -> Node | None:
        return self._ends[slot]

    def holders(self, node: Node, among: Sequence[int] | None = None) -> list[int]:
        bits = self._holders[node]
        slots = self._ends if among is None else among
        return [slot for slot in slots if bits >> slot & 1]

    def any_holder(self, node: Node) -> int:
        return self._holders[node].bit_length() - 1

    def slot_ending(self, end: Node) -> int | None:
        return next((slot for slot, last in self._ends.items() if last is end), None)

    def deepest(self, node: Node | None, slot: int | None = None) -> Node | None:
        """The last node on a path that this slot holds, or that any does."""
        if not self._holders:
            return None
        bits = -1 if slot is None else 1 << slot
        while node and not self._holders.get(node, 0) & bits:
            node = node.parent
        return node

    def add(self, slot: int) -> int:
        """Take over a slot from the pool. It counts as empty until `hold` says otherwise."""
        self._ends[slot] = None
        return slot

    def hold(self, slot: int, nodes: Iterable[Node]) -> None:
        """The model has added these to the slot."""
        for node in nodes:
            self._holders[node] = self._holders.get(node, 0) | 1 << slot
            self._ends[slot] = node

    def extend(self, slots: Iterable[int], node: Node) -> None:
        """The model has added one node to all these slots."""
        bits = self._holders.get(node, 0)
        for slot in slots:
            bits |= 1 << slot
            self._ends[slot] = node
        self._holders[node] = bits

    def forget(self, slot: int, end: Node | None) -> None:
        """The model has taken the slot back to `end`."""
        for node in self._visibility.path(self._ends[slot], after=end):
            others = self._holders.pop(node) & ~(1 << slot)
            if others:
                self._holders[node] = others
        self._ends[slot] = end

    def roll_back(self, slot: int, end: Node | None) -> None:
        """Have the model drop the slot's cells after `end`."""
        if self._ends[slot] is not end:
            self._pool.model.trim(slot, self._visibility.position_after(end))
            self.forget(slot, end)

    def release(self, slot: int) -> None:
        self.roll_back(slot, None)
        del self._ends[slot]
        self._pool.release(slot)
