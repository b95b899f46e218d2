"""Long conversations on the disk. A file is named by a hash of all the tokens up to its end."""

import hashlib
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from .disk import Shelf
from .model import CACHED_CONVERSATIONS, RECURRENT_CONVERSATIONS, Recurrent
from .pool import Prefix, SlotPool

SHORTEST = 512  # tokens: fewer are soon read again
BLOCK = 32


def _names(tokens: np.ndarray, stops: Iterable[int]) -> dict[int, str]:
    digest, start, names = hashlib.sha256(), 0, {}
    for stop in sorted(stops):
        digest.update(tokens[start:stop].tobytes())
        start, names[stop] = stop, f"{stop}-{digest.hexdigest()[:32]}"
    return names


def _adopt(pool: SlotPool, slot: int, data: np.ndarray | None) -> bool:
    while data is not None:
        if pool.model.adopt(slot, data):
            return True
        if not pool.evict():
            break
    return False


class BlockArchive:
    """Attention's cells in blocks, so that what conversations share is stored once, and a turn adds only its own."""

    def __init__(self, shelf: Shelf, block: int = BLOCK) -> None:
        self._shelf, self._block = shelf, block

    def _start(self, stop: int) -> int:
        return (stop - 1) // self._block * self._block

    def restore(self, pool: SlotPool, tokens: np.ndarray, source: Prefix | None, length: int) -> None:
        held = start = length // self._block * self._block
        found = {}
        for stop, name in _names(tokens, range(start + self._block, len(tokens) + 1, self._block)).items():
            if name not in self._shelf:
                break
            found[stop] = name
        last = max(found, default=start)
        parts = _names(tokens, range(last + 1, min(last + self._block, len(tokens) + 1)))
        found |= [(stop, name) for stop, name in parts.items() if name in self._shelf][-1:]
        if max(found, default=0) <= length:
            return
        slot, spare = pool.take(), pool.take()
        if source and start:
            pool.model.share(source.slot, slot, 0, start)
        for stop, name in found.items():
            if not _adopt(pool, spare, self._shelf.read(name)):
                break
            pool.model.share(spare, slot, held, stop)
            pool.model.trim(spare, 0)
            held = stop
        pool.release(spare)
        pool.keep(slot, tokens[:held], CACHED_CONVERSATIONS) if held > length else pool.release(slot)

    def save(self, pool: SlotPool, slot: int, stops: Collection[int]) -> Iterator[None]:
        tokens = pool.kept[slot]
        if len(tokens) < SHORTEST:
            return
        whole = range(self._block, len(tokens) + 1, self._block)
        names = _names(tokens, {*whole, *(stop for stop in stops if stop <= len(tokens))})
        self._shelf.touch(list(names.values()))
        for count, (stop, name) in enumerate(names.items(), 1):
            if name not in self._shelf:
                pool.model.share(slot, spare := pool.take(), self._start(stop), stop)
                data = pool.model.export(spare)
                pool.release(spare)
                # Making room must not cost the conversation its own start.
                if count * len(data) > 0.85 * self._shelf.limit or not self._shelf.write(name, data):
                    break
                yield
        self._shelf.touch(list(names.values()))


class StateArchive:
    """A recurrent model can go on only from a checkpoint, so a file holds one, with all the cells before it."""

    def __init__(self, shelf: Shelf, model: Recurrent) -> None:
        self._shelf, self._model = shelf, model

    def _found(self, tokens: np.ndarray) -> dict[int, str]:
        lengths = {int(head) for name in self._shelf.names() if (head := name.partition("-")[0]).isdecimal()}
        names = _names(tokens, (length for length in lengths if length <= len(tokens)))
        return {length: name for length, name in names.items() if name in self._shelf}

    def restore(self, pool: SlotPool, tokens: np.ndarray, source: Prefix | None, length: int) -> None:
        for stop, name in reversed(self._found(tokens).items()):
            if stop > length:
                if _adopt(pool, slot := pool.take(), self._shelf.read(name)):
                    pool.checkpoints[slot] = {stop: self._model.save(slot)}
                    return pool.keep(slot, tokens[:stop], RECURRENT_CONVERSATIONS)
                pool.release(slot)

    def save(self, pool: SlotPool, slot: int, stops: Collection[int]) -> Iterator[None]:
        tokens, checkpoints = pool.kept[slot], pool.checkpoints[slot]
        self._shelf.touch(list((found := self._found(tokens)).values()))
        for stop, name in _names(tokens, checkpoints).items():
            if pool.free and stop - max((length for length in found if length <= stop), default=0) >= SHORTEST:
                self._model.fork(slot, spare := pool.take())
                if self._model.restore(spare, checkpoints[stop], stop):
                    self._shelf.write(name, self._model.export(spare))
                pool.release(spare)
                found[stop] = name
                yield
