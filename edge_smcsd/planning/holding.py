"""Hold a model's batches to one size, so that llama.cpp need not rebuild its graph, unless another repays that."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..smc.node import Node

SMOOTHING = 0.1
MOVING = 0.15  # of a detour's price: by how much another size must do better in each batch, to become the usual one
ALWAYS_TRIED = range(1, 9)  # rows; larger batches are held only at the sizes that were measured


def sizes_among(measured: Sequence[int]) -> list[int]:
    return sorted({*ALWAYS_TRIED, *measured})


def branches_for(rows: int) -> int:
    """The slots of a batch of this size. Few tries have more branches, and each slot costs the host time.

    More than one never divide the rows. If they did, llama.cpp would lay some batches out in a run for each slot, and
    that is another graph.
    """
    return max(1, min(rows - 1, math.ceil(2 * rows / 3)))


def rows_needed(nodes: Iterable[Node], behind: int) -> Iterator[int]:
    """For the first of a step's nodes, the first two, and so on: the least batch that has rows and slots for them."""
    tips: set[Node | None] = set()
    rows = behind
    for count, node in enumerate(nodes, start=behind + 1):
        tips.discard(node.parent)
        tips.add(node)
        rows = max(rows, count)
        while branches_for(rows) < len(tips):
            rows += 1
        yield rows


class _Options(NamedTuple):
    """For one batch. With `least + i` rows it brings `tokens[i]`, and any further ones are filler."""

    least: int
    tokens: Sequence[float]
    price: Callable[[int], float]  # by rows
    best_gain: float
    detour: float

    def regret(self, rows: int) -> float:
        """What is lost by holding this size. A detour is always open, so it is no more than that."""
        if rows < self.least:
            return self.detour
        brought = self.tokens[min(rows - self.least, len(self.tokens) - 1)]
        return min(self.detour, self.best_gain - brought + self.price(rows))


class Holder:
    """Learns which size loses least against each batch's own best. All is in tokens, as the planner's prices are."""

    def __init__(self) -> None:
        self.usual = 0  # rows, once it has begun
        self._last = 0
        self._regrets: dict[int, float] = {}  # running means, by size
        self._unlearnt: list[_Options] = []

    def begin(self, sizes: Sequence[int], expected: int) -> None:
        """With the size that the planner expects, unless it has learnt better already."""
        if not self._regrets:
            self._regrets = dict.fromkeys(sizes, 0.0)
            self.usual = min((size for size in sizes if size >= expected), default=sizes[-1])

    def start_from(self, earlier: "Holder") -> None:
        self.usual = earlier.usual
        self._regrets = dict(earlier._regrets)

    def choose(self, least: int, tokens: Sequence[float], price: Callable[[int], float], detour: float) -> int:
        """The rows of the next batch: the usual or the last number, unless the best one repays a `detour`."""
        gains = [brought - price(rows) for rows, brought in enumerate(tokens, start=least)]
        best_gain = max(gains)
        best = least + gains.index(best_gain)
        if not detour:
            return best
        options = _Options(least=least, tokens=tokens, price=price, best_gain=best_gain, detour=detour)
        self._unlearnt.append(options)
        self._last = next((rows for rows in (self.usual, self._last) if options.regret(rows) < detour), best)
        return self._last

    def learn(self) -> None:
        """From the choices since the last call."""
        regrets = self._regrets
        for options in self._unlearnt:
            for size, mean in regrets.items():
                regrets[size] = mean + SMOOTHING * (options.regret(size) - mean)
            best = min(regrets, key=regrets.__getitem__)
            if regrets[self.usual] - regrets[best] > MOVING * options.detour:
                self.usual = best
        self._unlearnt.clear()
