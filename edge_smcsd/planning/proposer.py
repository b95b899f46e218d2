"""What a source of tokens implements. One is made from each reply's `State`.

One that costs nothing needs only `guess`. One that runs a model has `views`, `price`, `read`, `propose` and `odds`.
One that reads what the target computes also has `attach`, `prompt_stride` and `read_along`.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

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

    def among(self, kept: np.ndarray) -> "Offer | None":
        """Without the tokens that the mask leaves out; None if that is all."""
        probs = self.probs[kept]
        if len(probs) == 0:
            return None
        return Offer(tokens=self.tokens[kept], probs=probs / probs.sum(), confidence=self.confidence[kept])


class Price(NamedTuple):
    costs: Costs | None = None  # of a step, by rows; None if it is free, and so always asked
    skipped: int = 0  # tokens of the context that its steps do not attend to
    backlog: int = 0  # tokens that it must read before its next step
    block: int = 0  # rows of the one step that serves a whole round, if it has such a step


class Proposer(Protocol):
    lenient: bool = False  # whether its tokens may pass at a cost to the error budget, or with no guard at all
    views: Sequence[CacheView] = ()  # of the models that it runs, for the engine to resume, place and retire
    prior_draws: float = 4  # how many draws its odds are worth, against what a reply shows
    prompt_stride: int | None = None  # tokens of a prompt that the target may read before it must `read_along`

    def attach(self, target: CacheView) -> None:
        """Meet the target's view, before anything is read."""
        return None

    def read_along(self, stop: Node) -> Steps[None]:
        """The target has read the prompt up to just before this node."""
        yield from ()

    def catch_up(self, roots: Sequence[Node]) -> Steps[None]:
        """Whatever it must do before each round, even one in which it does not run."""
        yield from ()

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

    def rows_behind(self) -> int:
        """Those that the round's first step will have beyond its nodes, to read what was accepted last."""
        return 0

    def read(self, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[None]:
        """One step of its model, at these nodes on the way to these tips."""
        yield from ()

    def learn(self, verified: Round) -> None:
        """See a round's outcome, with the target's logits at every row. Beside a GPU the next round has begun."""
        return None


def offers(draft: Proposer, state: State, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[dict[Node, Offer]]:
    """One step of a draft, and what it then offers of the tokens that the target could take."""
    yield from draft.read(tips, nodes)
    found = {}
    for node in nodes:
        offer = draft.propose(node)
        if offer and (state.constrained or offer.tokens.item(offer.tokens.argmax()) >= state.vocabulary_size):
            offer = offer.among(sampler.possible(state, node, offer.tokens))
        if offer:
            found[node] = offer
    return found
