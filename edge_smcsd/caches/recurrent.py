"""A recurrent or hybrid model sums its tokens up in one state, which cannot be cut back or shared in part."""

from collections.abc import Sequence

from ..smc.node import Node
from .view import CacheView


class RecurrentView(CacheView):
    speculates, conversations = False, 2  # each holds a whole state

    def reusable(self, kept: int, shared: int) -> int:
        return shared if shared == kept else 0

    def place(self, tips: Sequence[Node]) -> None:
        """There is one particle, and to go back it starts again."""
        if self.slots and not (tips and self._deepest(tips[0]) is self._ends[self.slots[0]]):
            self._release(self.slots.pop())
        if tips and not self.slots:
            self.slots = [self.pool.take()]
            self._ends[self.slots[0]] = None
