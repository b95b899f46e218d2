"""One round's limits, and the prices by which its trie grows. A price is in tokens: what its time would have earned."""

from typing import NamedTuple

from .cost_model import CostModel, next_row
from .proposer import Proposer
from .shapes import Shape

PRICED_STEP = 4  # rows of a draft's step, over which the price of one is averaged


class Plan(NamedTuple):
    particles: int  # that walk the trie, and are weighted
    branches: int  # like the next two, a limit
    depth: int
    rows: int
    fixed_width: bool  # the user's branches are to be used, whether they pay or not
    fixed_depth: bool
    guessers: list[Proposer]  # those that cost nothing
    costs: CostModel
    rate: float  # tokens a second that extra time must earn
    draft: Proposer | None = None  # the one proposer with a cost that runs in this round
    acceptance: float = 0.0  # of its first draw at a node
    shape: Shape = Shape()  # of a typical trie with it

    @property
    def draft_row(self) -> float:
        """The tokens that one more row in a step must earn."""
        return self.rate * (self.costs.step(PRICED_STEP) - self.costs.step(1)) / (PRICED_STEP - 1)

    def least_reach(self, rows: int, forks: bool = False, settling: bool = False) -> float:
        """What earns a node a row after these. Until the rows are settled, later levels may make better use of it."""
        if self.fixed_depth and not forks:
            return 0.0
        if settling:
            return 0.0 if self.fixed_width and forks else self.rate * next_row(self.costs, rows)
        expected_rows = max(rows, self.shape.rows - 1)
        price = max(self.rate * next_row(self.costs, expected_rows), self.shape.weakest / 2)
        return max(price, self.shape.refused) if forks else price

    def least_fork(self, rows: int) -> float:
        """What earns a node a branch of its own."""
        return self.shape.refused if self.fixed_width else self.least_reach(rows, forks=True)
