"""One round of SMC-SD (arXiv 2604.15672). With `draw_independently` and no guard, it is the paper's algorithm."""

from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import draws
from .censoring import censored
from .distribution import Distribution
from .node import Node
from .state import State
from .trie import Proposal, Trie
from .weigh import Walk, Weigher
from .weights import effective_size

Result = TypeVar("Result")
Steps = Generator[Any, Any, Result]  # work that pauses while a model runs, so that replies can share a batch
Logits = dict[Node, np.ndarray]  # (V,) each; they last until the model's next batch


Grow = Callable[[Trie], Steps[None]]
Score = Callable[
    [Sequence[Node], Collection[Node]], Steps[Logits]
]  # the target, at these nodes on the way to these tips


class Round(NamedTuple):
    committed: list[Node]
    walks: list[Walk]  # one for each particle
    log_weights: np.ndarray  # (N,), before resampling
    ess: float
    resampled: bool
    rows: Logits  # the target's
    visited: dict[Node, Distribution]  # p at those of them that a walk came to
    drafted: bool  # whether any token was proposed
    branches: int


def draw_independently(
    state: State, depth: int, propose: Callable[[list[Node]], Steps[dict[Node, Proposal]]], trie: Trie
) -> Steps[None]:
    """Each particle draws K tokens x ~ q, level by level. Equal draws share a node."""
    tips = list(state.particles)
    for _ in range(depth):
        proposals = yield from propose(tips)
        for i, tip in enumerate(tips):
            if tip in proposals:
                q = proposals[tip]
                place = draws.draw(q.probs, state.rng.random())
                tips[i] = trie.add_draw(tip, q, q.tokens.item(place))
                trie.score(tips[i])


def explore(state: State, grow: Grow, target: Score) -> Steps[Round]:
    """The first half of a round, which moves the particles on and decides nothing."""
    # Grow: propose continuations of the particles.
    trie = Trie(state)
    yield from grow(trie)

    # Score: one batch gives p at every node.
    logits = yield from target(list(trie.tips), trie.scored)

    # Weigh: each particle walks down, takes a last token from the target, and has w ×= Π p(x)/π(x).
    weigher = Weigher(state, trie, logits)
    walks = weigher.walk_all()
    if state.censor:
        oldest = min(state.particles, key=lambda root: root.position)  # a rescued walk ends below another's root
        walks = [walk._replace(end=censored(state, oldest, walk.end)) for walk in walks]
    state.advance([walk.end for walk in walks], [walk.log_weight if walk.alive else -np.inf for walk in walks])
    return Round(
        committed=[],
        walks=walks,
        log_weights=state.log_weights,
        ess=effective_size(state.log_weights) if len(walks) > 1 else 1.0,
        resampled=False,
        rows=logits,
        visited=weigher.visited,
        drafted=bool(trie.forks),
        branches=len(trie.tips),
    )


def smc_round(state: State, grow: Grow, target: Score) -> Steps[Round]:
    explored = yield from explore(state, grow, target)

    # Resample when ESS = (Σw)²/Σw² is under N/2, or a particle has died.
    count = len(state.particles)
    any_died = -np.inf in state.log_weights.tolist()
    resampled = bool(explored.ess < count / 2 or any_died)
    if resampled:
        state.resample(count)

    # Commit what all particles share, after deciding by weight what has been open for longer than the lag.
    state.enforce_lag()
    return explored._replace(committed=state.commit(), resampled=resampled)
