"""One model in the engine. Its batches get filler where a larger one is cheaper, or where that keeps their shape."""

from collections.abc import Sequence

import numpy as np

from ..caches.model import MAX_PARTICLES, BatchShape, CacheFull, Meanwhile, Model, Row, nothing
from ..caches.pool import Archive, SlotPool
from ..caches.view import CacheView
from ..planning.costs import Costs


class Runner:
    def __init__(
        self, model: Model, cache: type[CacheView], costs: Costs, on_gpu: bool, archive: Archive | None = None
    ) -> None:
        self.pool = SlotPool(model, archive)
        self.cache = cache
        self.costs = costs
        self.on_gpu = on_gpu  # then the host is free while a batch runs
        self.most_particles = min(MAX_PARTICLES, model.slots - cache.conversations)  # of all replies together
        self._last_shape = BatchShape(rows=0, slots=0)
        self._last_own = self._last_shape  # without its filler

    def view(self) -> CacheView:
        return self.cache(self.pool)

    def run(self, rows: list[Row], planned: BatchShape | None = None, meanwhile: Meanwhile = nothing) -> np.ndarray:
        """The logits of the rows that want them, first. Those of any filler rows may follow."""
        wanted = [i for i, row in enumerate(rows) if row.wants_logits]
        if not (wanted and self.cache.pads):
            return self._compute(rows, meanwhile)

        own = BatchShape(rows=len(rows), slots=len({slot for row in rows for slot in row.sequences}))
        held = self._held_shape(own, planned)
        shape = held or self._cheapest_shape(own)
        self._last_shape = shape
        self._last_own = own
        # The number of outputs is part of a batch's shape too.
        adds_outputs = held and len(wanted) < len(rows)
        real = [row._replace(wants_logits=True) for row in rows] if adds_outputs else rows
        try:
            logits = self._compute(real, meanwhile) if shape == own else self._filled(real, own, shape, meanwhile)
        except CacheFull:
            if shape == own and not adds_outputs:
                raise
            return self._compute(rows, meanwhile)
        if not adds_outputs:
            return logits
        is_one_run = wanted[-1] - wanted[0] == len(wanted) - 1
        return logits[wanted[0] :] if is_one_run else logits[wanted]  # a slice is no copy

    def _compute(self, rows: Sequence[Row], meanwhile: Meanwhile) -> np.ndarray:
        return self.pool.model.run(rows, meanwhile)

    def _held_shape(self, own: BatchShape, planned: BatchShape | None) -> BatchShape | None:
        """Where no plan says, as in a crowd, a GPU keeps the last shape while its own change and filler is cheaper."""
        if planned:
            return planned if self._can_fill(own, planned) else None
        last = self._last_shape
        if not self.on_gpu or own == self._last_own or not self._can_fill(own, last):
            return None
        return last if self.costs.batch(last.rows) - self.costs.batch(own.rows) < self.costs.rebuild else None

    def _cheapest_shape(self, own: BatchShape) -> BatchShape:
        """In a slot of its own, filler has no context to attend to."""
        padded = BatchShape(rows=self.costs.padded(own.rows), slots=own.slots + 1)
        return padded if self._can_fill(own, padded) else own

    def _can_fill(self, own: BatchShape, shape: BatchShape) -> bool:
        return shape == own or (shape.rows > own.rows and 0 <= shape.slots - own.slots <= len(self.pool.free))

    def _filled(self, rows: list[Row], own: BatchShape, shape: BatchShape, meanwhile: Meanwhile) -> np.ndarray:
        """The filler takes any slots that are lacking, and otherwise follows the last row."""
        pool = self.pool
        last = rows[-1]
        taken = [pool.take() for _ in range(shape.slots - own.slots)]
        slots = taken or last.sequences[:1]
        start = 0 if taken else last.position + 1
        filler = [Row(0, start + i, slots, wants_logits=True) for i in range(shape.rows - own.rows)]
        try:
            if filler[-1].position >= pool.model.window:
                raise CacheFull
            return self._compute(rows + filler, meanwhile)
        finally:
            for slot in taken:
                pool.release(slot)
            if not taken:
                pool.model.trim(slots[0], start)
