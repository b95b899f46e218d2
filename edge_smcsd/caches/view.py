"""A reply's view of one model's cache: a slot for each branch. A kind of cache fills in the abstract part."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from ..smc.node import Node
from ..smc.round import Logits, Steps
from .hidden import HiddenStates
from .model import BatchShape, Row
from .pool import Prefix, SlotPool
from .slots import SlotTable, Visibility
from .spans import Media, Viewer

INLINE_PREFILL = 24  # unread tokens that may join a round's batch; more are prefilled first
_UNSHARED = np.int32(-1)  # a token that no prompt has


class Request(NamedTuple):
    """Answered with the wanted logits, or with None if the view was cleared meanwhile, to make room."""

    view: "CacheView"
    nodes: dict[Node, list[int]]  # parents first, each with the slots that pass through it
    wanted: Collection[Node]  # none in a prefill, which may be served in part
    shape: BatchShape | None = None  # that the batch should be filled up to

    @property
    def is_prefill(self) -> bool:
        return not self.wanted

    def rows(self, chunk: int) -> list[Row]:
        """All, or of a prefill the first `chunk`. A piece of a picture goes whole, and by itself."""
        count = self.view.media.stride(next(iter(self.nodes)).position, chunk) if self.is_prefill else None
        nodes = itertools.islice(self.nodes.items(), count)
        return [self.view.row(node, slots, wanted=node in self.wanted) for node, slots in nodes]


class CacheView(ABC):
    conversations: ClassVar[int]  # that the pool may keep
    shares_rows: ClassVar[bool] = True  # whether branches cost a row only where they differ
    pads: ClassVar[bool] = False  # whether its batches may take filler rows
    borrows_cells: ClassVar[bool] = False  # whether its rows need room in the target's cache
    inline_prefill: ClassVar[int] = INLINE_PREFILL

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
        self.pool = pool
        self.model = pool.model
        self.visibility = Visibility()
        self.table = SlotTable(pool, self.visibility)
        self.slots: list[int] = []  # by branch
        self.media = Media()  # that it reads as such
        self._viewer = Viewer()
        self._most_slots = 1  # that it may keep in all, when fewer are in use
        self._shape: BatchShape | None = None
        self._roots: Sequence[Node] = ()
        self._checkpoint_positions: Collection[int] = ()
        self._hidden: HiddenStates | None = None

    @property
    def cells(self) -> int:
        return self.table.cells

    @property
    def claimed_slots(self) -> int:
        """Those that it has, or may take before the round ends."""
        return max(len(self.table), self._most_slots)

    def keep_hidden_states(self) -> HiddenStates:
        """Of every row from now on, for a head to read."""
        self._hidden = HiddenStates()
        return self._hidden

    def show(self, media: Media, viewer: Viewer) -> None:
        """Those of the prompt, before any of it is read. Only a target can read them."""
        self.media = media
        self._viewer = viewer
        self.see(Visibility(stalled=media.stalled))

    def see(self, visibility: Visibility) -> None:
        """All particles must share what it hides. Later positions close up, so after a change all is read again."""
        if visibility != self.visibility:
            self.leave()
            self.visibility = visibility
            self.table = SlotTable(self.pool, self.visibility)

    def unread(self, tip: Node) -> int:
        return self.visibility.length(tip) - self.visibility.length(self.table.deepest(tip))

    def room(self, trunk: int, branches: list[Node]) -> int:
        """The cells that are left beside a trunk of this length, and the nodes of each particle beyond it."""
        return self.model.cells - self.visibility.seen(trunk) - len(set(branches))

    def resume(self, tip: Node, checkpoint_positions: Collection[int] = ()) -> Node:
        """Share whatever the pool holds of the path before `tip`. Gives the node from which the target must read.

        A later prompt is likely to part from this one after each of the `checkpoint_positions`.
        """
        self._checkpoint_positions = checkpoint_positions
        path = self.visibility.path(tip)[:-1]
        tokens = _tokens(path)
        found = self.pool.recall(tokens, self.reusable)
        if found:
            self.reuse(found.source, path[: found.length])
        self.pool.running[self] = partial(self._so_far, tokens)
        return tip

    def _so_far(self, prompt: np.ndarray) -> Prefix | None:
        """What other replies may share of the prompt that this one is reading."""
        lengths = {slot: self.visibility.length(self.table.end(slot)) for slot in self.table.slots}
        if not lengths:
            return None
        slot = max(lengths, key=lengths.__getitem__)
        # The slot may hold more than the prompt, and one more token stands for all of that.
        tokens = np.append(prompt, _UNSHARED)
        return Prefix(slot=slot, tokens=tokens[: lengths[slot]], checkpoints={})

    def begin_round(self, roots: Sequence[Node], most_branches: int) -> None:
        self._most_slots = most_branches
        self.place(roots)

    def expect(self, shape: BatchShape | None) -> None:
        """Its next batches should have this shape, so that llama.cpp can keep their graph."""
        self._shape = shape

    def settle(self, roots: Sequence[Node], refusable: bool) -> None:
        """A round has ended here. With `refusable`, the next one may take back what is read beyond."""
        self._roots = roots

    def leave(self) -> None:
        """Give every cell back."""
        self.pool.running.pop(self, None)
        self.place([])

    def retire(self, tip: Node) -> None:
        """Hand the path to `tip` to the pool, for a later turn, and free the rest."""
        self._most_slots = 1
        self.pool.running.pop(self, None)
        self.place([tip] if self.cells else [])
        # The length up to each position, and the one token more that a head needs.
        stops = [self.visibility.seen(position + 2) for position in self._checkpoint_positions]
        for slot in self.table.slots:
            self.pool.keep(slot, _tokens(self.visibility.path(self.table.end(slot))), self.conversations, stops)
        self.slots = []
        self.table = SlotTable(self.pool, self.visibility)
        if self._hidden is not None:
            self._hidden.clear()

    def prefill(self, tip: Node) -> Steps[None]:
        """Read all before `tip`, whose logits the first round needs."""
        if tip.parent:
            yield from self.evaluate([tip.parent], wanted=(), prefill=True)

    def evaluate(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool = False) -> Steps[Logits]:
        """Read up to the particles' tips that are wanted, and give the logits of all wanted nodes on the way."""
        while request := self._request(tips, wanted, prefill):
            logits = yield request
            if logits is not None and not request.is_prefill:
                answered = [node for node in request.nodes if node in wanted]
                return dict(zip(answered, logits))
        return {}

    def row(self, node: Node, slots: list[int], wanted: bool) -> Row:
        row = Row(node.token, self.visibility.position(node.position), slots, wants_logits=wanted)
        piece = self.media.pieces.get(node.position)
        return row._replace(piece=partial(piece.embedded, self._viewer, row.position)) if piece else row

    def record(self, request: Request, rows: Sequence[Row], states: np.ndarray | None = None) -> None:
        """These rows of a request have run."""
        for node, row in zip(request.nodes, rows):
            self.table.extend(row.sequences, node)
        self._viewer.rows_under_way = 0
        if self._hidden is not None and states is not None:
            self._hidden.add(request.nodes, states)

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        """The next batch on the way: all that is missing, or first a prefill if too much of that is not wanted."""
        self.place(tips)
        missing: dict[Node, list[int]] = {}
        for slot, tip in zip(self.slots, tips):
            if prefill or tip in wanted:
                for node in self.visibility.path(tip, after=self.table.end(slot)):
                    missing.setdefault(node, []).append(slot)
        if not missing:
            return None
        missing = {node: missing[node] for node in sorted(missing, key=lambda node: node.position)}
        behind = {node: slots for node, slots in missing.items() if node not in wanted}
        rows_behind = len(behind) if self.shares_rows else sum(map(len, behind.values()))
        if prefill or rows_behind > self.inline_prefill or any(node.position in self.media.pieces for node in behind):
            return Request(self, nodes=behind, wanted=())
        return Request(self, nodes=missing, wanted=wanted, shape=self._shape)

    def _lacks_a_piece(self, tip: Node) -> bool:
        read = self.visibility.length(self.table.deepest(tip))
        return any(start >= read for start in self.media.pieces)

    def _root_of(self, node: Node) -> Node | None:
        """The root that a node is, or descends from; None for one that comes before the roots."""
        return next((root for root in self._roots if node.ancestor(root.position) is root), None)


def _tokens(path: Sequence[Node]) -> np.ndarray:
    return np.array([node.token for node in path], np.int32)
