"""One model's sequence slots, and its prefix cache: finished conversations keep theirs until the room is needed."""

from collections.abc import Callable

import numpy as np

from .model import Checkpoint, Model


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class SlotPool:
    def __init__(self, model: Model) -> None:
        self.model, self.free = model, set(range(model.slots))
        self.kept: dict[int, np.ndarray] = {}  # the tokens in each slot, least recently used first
        self.checkpoints: dict[int, dict[int, Checkpoint]] = {}  # of a recurrent model, by slot and length

    def take(self) -> int:
        slot = min(self.free)
        self.free.remove(slot)
        return slot

    def reclaim(self, slot: int) -> None:
        """A reply goes on with this conversation."""
        self.kept.pop(slot, None)
        self.checkpoints.pop(slot, None)

    def release(self, slot: int) -> None:
        self.reclaim(slot)
        self.model.trim(slot, 0)
        self.free.add(slot)

    def keep(self, slot: int, tokens: np.ndarray, most: int) -> None:
        for other, older in list(self.kept.items()):
            if _shared_length(older, tokens) == len(older):
                self.release(other)
        self.kept[slot] = tokens
        if len(self.kept) > most:
            self.evict()

    def evict(self) -> bool:
        if not self.kept:
            return False
        self.release(next(iter(self.kept)))
        return True

    def recall(self, tokens: np.ndarray, reusable: Callable[[int, int], int]) -> tuple[int, int] | None:
        """The slot that can serve the longest prefix of `tokens`, and that prefix's length."""
        lengths = {slot: reusable(slot, _shared_length(kept, tokens)) for slot, kept in self.kept.items()}
        source = max(lengths, key=lengths.__getitem__, default=None)
        if source is None or not lengths[source]:
            return None
        self.kept[source] = self.kept.pop(source)
        return source, lengths[source]
