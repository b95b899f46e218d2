"""One model's sequence slots, and its prefix cache: finished conversations keep theirs until the room is needed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from . import spans
from .model import Checkpoint, Model


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return spans.whole_length(a, int(differences[0]) if len(differences) else length)


class Prefix(NamedTuple):
    """What a slot holds, of a finished conversation or a running reply."""

    slot: int
    tokens: np.ndarray
    checkpoints: Mapping[int, Checkpoint]  # of a recurrent model, by length


class Match(NamedTuple):
    source: Prefix
    length: int  # of its tokens that can serve a new prompt


Reusable = Callable[[Prefix, int], int]  # how many of a prefix's tokens can serve a prompt that shares so many


class Archive(Protocol):
    """Keeps conversations beyond the pool's life."""

    def restore(self, pool: "SlotPool", tokens: np.ndarray, in_memory: Match | None) -> None:
        """If it has more of `tokens` than is in memory, have the pool keep that."""

    def save(self, pool: "SlotPool", slot: int, stops: Collection[int]) -> Iterator[None]:
        """In steps that replies can wait for. `stops` are lengths at which later prompts are likely to part."""


class SlotPool:
    def __init__(self, model: Model, archive: Archive | None = None) -> None:
        self.model = model
        self.free = set(range(model.slots))
        self._archive = archive
        self.kept: dict[int, np.ndarray] = {}  # the tokens in each slot, least recently used first
        self.checkpoints: dict[int, dict[int, Checkpoint]] = {}  # by slot
        self.running: dict[object, Callable[[], Prefix | None]] = {}  # how much of its prompt each view has read
        self.saving: dict[int, Iterator[None]] = {}  # the steps that are left, by slot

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
        """Keep a finished conversation, in place of any that it continues, and no more than `most` in all."""
        for other, older in list(self.kept.items()):
            if shared_length(older, tokens) == len(older):
                self.release(other)
        self.kept[slot] = tokens
        if self._archive:
            self.saving[slot] = self._archive.save(self, slot, stops)
        if len(self.kept) > most:
            self.evict()

    def evict(self) -> bool:
        """Drop the conversation that was used least recently, once it is on the disk. False if none is kept."""
        if not self.kept:
            return False
        oldest = next(iter(self.kept))
        for _ in self.saving.pop(oldest, ()):
            pass
        self.release(oldest)
        return True

    def save_some(self) -> None:
        """One step of the oldest saving that is under way."""
        if not self.saving:
            return
        slot = next(iter(self.saving))
        try:
            next(self.saving[slot])
        except StopIteration:
            del self.saving[slot]

    def recall(self, tokens: np.ndarray, reusable: Reusable) -> Match | None:
        """What can serve the longest prefix of `tokens`, in memory or from the archive."""
        if self._archive:
            self._archive.restore(self, tokens, self._longest(tokens, reusable))
        found = self._longest(tokens, reusable)
        if found and found.source.slot in self.kept:
            slot = found.source.slot
            self.kept[slot] = self.kept.pop(slot)  # now the most recently used
        return found

    def _longest(self, tokens: np.ndarray, reusable: Reusable) -> Match | None:
        sources = [Prefix(slot, kept, self.checkpoints.get(slot, {})) for slot, kept in self.kept.items()]
        sources += filter(None, (so_far() for so_far in self.running.values()))
        matches = [Match(source, reusable(source, shared_length(source.tokens, tokens))) for source in sources]
        useful = [match for match in matches if match.length > 0]
        return max(useful, key=lambda match: match.length, default=None)
