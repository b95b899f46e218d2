"""One model in the engine. Its batches are padded where a larger one is cheaper, or a repeated shape reuses a graph."""

import numpy as np

from ..caches.model import MAX_PARTICLES, CacheFull, Model, Row
from ..caches.pool import Archive, SlotPool
from ..caches.view import CacheView
from ..planning.costs import Costs

STATIC_SHAPES = [(rows, slots) for slots in (2, 4, *range(8, 80, 8)) for rows in (4, 8, 16, 24, 32, 48, 64, 96, 128)]
STATIC_PRICE = 1.15  # the most that a repeated shape may cost over the plain one; a guess
LONE_ROWS = 8  # batches of one row in a row, after which that is taken for the shape to keep


class Runner:
    def __init__(
        self, model: Model, cache: type[CacheView], costs: Costs, static_shapes: bool, archive: Archive | None = None
    ) -> None:
        self.pool, self.costs, self.static_shapes = SlotPool(model, archive), costs, static_shapes
        self.cache, self._last_shape = cache, (0, 0)
        self._lone_rows = LONE_ROWS
        self.most_particles = min(MAX_PARTICLES, model.slots - cache.conversations)  # of all replies together

    def view(self) -> CacheView:
        return self.cache(self.pool)

    def run(self, rows: list[Row]) -> np.ndarray:
        pool, pads = self.pool, self.cache.pads and any(row.wants_logits for row in rows)
        filler, filler_slots = self._padding(rows) if pads and pool.free else (0, 0)
        if not filler:
            return pool.model.run(rows)
        slots = [pool.take() for _ in range(filler_slots)]
        # The number of outputs is part of a batch's shape too.
        real = [row._replace(wants_logits=True) for row in rows] if self.static_shapes else rows
        padding = [Row(0, i // filler_slots, [slots[i % filler_slots]], True) for i in range(filler)]
        try:
            logits = pool.model.run(real + padding)
        except CacheFull:
            return pool.model.run(rows)
        finally:
            for slot in slots:
                pool.release(slot)
        return logits if real == rows else logits[[i for i, row in enumerate(rows) if row.wants_logits]]

    def _padding(self, rows: list[Row]) -> tuple[int, int]:
        """How many filler rows to add, and over how many slots of their own."""
        size, slots = len(rows), len({slot for row in rows for slot in row.sequences})
        self._lone_rows = self._lone_rows + 1 if size == 1 else 0
        if not self.static_shapes or self._lone_rows > LONE_ROWS:
            return self.costs.padded(size) - size, 1
        most = STATIC_PRICE * self.costs.batch(size)
        for all_rows, all_slots in (self._last_shape, *STATIC_SHAPES):
            filler, filler_slots = all_rows - size, all_slots - slots
            if 1 <= filler_slots <= min(filler, len(self.pool.free)) and self.costs.batch(all_rows) <= most:
                self._last_shape = all_rows, all_slots
                return filler, filler_slots
        return 0, 0
