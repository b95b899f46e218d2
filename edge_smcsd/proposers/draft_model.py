"""A small model with the target's vocabulary. Its constants come from trials on SmolLM2, and are guesses for others."""

import math
from collections.abc import Callable, Collection, Sequence

from ..caches.view import CacheView
from ..planning.acceptance import odds_of
from ..planning.costs import Costs
from ..planning.proposer import Offer, Price, Proposer
from ..smc import distribution, sampler
from ..smc.node import Node
from ..smc.round import Logits, Round, Steps
from ..smc.state import State

# A guarded draft is sharper than the target and drops its tail. That offsets the sloppiness that it lets through.
SHARPNESS = 0.6
SPAN = 6.0  # nats, before sharpening
GREEDY_TEMPERATURE = 0.5  # only to tell sure guesses from unsure ones
# Of a long text it sees the opening (the attention sink, and the start of a system prompt) and the end.
OPENING = 64  # tokens
RECENT = 512  # tokens: from this many to twice as many


def skipped(length: int, target_window: int = 0, draft_window: int = 0) -> range:
    """The positions to hide from the draft once `length` tokens are final.

    Each move of the window means reading it again, so it moves in long strides: a prompt row for each token.
    It depends on the length alone, so the next turn finds it in the prompt cache.
    """
    opening, recent = OPENING, RECENT
    if draft_window < target_window:
        opening, recent = min(opening, draft_window // 8), max(1, min(recent, draft_window // 3))
    return range(opening, opening + max(0, (length - opening) // recent - 1) * recent)


class DraftModel(Proposer):
    """Without a guard nothing makes up for what q leaves out, so it then sees everything, uncut and unsharpened."""

    lenient = True
    evidence: float = 50

    def __init__(self, new_view: Callable[[], CacheView], costs: Costs, state: State) -> None:
        self._view, self._costs, self._state = new_view(), costs, state
        self._logits: Logits = {}
        self.views = [self._view]
        self.learn(None)

    def learn(self, verified: Round | None) -> None:
        if self._state.method.guarded:
            self._view.skip(skipped(len(self._state.tokens), self._state.window, self._view.model.window))

    def price(self) -> Price | None:
        state, view = self._state, self._view
        if (seen := view.seen(state.length)) > view.model.window:
            return None
        # A seeded reply must not depend on what the cache happened to hold.
        cold = state.settings["seed"] is not None and not view.steps
        return Price(self._costs, state.length - seen, seen if cold else view.unread(state.particles[0]))

    def read(self, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[None]:
        wanted = {node for node in nodes if self._view.seen(node.position) < self._view.model.window}
        self._logits = yield from self._view.evaluate(tips, wanted)

    def propose(self, node: Node) -> Offer | None:
        if node not in self._logits:
            return None
        state, temperature, span = self._state, self._state.settings["temperature"], math.inf
        if state.method.guarded:
            temperature, span = temperature or GREEDY_TEMPERATURE, SPAN
        logits = sampler.adjusted(state, node, self._logits[node])
        if logits is None:
            return None
        tokens, probs = distribution.propose(logits, temperature, span if temperature else 0.0)
        sharpened = probs ** (1 / SHARPNESS if state.method.guarded else 1)
        return Offer(tokens, sharpened / sharpened.sum(), confidence=probs)

    def odds(self, confidence: float) -> float:
        return float(odds_of(confidence) ** 0.53)
