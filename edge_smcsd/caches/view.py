"""A reply's view of one model's cache: a slot for each particle. A kind of cache fills in the abstract part."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from ..smc.node import Node
from ..smc.round import Logits, Steps
from .model import Row
from .pool import SlotPool

RIDE_ALONG = 24  # unread tokens that may join a round's batch; more are prefilled first


class Request(NamedTuple):
    """Answered with the wanted logits, or with None if the view was cleared meanwhile, to make room."""

    view: "CacheView"
    nodes: dict[Node, list[int]]  # parents first, each with the slots that pass through it
    wanted: Collection[Node]  # none in a prefill, which may be served in part

    def rows(self, chunk: int) -> list[Row]:
        nodes = list(self.nodes)[: None if self.wanted else chunk]
        return [Row(node.token, self.view.seen(node.position), self.nodes[node], node in self.wanted) for node in nodes]


class CacheView(ABC):
    speculates: ClassVar[bool]  # whether particles may branch, and go back without reading everything again
    conversations: ClassVar[int]  # that the pool may keep

    @abstractmethod
    def place(self, tips: Sequence[Node]) -> None:
        """Fork and roll back, until there is a slot for each tip, holding a prefix of its path. `evaluate` reads on."""

    @abstractmethod
    def reusable(self, kept: int, shared: int) -> int:
        """How many tokens of a kept conversation can serve a prompt that shares its first `shared`."""

    def __init__(self, pool: SlotPool) -> None:
        self.pool, self.model = pool, pool.model
        self.slots: list[int] = []  # by branch
        self.most_slots = 1  # that it may keep in all, when fewer are in use
        self.steps, self.seconds = 0, 0.0  # batches that gave logits, and the time in all batches
        self._holders: dict[Node, int] = {}  # a node has one cell at most: a bit for each slot that holds it
        self._ends: dict[int, Node | None] = {}  # the last node that each slot holds
        self._skipped = range(0)

    @property
    def cells(self) -> int:
        return len(self._holders)

    @property
    def held(self) -> int:
        return len(self._ends)

    def skip(self, positions: range) -> None:
        """Hide these positions, which all particles must share. The later ones close up, so they are read again."""
        if positions != self._skipped:
            self.place([])
            self._skipped = positions

    def seen(self, length: int) -> int:
        """How many of the first `length` tokens the model sees. It is also the model's position for the next one."""
        return length - min(max(0, length - self._skipped.start), len(self._skipped))

    def unread(self, tip: Node) -> int:
        held = self._deepest(tip)
        return self.seen(tip.position + 1) - self.seen(held.position + 1 if held else 0)

    def resume(self, tip: Node) -> None:
        """Take over whatever the pool kept of the path before `tip`."""
        path = self._path(tip)[:-1]
        if recalled := self.pool.recall(np.array([node.token for node in path], np.int32), self.reusable):
            slot, length = recalled
            self.slots = [slot]
            self._hold(slot, path[:length])

    def retire(self, tip: Node) -> None:
        """Hand the path to `tip` to the pool, for a later turn, and free the rest."""
        self.most_slots = 1
        self.place([tip] if self.cells else [])
        for slot, end in self._ends.items():
            tokens = [node.token for node in self._path(end)] if end else []
            self.pool.keep(slot, np.array(tokens, np.int32), self.conversations)
        self.slots, self._ends, self._holders = [], {}, {}

    def prefill(self, tip: Node) -> Steps[None]:
        """Read all before `tip`, whose logits the first round needs."""
        if tip.parent:
            yield from self.evaluate([tip.parent], (), prefill=True)

    def evaluate(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool = False) -> Steps[Logits]:
        """Read up to the particles' tips that are wanted, and give the logits of all wanted nodes on the way."""
        while True:
            self.place(tips)
            missing: dict[Node, list[int]] = {}
            for slot, tip in zip(self.slots, tips):
                if prefill or tip in wanted:
                    for node in self._path(tip, end.position + 1 if (end := self._ends[slot]) else 0):
                        missing.setdefault(node, []).append(slot)
            if not (missing := dict(sorted(missing.items(), key=lambda item: item[0].position))):
                return {}
            behind = {node: slots for node, slots in missing.items() if node not in wanted}
            if prefill or len(behind) > RIDE_ALONG:
                yield Request(self, behind, ())
            elif (logits := (yield Request(self, missing, wanted))) is not None:
                self.steps += 1
                return dict(zip((node for node in missing if node in wanted), logits))

    def record(self, request: Request, rows: Sequence[Row], seconds: float) -> None:
        """These rows of a request have run."""
        self.seconds += seconds
        for node, row in zip(request.nodes, rows):
            for slot in row.sequences:
                self._hold(slot, [node])

    def _path(self, end: Node, start: int = 0) -> list[Node]:
        return [node for node in end.since(start) if node.position not in self._skipped]

    def _deepest(self, node: Node | None, slots: int = -1) -> Node | None:
        """The last node on a path that any of these slots, as bits, holds."""
        while node and not self._holders.get(node, 0) & slots:
            node = node.parent if self._holders else None
        return node

    def _hold(self, slot: int, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._holders[node], self._ends[slot] = self._holders.get(node, 0) | 1 << slot, node

    def _roll_back(self, slot: int, end: Node | None) -> None:
        last, self._ends[slot] = self._ends.get(slot), end
        if last and last is not end:
            self.model.trim(slot, self.seen(end.position + 1) if end else 0)
            for node in self._path(last, end.position + 1 if end else 0):
                if others := self._holders.pop(node) & ~(1 << slot):
                    self._holders[node] = others

    def _release(self, slot: int) -> None:
        self._roll_back(slot, None)
        del self._ends[slot]
        self.pool.release(slot)
