"""A recurrent or hybrid model sums its tokens up in one state, so each branch is a whole chain in a slot of its own.

A slot goes back by the model's rollback, which reaches a few rows into the last batch. Otherwise it returns to a
checkpoint, and the tokens since then are read again.
"""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from ..smc.node import Node, common_ancestor
from .model import RECURRENT_CONVERSATIONS, Checkpoint, Recurrent, Row
from .pool import Prefix, SlotPool
from .view import CacheView, Request

LONGEST_PREFILL = 512  # rows, over all chains
MOST_CHECKPOINTS = 4  # that stay with a conversation


class RecurrentView(CacheView):
    conversations, shares_rows = RECURRENT_CONVERSATIONS, False
    model: Recurrent

    def __init__(self, pool: SlotPool) -> None:
        super().__init__(pool)
        self._marked: dict[Node, Checkpoint] = {}  # at landmarks, for later prompts
        self._recent: dict[Node, Checkpoint] = {}  # from before tokens that may be refused
        self._refusable = False

    def reusable(self, source: Prefix, shared: int) -> int:
        return max((length for length in (len(source.tokens), *source.checkpoints) if length <= shared), default=0)

    def reuse(self, source: Prefix, path: list[Node]) -> None:
        """From its last checkpoint on, the prompt is taken for a kept conversation's next turn, and replaces it."""
        checkpoints, whole = source.checkpoints, len(path) == len(source.tokens)
        self._marked = {path[length - 1]: saved for length, saved in checkpoints.items() if length <= len(path)}
        if source.slot in self.pool.kept and len(path) >= max(checkpoints, default=0):
            self.pool.reclaim(slot := source.slot)
        else:
            self.model.fork(source.slot, slot := self.pool.take())
        self.slots, self._ends[slot] = [slot], None
        if whole or self.model.restore(slot, checkpoints[len(path)], len(path)):
            self._hold(slot, path)

    def _so_far(self, prompt: np.ndarray) -> Prefix | None:
        read = super()._so_far(prompt)
        marked = {self._length(node): saved for node, saved in self._marked.items() if node in self._holders}
        return read and read._replace(checkpoints=marked)

    def room(self, trunk: int, branches: list[Node]) -> int:
        """Chains have their own cells for equal tokens, and for the last round's part of the trunk."""
        return self.model.cells - self.seen(trunk) - len(branches) - (len(self.slots) - 1) * self.ride_along // 2

    def retire(self, tip: Node) -> None:
        self.place([tip] if self.cells else [])
        held = sorted((node for node in self._marked if node in self._holders), key=lambda node: node.position)
        # For each landmark the checkpoint that serves it best, and then the newest of earlier turns.
        serving = [node for at in self.landmarks for node in [one for one in held if one.position <= at][-1:]]
        chosen = list(dict.fromkeys([*serving, *reversed(held)]))[:MOST_CHECKPOINTS]
        for slot in self.slots:
            self.pool.checkpoints[slot] = {self._length(node): self._marked[node] for node in chosen}
        super().retire(tip)
        self._marked, self._recent = {}, {}

    def settle(self, roots: Sequence[Node], refusable: bool) -> None:
        """Now, before another batch ends the chance to rewind."""
        super().settle(roots, refusable)
        self.place(roots)
        needed = {self._checkpointed(root) for root in roots} if self._recent else set()
        self._recent = {node: saved for node, saved in self._recent.items() if node in needed}
        self._refusable = refusable

    def place(self, tips: Sequence[Node]) -> None:
        takers: dict[int, list[tuple[int, Node]]] = {}  # the tips that each slot serves best, and up to which node
        for i, tip in enumerate(tips):
            if shared := self._deepest(tip):
                holding = [slot for slot in self._ends if self._holders[shared] >> slot & 1]
                slot = min(holding, key=lambda slot: (self._ends[slot] is not shared, slot in takers))
                takers.setdefault(slot, []).append((i, shared))
        for slot in self._ends.keys() - takers.keys():
            self._release(slot)
        if not takers:
            self._marked, self._recent = {}, {}
        # There is one rewind, so it goes as far back as any taker needs, and comes before anything else.
        for slot, taking in takers.items():
            taking.sort(key=lambda taker: -taker[1].position)
            for _, shared in reversed(taking):
                if shared is not self._ends[slot] and self.model.rewind(slot, self._length(shared)):
                    self._forget(slot, shared)
                    break
        assigned = {}
        for source, taking in takers.items():
            for rank, (i, shared) in enumerate(taking):
                assigned[i] = self._fork(source) if rank else source
                self._return(assigned[i], self._deepest(shared, 1 << assigned[i]))
        self.slots = [assigned[i] if i in assigned else self._fork(None) for i in range(len(tips))]

    def record(self, request: Request, rows: Sequence[Row], seconds: float, states: np.ndarray | None = None) -> None:
        super().record(request, rows, seconds, states)
        if not request.wanted and (end := self._ends[slot := rows[-1].sequences[0]]) and end.position in self.landmarks:
            self._marked[end] = self.model.save(slot)

    def _request(self, tips: Sequence[Node], wanted: Collection[Node], prefill: bool) -> Request | None:
        trunk = next((node for node in common_ancestor(tips).back_to(0) if node not in wanted), None)
        if trunk and len(tips) > 1 and self.unread(trunk) * len(tips) > self.ride_along:
            tips, wanted, prefill = [trunk], (), True  # once, rather than in each chain
        if not (request := super()._request(tips, wanted, prefill)):
            return None
        if not request.wanted:
            request = request._replace(nodes=dict(itertools.islice(request.nodes.items(), self._stride(request))))
        if self._refusable:
            self._prepare_to_return(request)
        return request

    def _stride(self, request: Request) -> int:
        """A prefill pauses at each landmark, for its checkpoint."""
        rows = itertools.accumulate(map(len, request.nodes.values()))
        stops = (
            node.position in self.landmarks or total >= LONGEST_PREFILL for node, total in zip(request.nodes, rows)
        )
        return next((count for count, stop in enumerate(stops, 1) if stop), len(request.nodes))

    def _prepare_to_return(self, request: Request) -> None:
        chains: dict[int, list[Node]] = {}
        for node, slots in request.nodes.items():
            for slot in slots:
                chains.setdefault(slot, []).append(node)
        rewinds = bool(request.wanted) and self.model.can_rewind([len(chain) for chain in chains.values()])
        for slot, chain in chains.items():
            # A rewind keeps at least the chain's first row.
            end, at_risk = self._ends[slot], self._unsettled(chain[0] if rewinds else chain[-1])
            if at_risk and end and not self._unsettled(end) and end not in self._recent and end not in self._marked:
                self._recent[end] = self.model.save(slot)

    def _unsettled(self, node: Node) -> bool:
        return self._root_of(node) not in (None, node)

    def _checkpointed(self, node: Node | None) -> Node | None:
        saved = self._marked.keys() | self._recent.keys()
        return next((step for step in node.back_to(0) if step in saved), None) if node and saved else None

    def _fork(self, source: int | None) -> int:
        slot = self.pool.take()
        self._ends[slot] = None
        if source is not None and (end := self._ends[source]):
            self.model.fork(source, slot)
            self._hold(slot, self._path(end))
        return slot

    def _return(self, slot: int, end: Node | None) -> None:
        """To `end`, or to the last checkpoint before it."""
        if end is not self._ends[slot]:
            saved = self._checkpointed(end)
            if saved and self.model.restore(slot, (self._marked | self._recent)[saved], self._length(saved)):
                self._forget(slot, saved)
            else:
                self._roll_back(slot, None)
