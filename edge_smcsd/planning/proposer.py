"""What a source of tokens implements. One is made from each reply's `State`.

One that costs nothing needs only `guess`. One that runs a model has `views`, `price`, `read`, `propose` and `odds`.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..caches.view import CacheView
from ..smc import sampler
from ..smc.node import Node
from ..smc.round import Round, Steps
from ..smc.state import State
from .costs import Costs


class Offer(NamedTuple):
    """Any q is sound under a guard. Tokens that the vocabulary or the grammar rules out are dropped from it."""

    tokens: np.ndarray  # (S,) int32, distinct
    probs: np.ndarray  # (S,) float64, summing to 1
    confidence: np.ndarray  # (S,) in the proposer's own terms, for its `odds`

    def among(self, kept: Any) -> "Offer | None":
        tokens, probs, confidence = (values[kept] for values in self)
        return Offer(tokens, probs / probs.sum(), confidence) if len(tokens) else None


class Price(NamedTuple):
    costs: Costs | None = None  # of a step, by rows; None if it is free, and so always asked
    skipped: int = 0  # tokens of the context that its steps do not attend to
    backlog: int = 0  # tokens that it must read before its next step
    block: int = 0  # rows of the one step that serves a whole round, if it has such a step


class Proposer(Protocol):
    lenient: bool = False  # whether its tokens may pass at a cost to the error budget, or with no guard at all
    views: Sequence[CacheView] = ()  # of the models that it runs, for the engine to resume, place and retire
    evidence: float = 4  # how many draws its odds are worth, against what a reply shows

    def guess(self, node: Node) -> Iterable[tuple[int, float]]:
        """Tokens that may follow, each with its odds against none of them. Roughly will do: a reply learns a factor."""
        return ()

    def can_read(self, node: Node) -> bool:
        """Whether its next step could run at this node."""
        return True

    def propose(self, node: Node) -> Offer | None:
        """The q to draw from, at a node that has just been `read`."""
        return None

    def odds(self, confidence: float) -> float:
        """Of a first draw's being accepted; roughly, again."""
        return confidence

    def price(self) -> Price | None:
        """What it costs in the coming round; None if the text has outrun it."""
        return Price()

    def read(self, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[None]:
        """One step of its model, at these nodes on the way to these tips."""
        yield from ()

    def learn(self, verified: Round) -> None:
        """See a round's outcome, with the target's logits at every row."""
        return None


def offers(draft: Proposer, state: State, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[dict[Node, Offer]]:
    """One step of a draft."""
    yield from draft.read(tips, nodes)
    found = {}
    for node in nodes:
        offer = draft.propose(node)
        if offer and (state.constrained or offer.tokens[offer.tokens.argmax()] >= state.size):
            offer = offer.among(sampler.possible(state, node, offer.tokens))
        if offer:
            found[node] = offer
    return found
