"""A reply's view of one model's cache: a slot for each particle. A kind of cache fills in the abstract part."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from ..smc.node import Node
from ..smc.round import Logits, Steps
from .model import Row
from .pool import Prefix, SlotPool

RIDE_ALONG = 24  # unread tokens that may join a round's batch; more are prefilled first


class Request(NamedTuple):
    """Answered with the wanted logits, or with None if the view was cleared meanwhile, to make room."""

    view: "CacheView"
    nodes: dict[Node, list[int]]  # parents first, each with the slots that pass through it
    wanted: Collection[Node]  # none in a prefill, which may be served in part

    def rows(self, chunk: int) -> list[Row]:
        nodes = list(self.nodes)[: None if self.wanted else chunk]
        return [self.view.row(node, self.nodes[node], node in self.wanted) for node in nodes]


class CacheView(ABC):
    conversations: ClassVar[int]  # that the pool may keep
    shares_rows: ClassVar[bool] = True  # whether branches cost a row only where they differ
    pads: ClassVar[bool] = False  # whether its batches may take filler rows
    ride_along = RIDE_ALONG

    @abstractmethod
    def place(self, tips: Sequence[Node]) -> None:
        """Fork and roll back, until there is a slot for each tip, holding a prefix of its path. `evaluate` reads on."""

    @abstractmethod
    def reusable(self, source: Prefix, shared: int) -> int:
        """How many of its tokens can serve a prompt that shares its first `shared`."""

    @abstractmethod
    def reuse(self, source: Prefix, path: list[Node]) -> None:
        """Begin with these tokens of a kept conversation, or of a running reply."""

    def __init__(self, pool: SlotPool) -> None:
        self.pool, self.model = pool, pool.model
        self.slots: list[int] = []  # by branch
        self.most_slots = 1  # that it may keep in all, when fewer are in use
        self.steps, self.seconds = 0, 0.0  # batches that gave logits, and the time in all batches
        self.states: dict[Node, np.ndarray] = {}  # hidden ones, until the head that reads them drops them
        self.keeps_states = False
        self.short = False  # whether the logits of the model's short list will do
        self.landmarks: Collection[int] = ()  # the positions after which a later prompt is likely to part from this one
        self._roots: Sequence[Node] = ()
        self._holders: dict[Node, int] = {}  # a bit for each slot that holds the node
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
            self.leave()
            self._skipped = positions

    def seen(self, length: int) -> int:
        """How many of the first `length` tokens the model sees. It is also the model's position for the next one."""
        return length - min(max(0, length - self._skipped.start), len(self._skipped))

    def unread(self, tip: Node) -> int:
        return self._length(tip) - self._length(self._deepest(tip))

    def room(self, trunk: int, branches: list[Node]) -> int:
        """The cells that are left beside a trunk of this length, and the nodes of each particle beyond it."""
        return self.model.cells - self.seen(trunk) - len(set(branches))

    def slot_ending(self, end: Node | None) -> int | None:
        return next((slot for slot, last in self._ends.items() if last is end), None)

    def resume(self, tip: Node) -> Node:
        """Share whatever the pool holds of the path before `tip`. Gives the node from which the target must read."""
        path = self._path(tip)[:-1]
        source, length = self.pool.recall(tokens := np.array([node.token for node in path], np.int32), self.reusable)
        if source:
            self.reuse(source, path[:length])
        self.pool.running[self] = partial(self._so_far, tokens)
        return tip

    def _so_far(self, prompt: np.ndarray) -> Prefix | None:
        slot = max(self._ends, key=lambda slot: self._length(self._ends[slot]), default=None)
        # The slot may hold more than the prompt, for which stands a token that no other has.
        tokens = np.append(prompt, np.int32(-1))
        return None if slot is None else Prefix(slot, tokens[: self._length(self._ends[slot])], {})

    def leave(self) -> None:
        """Give every cell back."""
        self.pool.running.pop(self, None)
        self.place([])

    def settle(self, roots: Sequence[Node], refusable: bool) -> None:
        """A round has ended here. With `refusable`, the next one may take back what is read beyond."""
        self._roots = roots

    def retire(self, tip: Node) -> None:
        """Hand the path to `tip` to the pool, for a later turn, and free the rest."""
        self.most_slots = 1
        self.pool.running.pop(self, None)
        self.place([tip] if self.cells else [])
        for slot, end in self._ends.items():
            tokens = [node.token for node in self._path(end)] if end else []
            stops = [self.seen(position + 2) for position in self.landmarks]  # a head needs a token more
            self.pool.keep(slot, np.array(tokens, np.int32), self.conversations, stops)
        self.slots, self._ends, self._holders, self.states = [], {}, {}, {}

    def prefill(self, tip: Node) -> Steps[None]:
        """Read all before `tip`, whose logits the first round needs."""
        if tip.parent:
            yield from self.evaluate([tip.parent], (), prefill=True)

    def evaluate(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool = False) -> Steps[Logits]:
        """Read up to the particles' tips that are wanted, and give the logits of all wanted nodes on the way."""
        while request := self._request(tips, wanted, prefill):
            if (logits := (yield request)) is not None and request.wanted:
                self.steps += 1
                return dict(zip((node for node in request.nodes if node in wanted), logits))
        return {}

    def row(self, node: Node, slots: list[int], wanted: bool) -> Row:
        return Row(node.token, self.seen(node.position), slots, wanted, short=self.short)

    def record(self, request: Request, rows: Sequence[Row], seconds: float, states: np.ndarray | None = None) -> None:
        """These rows of a request have run."""
        self.seconds += seconds
        for node, row in zip(request.nodes, rows):
            for slot in row.sequences:
                self._hold(slot, [node])
        if self.keeps_states and states is not None:
            self.states.update(zip(request.nodes, states.copy()))

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        self.place(tips)
        missing: dict[Node, list[int]] = {}
        for slot, tip in zip(self.slots, tips):
            if prefill or tip in wanted:
                for node in self._path(tip, end.position + 1 if (end := self._ends[slot]) else 0):
                    missing.setdefault(node, []).append(slot)
        if not (missing := dict(sorted(missing.items(), key=lambda item: item[0].position))):
            return None
        behind = {node: slots for node, slots in missing.items() if node not in wanted}
        rows = len(behind) if self.shares_rows else sum(map(len, behind.values()))
        return Request(self, behind, ()) if prefill or rows > self.ride_along else Request(self, missing, wanted)

    def _root_of(self, node: Node) -> Node | None:
        """The root that a node is, or descends from; None for one that comes before the roots."""
        return next((root for root in self._roots if node.ancestor(root.position) is root), None)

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
        if (last := self._ends.get(slot)) and last is not end:
            self.model.trim(slot, self._length(end))
        self._forget(slot, end)

    def _forget(self, slot: int, end: Node | None) -> None:
        """The slot has gone back to `end`."""
        last, self._ends[slot] = self._ends.get(slot), end
        for node in self._path(last, end.position + 1 if end else 0) if last else ():
            if others := self._holders.pop(node) & ~(1 << slot):
                self._holders[node] = others

    def _length(self, end: Node | None) -> int:
        return self.seen(end.position + 1) if end else 0

    def _release(self, slot: int) -> None:
        self._roll_back(slot, None)
        del self._ends[slot]
        self.pool.release(slot)
