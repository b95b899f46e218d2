"""Long conversations on the disk. A file is named by a hash of all the tokens up to its end."""

import bisect
import hashlib
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from . import spans
from .disk import DiskStore
from .model import CACHED_CONVERSATIONS, RECURRENT_CONVERSATIONS, Recurrent
from .pool import Match, SlotPool

SHORTEST = 512  # tokens: fewer are soon read again
BLOCK = 32
MOST_OF_STORE = 0.85  # for one conversation, or making room would cost it its own start


def _names(tokens: np.ndarray, stops: Iterable[int]) -> dict[int, str]:
    """The file for each length, shortest first."""
    digest = hashlib.sha256()
    names = {}
    start = 0
    for stop in sorted(stops):
        digest.update(tokens[start:stop].tobytes())
        names[stop] = f"{stop}-{digest.hexdigest()[:32]}"
        start = stop
    return names


def _adopt(pool: SlotPool, slot: int, data: np.ndarray | None) -> bool:
    """Fill a slot from a file's content, dropping kept conversations until there is room."""
    if data is None:
        return False
    while not pool.model.adopt(slot, data):
        if not pool.evict():
            return False
    return True


def _block_start(ends: list[int], place: int) -> int:
    earlier = bisect.bisect_right(ends, place)
    return ends[earlier - 1] if earlier else 0


class BlockArchive:
    """Attention's cells in blocks, so that what conversations share is stored once, and a turn adds only its own.

    A piece of a picture is one block, however long.
    """

    def __init__(self, store: DiskStore, block: int = BLOCK) -> None:
        self._store = store
        self._block = block

    def _found(self, tokens: np.ndarray, start: int, ends: list[int]) -> dict[int, str]:
        """The whole blocks that follow `start` without a gap, and then the longest part of one more."""
        found = {}
        for stop, name in _names(tokens, (end for end in ends if end > start)).items():
            if name not in self._store:
                break
            found[stop] = name
        last = max(found, default=start)
        following = next((end for end in ends if end > last), len(tokens) + 1)
        for stop, name in reversed(_names(tokens, range(last + 1, following)).items()):
            if name in self._store:
                return found | {stop: name}
        return found

    def restore(self, pool: SlotPool, tokens: np.ndarray, in_memory: Match | None) -> None:
        to_beat = in_memory.length if in_memory else 0
        ends = spans.cuts(tokens, self._block)
        held = _block_start(ends, to_beat)
        found = self._found(tokens, held, ends)
        if max(found, default=0) <= to_beat:
            return
        positions = spans.positions_by_length(tokens)
        slot = pool.take()
        spare = pool.take()  # only an empty slot can adopt a file
        if in_memory and held:
            pool.model.share(in_memory.source.slot, slot, 0, positions[held])
        for stop, name in found.items():
            if not _adopt(pool, spare, self._store.read(name)):
                break
            pool.model.share(spare, slot, positions[held], positions[stop])
            pool.model.trim(spare, 0)
            held = stop
        pool.release(spare)
        if held > to_beat:
            pool.keep(slot, tokens[:held], CACHED_CONVERSATIONS)
        else:
            pool.release(slot)

    def save(self, pool: SlotPool, slot: int, stops: Collection[int]) -> Iterator[None]:
        tokens = pool.kept[slot]
        if len(tokens) < SHORTEST:
            return
        ends = spans.cuts(tokens, self._block)
        positions = spans.positions_by_length(tokens)
        partings = (stop for stop in stops if stop <= len(tokens) and spans.whole_length(tokens, stop) == stop)
        names = _names(tokens, {*ends, *partings})
        self._store.touch(list(names.values()))
        for stop, name in names.items():
            if name in self._store:
                continue
            start = _block_start(ends, stop - 1)
            spare = pool.take()
            pool.model.share(slot, spare, positions[start], positions[stop])
            data = pool.model.export(spare)
            pool.release(spare)
            bytes_so_far = len(data) * stop / max(self._block, stop - start)
            if bytes_so_far > MOST_OF_STORE * self._store.limit or not self._store.write(name, data):
                break
            yield
        self._store.touch(list(names.values()))


class StateArchive:
    """A recurrent model can go on only from a checkpoint, so a file holds one, with all the cells before it."""

    def __init__(self, store: DiskStore, model: Recurrent) -> None:
        self._store = store
        self._model = model

    def _found(self, tokens: np.ndarray) -> dict[int, str]:
        """The files that hold a prefix of these tokens, shortest first."""
        openings = (name.partition("-")[0] for name in self._store.names())
        lengths = {int(opening) for opening in openings if opening.isdecimal()}
        names = _names(tokens, (length for length in lengths if length <= len(tokens)))
        return {length: name for length, name in names.items() if name in self._store}

    def restore(self, pool: SlotPool, tokens: np.ndarray, in_memory: Match | None) -> None:
        to_beat = in_memory.length if in_memory else 0
        for stop, name in reversed(self._found(tokens).items()):
            if stop <= to_beat:
                return
            slot = pool.take()
            if _adopt(pool, slot, self._store.read(name)):
                pool.checkpoints[slot] = {stop: self._model.save(slot)}
                pool.keep(slot, tokens[:stop], RECURRENT_CONVERSATIONS)
                return
            pool.release(slot)

    def save(self, pool: SlotPool, slot: int, stops: Collection[int]) -> Iterator[None]:
        """Only checkpoints that lie well beyond the last file, since each holds all that comes before it."""
        tokens = pool.kept[slot]
        checkpoints = pool.checkpoints[slot]
        positions = spans.positions_by_length(tokens)
        found = self._found(tokens)
        self._store.touch(list(found.values()))
        for stop, name in _names(tokens, checkpoints).items():
            stored = max((length for length in found if length <= stop), default=0)
            if not pool.free or stop - stored < SHORTEST:
                continue
            spare = pool.take()
            self._model.fork(slot, spare)
            if self._model.restore(spare, checkpoints[stop], positions[stop]):
                self._store.write(name, self._model.export(spare))
            pool.release(spare)
            found[stop] = name
            yield
