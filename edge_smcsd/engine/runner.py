"""One model in the engine. Its batches are padded where a larger one is cheaper, or a repeated shape reuses a graph."""

from typing import NamedTuple

import numpy as np

from ..caches.model import MAX_PARTICLES, CacheFull, Model, Row
from ..caches.pool import Archive, SlotPool
from ..caches.view import CacheView
from ..planning.costs import Costs


class BatchShape(NamedTuple):
    rows: int
    slots: int


NO_PADDING = BatchShape(rows=0, slots=0)
STATIC_SHAPES = [
    BatchShape(rows=rows, slots=slots)
    for slots in (2, 4, *range(8, 80, 8))
    for rows in (4, 8, 16, 24, 32, 48, 64, 96, 128)
]
STATIC_PRICE = 1.15  # the most that a repeated shape may cost over the plain one; a guess
LONE_ROWS = 8  # batches of one row in a row, after which that is taken for the shape to keep


class Runner:
    def __init__(
        self, model: Model, cache: type[CacheView], costs: Costs, static_shapes: bool, archive: Archive | None = None
    ) -> None:
        self.pool = SlotPool(model, archive)
        self.cache = cache
        self.costs = costs
        self.static_shapes = static_shapes
        self.most_particles = min(MAX_PARTICLES, model.slots - cache.conversations)  # of all replies together
        self._last_shape = BatchShape(rows=0, slots=0)
        self._lone_rows = LONE_ROWS

    def view(self) -> CacheView:
        return self.cache(self.pool)

    def run(self, rows: list[Row]) -> np.ndarray:
        """The logits of the rows that want them, first. Those of any filler rows may follow."""
        pool = self.pool
        may_pad = self.cache.pads and pool.free and any(row.wants_logits for row in rows)
        padding = self._padding(rows) if may_pad else NO_PADDING
        if padding.rows == 0:
            return pool.model.run(rows)

        slots = [pool.take() for _ in range(padding.slots)]
        filler = [Row(0, i // len(slots), [slots[i % len(slots)]], wants_logits=True) for i in range(padding.rows)]
        # The number of outputs is part of a batch's shape too.
        adds_outputs = self.static_shapes and not all(row.wants_logits for row in rows)
        real = [row._replace(wants_logits=True) for row in rows] if adds_outputs else rows
        try:
            logits = pool.model.run(real + filler)
        except CacheFull:
            return pool.model.run(rows)
        finally:
            for slot in slots:
                pool.release(slot)
        if adds_outputs:
            return logits[[i for i, row in enumerate(rows) if row.wants_logits]]
        return logits

    def _padding(self, rows: list[Row]) -> BatchShape:
        """How many filler rows to add, and over how many slots of their own."""
        size = len(rows)
        self._lone_rows = self._lone_rows + 1 if size == 1 else 0
        if not self.static_shapes or self._lone_rows > LONE_ROWS:
            return BatchShape(rows=self.costs.padded(size) - size, slots=1)

        slots = len({slot for row in rows for slot in row.sequences})
        most_seconds = STATIC_PRICE * self.costs.batch(size)
        for shape in (self._last_shape, *STATIC_SHAPES):
            padding = BatchShape(rows=shape.rows - size, slots=shape.slots - slots)
            possible = 1 <= padding.slots <= min(padding.rows, len(self.pool.free))
            if possible and self.costs.batch(shape.rows) <= most_seconds:
                self._last_shape = shape
                return padding
        return NO_PADDING
