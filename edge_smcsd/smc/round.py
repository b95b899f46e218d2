"""One round of SMC-SD (arXiv 2604.15672). In mode `paper` the policy draws K levels and scores them all."""

from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .node import Node
from .state import State
from .trie import Proposal, Trie
from .weigh import Trial, Walk, Weigher
from .weights import effective_size

Result = TypeVar("Result")
Steps = Generator[Any, Any, Result]  # work that pauses while a model runs, so that replies can share a batch
Logits = dict[Node, np.ndarray]  # (V,) each; they last until the next pause


class Policy(Protocol):
    """Shapes the trie. Whether a node is drawn from is settled before its draws, and every draw is tried."""

    def propose(self, trie: Trie) -> Steps[dict[Node, Proposal]]:
        """q at the tips that are to grow; nothing when the trie is large enough."""

    def worth_scoring(self, trie: Trie, node: Node) -> list[Node]:
        """The children drawn there that get a row, and so may grow in turn."""


class Round(NamedTuple):
    committed: list[Node]
    walks: list[Walk]  # one for each particle
    log_weights: np.ndarray  # (N,), before resampling
    ess: float
    resampled: bool
    rows: Logits  # the target's
    drafted: bool
    trials: dict[Node, Trial]  # at each fork that a particle reached


def smc_round(
    state: State, policy: Policy, target: Callable[[Sequence[Node], Collection[Node]], Steps[Logits]]
) -> Steps[Round]:
    # Grow: each particle draws x ~ q, level by level. Equal draws share a node.
    trie = Trie(state)
    while proposals := (yield from policy.propose(trie)):
        for node, q in proposals.items():
            trie.draw(node, q)
            trie.extend(node, policy.worth_scoring(trie, node))

    # Score: one batch gives p at every node.
    logits = yield from target(trie.tips, trie.scored)

    # Weigh: each particle walks down, takes a last token from the target, and has w ×= Π p(x)/π(x).
    weigher = Weigher(state, trie, logits)
    walks = weigher.walk_all()
    state.advance([walk.end for walk in walks], [walk.log_weight if walk.alive else -np.inf for walk in walks])

    # Resample when ESS = (Σw)²/Σw² is under N/2, or a particle has died.
    log_weights, ess = state.log_weights, effective_size(state.log_weights)
    if resampled := bool(ess < len(walks) / 2 or -np.inf in log_weights.tolist()):
        state.resample(len(walks))

    # Commit what all particles share, after deciding by weight what has been open for longer than the lag.
    state.enforce_lag()
    return Round(state.commit(), walks, log_weights, ess, resampled, logits, bool(trie.forks), weigher.trials)
