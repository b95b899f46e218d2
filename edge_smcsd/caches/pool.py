"""One model's sequence slots, and its prefix cache: finished conversations keep theirs until the room is needed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from .model import Checkpoint, Model


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class Prefix(NamedTuple):
    """What a slot holds, of a finished conversation or a running reply."""

    slot: int
    tokens: np.ndarray
    checkpoints: Mapping[int, Checkpoint]  # of a recurrent model, by length


class Archive(Protocol):
    """Keeps conversations beyond the pool's life."""

    def restore(self, pool: "SlotPool", tokens: np.ndarray, source: Prefix | None, length: int) -> None:
        """If it has more of `tokens` than the `length` that `source` can serve, have the pool keep that."""

    def save(self, pool: "SlotPool", slot: int, stops: Collection[int]) -> Iterator[None]:
        """In steps that replies can wait for. `stops` are lengths at which later prompts are likely to part."""


class SlotPool:
    def __init__(self, model: Model, archive: Archive | None = None) -> None:
        self.model, self.free, self._archive = model, set(range(model.slots)), archive
        self.kept: dict[int, np.ndarray] = {}  # the tokens in each slot, least recently used first
        self.checkpoints: dict[int, dict[int, Checkpoint]] = {}  # by slot
        self.running: dict[object, Callable[[], Prefix | None]] = {}  # how much of its prompt each view has read
        self.saving: dict[int, Iterator[None]] = {}

    def take(self) -> int:
        slot = min(self.free)
        self.free.remove(slot)
        return slot

    def reclaim(self, slot: int) -> None:
        """A reply goes on with this conversation."""
        for by_slot in (self.kept, self.checkpoints, self.saving):
            by_slot.pop(slot, None)

    def release(self, slot: int) -> None:
        self.reclaim(slot)
        self.model.trim(slot, 0)
        self.free.add(slot)

    def keep(self, slot: int, tokens: np.ndarray, most: int, stops: Collection[int] = ()) -> None:
        for other, older in list(self.kept.items()):
            if shared_length(older, tokens) == len(older):
                self.release(other)
        self.kept[slot] = tokens
        if self._archive:
            self.saving[slot] = self._archive.save(self, slot, stops)
        if len(self.kept) > most:
            self.evict()

    def evict(self) -> bool:
        if not self.kept:
            return False
        for _ in self.saving.pop(oldest := next(iter(self.kept)), ()):
            pass
        self.release(oldest)
        return True

    def save_some(self) -> None:
        for slot, steps in list(self.saving.items())[:1]:
            if next(steps, self) is self:
                del self.saving[slot]

    def recall(self, tokens: np.ndarray, reusable: Callable[[Prefix, int], int]) -> tuple[Prefix | None, int]:
        """What can serve the longest prefix of `tokens`, and that prefix's length."""
        if self._archive:
            self._archive.restore(self, tokens, *self._longest(tokens, reusable))
        source, length = self._longest(tokens, reusable)
        if source and source.slot in self.kept:
            self.kept[source.slot] = self.kept.pop(source.slot)
        return source, length

    def _longest(self, tokens: np.ndarray, reusable: Callable[[Prefix, int], int]) -> tuple[Prefix | None, int]:
        sources = [Prefix(slot, kept, self.checkpoints.get(slot, {})) for slot, kept in self.kept.items()]
        sources += filter(None, (read() for read in self.running.values()))
        lengths = [(source, reusable(source, shared_length(source.tokens, tokens))) for source in sources]
        return max([(None, 0), *lengths], key=lambda found: found[1])
