"""A round's limits, and the prices by which its trie grows. A price is in tokens: what its time would have earned."""

from typing import NamedTuple

from ..caches.model import BatchShape
from .cost_model import CostModel, Prices, prices_of
from .holding import branches_for
from .proposer import Proposer
from .shapes import Shape

PRICED_STEP = 4  # rows of a draft's step, over which the price of one is averaged
AGAINST_A_CHAIN = 0.4  # of its last row's reach: where one chain is typical, a weaker node would only displace that


class Plan(NamedTuple):
    particles: int  # that walk the trie, and are weighted
    branches: int  # like the next two, a limit
    depth: int
    rows: int
    fixed_width: bool  # the user's branches are to be used, whether they pay or not
    fixed_depth: bool
    guessers: list[Proposer]  # those that cost nothing
    costs: CostModel
    seconds: Prices  # of those costs
    rate: float  # tokens a second that extra time must earn
    draft: Proposer | None = None  # the one proposer with a cost that runs in this round
    acceptance: float = 0.0  # of its first draw at a node
    shape: Shape = Shape()  # of a typical trie with it
    # The price of leaving the usual shape of a model's batches, and coming back to it. At 0 no shape is held.
    target_detour: float = 0.0
    draft_detour: float = 0.0
    roots: int = 1  # that it was made for

    def for_roots(self, count: int) -> "Plan":
        """From a plan for one of so many roots, the plan for their common trie. Its tokens are the mean over them."""
        if count == 1:
            return self
        costs = self.costs._replace(replies=self.costs.replies // count)
        shape = self.shape
        return self._replace(
            roots=count,
            particles=count,
            branches=count * self.branches,
            costs=costs,
            seconds=prices_of(costs),
            rate=self.rate / count,
            shape=shape._replace(
                branches=count * shape.branches,
                rows=count * shape.rows,
                seconds=count * shape.seconds,
                weakest=shape.weakest / count,
                refused=shape.refused / count,
            ),
        )

    @property
    def has_fixed_size(self) -> bool:
        return self.fixed_width or self.fixed_depth

    def batch_shape(self, rows: int, branches: int = 1) -> BatchShape:
        return BatchShape(rows=rows, slots=max(branches, min(self.branches, branches_for(rows))))

    def scoring(self, rows: int) -> float:
        return self.rate * self.seconds.scoring(rows)

    def step(self, rows: int) -> float:
        return self.rate * self.seconds.step(rows)

    @property
    def draft_row(self) -> float:
        """The tokens that one more row in a step must earn."""
        return (self.step(PRICED_STEP) - self.step(1)) / (PRICED_STEP - 1)

    def next_row(self, rows: int) -> float:
        return self.rate * self.seconds.next_row(rows)

    def least_reach(self, rows: int) -> float:
        """What earns a node a row after these, while later levels may yet make better use of it."""
        price = self.next_row(max(rows, self.shape.rows - 1))
        return max(price, AGAINST_A_CHAIN * self.shape.weakest) if self.shape.branches == self.roots else price
