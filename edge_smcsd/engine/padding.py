"""Filler rows, where a larger batch is cheaper or a repeated shape lets a GPU reuse its graph."""

from collections.abc import Sequence

from ..planning.costs import Costs
from ..smc.protocol import MAX_ROWS, Row

STEADY_ROWS = (4, 8, 16, 24, 32, 48, 64, 96, 128)
STEADY_IDS = (2, 4, *range(8, 80, 8))
STEADY_PRICE = 1.15  # the most that a repeated shape may cost over the plain one


class Padder:
    def __init__(self, costs: Costs, steady: bool) -> None:
        self._costs, self._steady = costs, steady
        self._last = (0, 0)

    def shape(self, rows: Sequence[Row], spare_ids: int) -> tuple[int, int]:
        """How many filler rows to add, and over how many ids of their own."""
        size = len(rows)
        if not self._steady or size == 1:
            return self._costs.padded(size) - size, 1
        ids = len({sequence for row in rows for sequence in row.sequences})
        most = STEADY_PRICE * self._costs.batch(size)
        shapes = [self._last, *((r, i) for i in STEADY_IDS for r in STEADY_ROWS)]
        for total_rows, total_ids in shapes:
            filler, filler_ids = total_rows - size, total_ids - ids
            if (
                1 <= filler_ids <= min(filler, spare_ids)
                and total_rows <= MAX_ROWS
                and self._costs.batch(total_rows) <= most
            ):
                self._last = total_rows, total_ids
                return filler, filler_ids
        return 0, 0
