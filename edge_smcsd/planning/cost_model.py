"""The seconds to expect of a round's parts."""

import functools
from typing import NamedTuple

from .costs import Costs, HostCosts

LOOK_AHEAD = 4  # rows
REPLAY = 0.2  # of a batch: what is lost, on average, to the round in which a recurrent model reads tokens again
SMALL_TRIE = 3  # rows of a typical round of such a model


class CostModel(NamedTuple):
    """All that one reply's round costs by, beside its trie."""

    target: Costs
    context: int = 0
    replies: int = 1  # in the same batches
    constrained: bool = False
    replay: int = 0  # tokens that a recurrent target must read again
    draft: Costs | None = None
    skipped: int = 0  # tokens of the context that the draft does not see
    block: int = 0  # the rows of a draft that proposes for all levels in one step
    host: HostCosts = HostCosts()

    def scoring(self, rows: float) -> float:
        """The target's batch, with our own work for the round and for each row."""
        batch = self.target.batch(rows + self.replay, self.context, self.replies)
        own_row = self.host.row + self.host.mask if self.constrained else self.host.row
        return batch + self.host.round + rows * own_row + self._going_back(rows)

    def _going_back(self, rows: float) -> float:
        """What a recurrent target pays for more rows than its rollback can take back: a checkpoint and a replay."""
        target = self.target
        free_rows = max(1, target.rollback + 1 - self.replay)
        if not target.checkpoint or rows <= free_rows:
            return 0.0
        in_a_plain_round = REPLAY * target.batch(1)
        with_the_next_trie = target.batch(2 * SMALL_TRIE) - target.batch(SMALL_TRIE)
        return target.checkpoint + min(in_a_plain_round, with_the_next_trie)

    @property
    def must_replay(self) -> bool:
        """Whether to read those tokens in a plain round. Otherwise they join each batch until none is refused."""
        if not self.replay:
            return False
        target = self.target
        joining_is_dear = target.batch(SMALL_TRIE + self.replay) > (1 + REPLAY) * target.batch(SMALL_TRIE)
        return target.rollback > 0 or joining_is_dear

    @property
    def _draft_context(self) -> int:
        return max(0, self.context - self.skipped)

    def _drafting(self, rows: float) -> float:
        return self.draft.batch(rows, self._draft_context, self.replies) if self.draft else 0.0

    def step(self, rows: float) -> float:
        """One level of the trie. A block's levels are all paid for in its opening."""
        return self.host.step if self.block else self.host.step + self._drafting(rows)

    @property
    def opening(self) -> float:
        """What the draft costs once a round."""
        return self._drafting(self.block) if self.block else 0.0

    def catching_up(self, tokens: int) -> float:
        """A prefilled row attends to half the context on average, at about half of a drafted row's cost."""
        if self.draft is None:
            return 0.0
        return tokens * (self.draft.prompt_row + self.draft.seen(self._draft_context) * self.draft.attention / 4)


class Prices:
    """A cost model's seconds by whole rows, each worked out once."""

    def __init__(self, costs: CostModel) -> None:
        self.scoring = functools.cache(costs.scoring)
        self.step = functools.cache(costs.step)
        self.next_row = functools.cache(self._next_row)

    def _next_row(self, rows: int) -> float:
        """The seconds that one more row costs, at the best price for the next few."""
        return min((self.scoring(rows + more) - self.scoring(rows)) / more for more in range(1, LOOK_AHEAD + 1))


prices_of = functools.lru_cache(maxsize=256)(Prices)
