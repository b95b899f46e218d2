"""Who holds which KV cells: the owner of a model's sequence ids, and each reply's share of them."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..smc.protocol import CACHED_CONVERSATIONS, CACHED_STATES, SEQUENCE_IDS, Model, Row
from ..smc.trie import Node


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class Pool:
    """One model's sequence ids. Finished conversations keep theirs until the room is needed."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._most_kept = CACHED_CONVERSATIONS if model.can_rewind else CACHED_STATES
        self.free = set(range(SEQUENCE_IDS))
        self.kept: dict[int, np.ndarray] = {}  # the tokens under each id, least recently used first

    def take(self) -> int:
        sequence = min(self.free)
        self.free.remove(sequence)
        return sequence

    def release(self, sequence: int) -> None:
        self.model.trim(sequence, 0)
        self.kept.pop(sequence, None)
        self.free.add(sequence)

    def keep(self, sequence: int, tokens: np.ndarray) -> None:
        for other, older in list(self.kept.items()):
            if _shared_length(older, tokens) == len(older):
                self.release(other)
        self.kept[sequence] = tokens
        if len(self.kept) > self._most_kept:
            self.evict()

    def evict(self) -> bool:
        if not self.kept:
            return False
        self.release(next(iter(self.kept)))
        return True

    def recall(self, tokens: np.ndarray) -> tuple[int, int] | None:
        """A sequence that holds the longest kept prefix of `tokens`, and that prefix's length."""
        lengths = {sequence: _shared_length(kept, tokens) for sequence, kept in self.kept.items()}
        if not self.model.can_rewind:
            lengths = {sequence: length for sequence, length in lengths.items() if length == len(self.kept[sequence])}
        source = max(lengths, key=lengths.__getitem__, default=None)
        if source is None or not lengths[source]:
            return None
        kept = self.kept.pop(source)
        if lengths[source] == len(kept):
            return source, len(kept)
        self.kept[source] = kept
        sequence = self.take()
        self.model.share(source, sequence, 0, lengths[source])
        return sequence, lengths[source]


class Lane:
    """One reply's sequences in one model: an id for each particle. A node has at most one cell, shared by tagging."""

    def __init__(self, pool: Pool, side: int) -> None:
        self.pool, self.model, self.side = pool, pool.model, side
        self.cells = 0
        self.sequences: list[int] = []  # by particle
        self._ends: dict[int, Node | None] = {}  # the last node that each id holds
        self._skipped = range(0)

    def skip(self, positions: range) -> None:
        """Hide these positions, which all particles must share. The later ones close up, so they are read again."""
        if positions != self._skipped:
            self.clear()
            self._skipped = positions

    def seen(self, length: int) -> int:
        """How many of the first `length` tokens the model sees. It is also the model's position for the next one."""
        return length - min(max(0, length - self._skipped.start), len(self._skipped))

    def _path(self, end: Node, start: int = 0) -> list[Node]:
        return [node for node in end.since(start) if node.position not in self._skipped]

    def resume(self, tip: Node) -> int:
        """Take over whatever the pool kept of the path before `tip`; gives its length."""
        path = self._path(tip)[:-1]
        recalled = self.pool.recall(np.array([node.token for node in path], np.int32))
        if recalled:
            sequence, self.cells = recalled
            for node in path[: self.cells]:
                node.holders[self.side] = 1 << sequence
            self.sequences, self._ends = [sequence], {sequence: path[self.cells - 1]}
        return self.cells

    def _deepest(self, node: Node | None, holders: int = -1) -> Node | None:
        while node and not node.holders[self.side] & holders:
            node = node.parent
        return node

    def unread(self, tip: Node) -> int:
        held = self._deepest(tip) if self.cells else None
        return self.seen(tip.position + 1) - self.seen(held.position + 1 if held else 0)

    def place(self, tips: Sequence[Node]) -> None:
        """Make each particle's id hold exactly the cells that exist on the way to its tip.

        Ids go to the deepest paths first, each preferring one that holds its path already. So a cell that is still
        wanted always keeps a holder, and no cycle of copies can arise.
        """
        wanted = [self._deepest(tip) if self.cells else None for tip in tips]
        if wanted == [self._ends[sequence] for sequence in self.sequences]:
            return
        idle, assigned = list(self._ends), {}
        for i in sorted(range(len(tips)), key=lambda i: -(node.position if (node := wanted[i]) else -1)):
            holders = node.holders[self.side] if (node := wanted[i]) else 0
            if (sequence := next((s for s in idle if holders >> s & 1), None)) is not None:
                idle.remove(sequence)
                assigned[i] = sequence
        for i, sequence in assigned.items():
            self._rewind(sequence, wanted[i])
        for i, node in enumerate(wanted):
            if i not in assigned:
                assigned[i] = idle.pop() if idle else self.pool.take()
                self._ends.setdefault(assigned[i], None)
                self._follow(assigned[i], node)
        for sequence in idle:
            self._rewind(sequence, None)
            del self._ends[sequence]
            self.pool.release(sequence)
        self.sequences = [assigned[i] for i in range(len(tips))]

    def _rewind(self, sequence: int, end: Node | None) -> None:
        node, self._ends[sequence] = self._ends[sequence], end
        if node is not end:
            self.model.trim(sequence, self.seen(end.position + 1) if end else 0)
        while node and node is not end:
            self.cells -= node.holders[self.side] == 1 << sequence
            node.holders[self.side] &= ~(1 << sequence)
            node = node.parent

    def _follow(self, sequence: int, end: Node | None) -> None:
        shared = self._deepest(end, 1 << sequence)
        self._rewind(sequence, shared)
        if end and end is not shared:
            start = shared.position + 1 if shared else 0
            source = end.holders[self.side].bit_length() - 1
            self.model.share(source, sequence, self.seen(start), self.seen(end.position + 1))
            for node in self._path(end, start):
                node.holders[self.side] |= 1 << sequence
            self._ends[sequence] = end

    def missing(self, tips: Sequence[Node], particles: Iterable[int]) -> dict[Node, list[int]]:
        """The nodes that these particles' ids lack, parents first, each with the ids that pass through it."""
        nodes: dict[Node, list[int]] = {}
        for i in particles:
            end = self._ends[self.sequences[i]]
            for node in self._path(tips[i], end.position + 1 if end else 0):
                nodes.setdefault(node, []).append(self.sequences[i])
        return dict(sorted(nodes.items(), key=lambda item: item[0].position))

    def record(self, nodes: Iterable[Node], rows: Iterable[Row]) -> None:
        """Note that these rows ran."""
        for node, row in zip(nodes, rows):
            self.cells += 1
            for sequence in row.sequences:
                node.holders[self.side] |= 1 << sequence
                self._ends[sequence] = node

    def clear(self) -> None:
        self.place([])

    def retire(self, tip: Node) -> None:
        """Hand the path to `tip` to the pool, for a later turn, and free the rest."""
        self.place([tip] if self.model.can_rewind and self.cells else list(filter(None, self._ends.values())))
        for sequence, end in self._ends.items():
            self.pool.keep(sequence, np.array([node.token for node in self._path(end)] if end else [], np.int32))
        self.sequences, self._ends, self.cells = [], {}, 0
