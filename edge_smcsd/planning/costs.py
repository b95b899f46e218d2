"""What batches cost on a device."""

import bisect
import functools
from dataclasses import dataclass, replace

import numpy as np

from ..caches.model import MAX_ROWS

CHEAP = 1.5  # times the seconds of a single row
DEEP_TRIE_ROWS = 16
# A larger batch must measure this much cheaper before we pad to it, or noise would decide.
PADDING_MARGIN = 0.92


@dataclass(frozen=True)
class Costs:
    rows: tuple[int, ...]  # the measured batch sizes, from 1 up
    seconds: tuple[float, ...]  # for each, in an empty context
    attention: float = 0.0  # seconds more for each row and token of context
    prompt_row: float = 0.0  # seconds for a token of a prompt
    fetch: float = 0.0  # seconds more for each token of context, which a reply's rows fetch from memory together
    rollback: int = 0  # rows that a recurrent model can take back for nothing
    checkpoint: float = 0.0  # seconds to save and restore its state; 0 for a model that has none
    short: float = 1.0  # the share of a batch's time that is left if only the short list is scored
    rebuild: float = 0.0  # seconds more for a batch whose shape is not the last one's, and so needs a new graph
    sliding_window: int = 0  # tokens, if some layers see no further back
    sliding_share: float = 0.0  # of the cost of context, which is those layers'

    @functools.cached_property
    def _raw(self) -> list[float]:
        """The seconds of every size: interpolated, and past the last one along the slope of the table's upper half."""
        sizes = np.arange(MAX_ROWS + 1)
        largest = self.rows[-1]
        at_half = np.interp(largest / 2, self.rows, self.seconds)
        slope = max(0.0, (self.seconds[-1] - at_half) / (largest / 2))
        seconds = np.interp(sizes, self.rows, self.seconds) + slope * np.maximum(0, sizes - largest)
        return list(seconds.tolist())

    @functools.cached_property
    def _padded(self) -> list[int]:
        sizes = list(range(MAX_ROWS + 1))
        for size in range(self.rows[-1]):
            cheapest = min((rows for rows in self.rows if rows > size), key=self._raw.__getitem__)
            if self._raw[cheapest] < PADDING_MARGIN * self._raw[size]:
                sizes[size] = cheapest
        return sizes

    @functools.cached_property
    def _envelope(self) -> list[float]:
        """The seconds of every size once it is padded, made never to fall with more rows."""
        return list(np.maximum.accumulate([self._raw[size] for size in self._padded]).tolist())

    def shortened(self) -> "Costs":
        return replace(self, seconds=tuple(self.short * seconds for seconds in self.seconds))

    def rows_within(self, times: float) -> int:
        """The largest batch that takes at most so many times as long as one row."""
        return bisect.bisect(self._envelope, times * self._envelope[1]) - 1

    def padded(self, rows: int) -> int:
        """The cheapest batch size that holds `rows`."""
        return self._padded[rows]

    def unpadded(self, rows: int, context: int) -> float:
        """The seconds of a lone reply's batch of just this size."""
        return self._raw[rows] + self.attending(rows, context)

    def seen(self, context: int) -> float:
        """The tokens of context that a layer attends to, on average."""
        return context - self.sliding_share * max(0, context - self.sliding_window)

    def attending(self, rows: float, context: int) -> float:
        """What a context adds to one reply's rows."""
        return self.seen(context) * (self.fetch + rows * self.attention)

    def batch(self, rows: float, context: int = 0, replies: int = 1) -> float:
        """One reply's share of a batch: matrices(rows·replies)/replies + context·(fetch + rows·attention)."""
        size = rows * replies
        envelope = self._envelope
        whole = min(int(size), MAX_ROWS - 1)
        matrices = envelope[whole] + (size - whole) * (envelope[whole + 1] - envelope[whole])
        return matrices / replies + self.attending(rows, context)


@dataclass(frozen=True)
class HostCosts:
    """The seconds of our own code, at the models' vocabulary."""

    round: float = 0.0
    step: float = 0.0  # of a draft
    row: float = 0.0  # of the trie
    mask: float = 0.0  # more for a row under a grammar


@dataclass(frozen=True)
class Profile:
    target: Costs
    draft: Costs | None = None
    static_shapes: bool = False  # a GPU, which works while the host does, and replays a graph whose shape repeats
    host: HostCosts = HostCosts()

    @property
    def leniency_pays(self) -> bool:
        """Whether smc should gain a tenth over exact. It takes the deep tries of a GPU whose rows are nearly free."""
        return self.draft is not None and self.static_shapes and self.target.rows_within(CHEAP) >= DEEP_TRIE_ROWS
