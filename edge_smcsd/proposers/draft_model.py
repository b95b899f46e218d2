"""A small model with the target's vocabulary. Its constants come from trials on SmolLM2, and are guesses for others."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..caches.slots import Visibility
from ..caches.view import CacheView
from ..planning.acceptance import odds_of
from ..planning.costs import Costs
from ..planning.proposer import Offer, Price, Proposer
from ..smc import sampler, scan
from ..smc.jit import DOUBLES, jit
from ..smc.node import Node
from ..smc.round import Logits, Steps
from ..smc.state import State

# A guarded draft is sharper than the target and drops its tail. That offsets the sloppiness that it lets through.
SHARPNESS = 0.6
SPAN = 6.0  # nats, before sharpening
GREEDY_TEMPERATURE = 0.5  # only to tell sure guesses from unsure ones
# Of a long text it sees the opening (the attention sink, and the start of a system prompt) and the end.
OPENING = 64  # tokens
RECENT = 512  # tokens: from this many to twice as many
ODDS_POWER = 0.53  # a draw's odds of being accepted are its odds under the draft, to this power. fit_odds.py fits it


def skipped(length: int, target_window: int = 0, draft_window: int = 0) -> range:
    """The positions to hide from the draft once `length` tokens are final.

    Each move of the window means reading it again, so it moves in long strides: a prompt row for each token.
    It depends on the length alone, so the next turn finds it in the prompt cache.
    """
    opening = OPENING
    recent = RECENT
    if draft_window < target_window:
        opening = min(opening, draft_window // 8)
        recent = max(1, min(recent, draft_window // 3))
    strides = max(0, (length - opening) // recent - 1)
    return range(opening, opening + strides * recent)


@jit((DOUBLES,))
def sharpened(probs: np.ndarray) -> np.ndarray:
    weights = probs ** (1 / SHARPNESS)
    return weights / weights.sum()


class DraftModel(Proposer):
    """Without a guard nothing makes up for what q leaves out, so it then sees everything, uncut and unsharpened."""

    lenient = True
    prior_draws: float = 50

    def __init__(self, new_view: Callable[[], CacheView], costs: Costs, state: State) -> None:
        self._view = new_view()
        self._costs = costs
        self._state = state
        self._logits: Logits = {}  # of the last step
        self._has_stepped = False
        self.views = [self._view]
        self._words = Visibility()  # all of the text but its pictures and sounds
        self._prepare_round()

    def attach(self, target: CacheView) -> None:
        self._words = Visibility(skipped=target.media.extents)
        self._view.see(self._words)
        self._prepare_round()

    def catch_up(self, roots: Sequence[Node]) -> Steps[None]:
        self._prepare_round()
        yield from ()

    def _prepare_round(self) -> None:
        state = self._state
        if state.method.guarded:
            middle = skipped(self._words.seen(len(state.tokens)), state.window, self._view.model.window)
            self._view.see(self._words.without(middle))

    def price(self) -> Price | None:
        state = self._state
        seen = self._view.visibility.seen(state.length)
        if seen > self._view.model.window:
            return None
        # A seeded reply must not depend on what the cache happened to hold.
        assume_cold = state.settings["seed"] is not None and not self._has_stepped
        backlog = seen if assume_cold else self._view.unread(state.particles[0])
        return Price(costs=self._costs, skipped=state.length - seen, backlog=backlog)

    def rows_behind(self) -> int:
        behind = max(0, self._view.unread(self._state.particles[0]) - 1)
        return behind if behind <= self._view.inline_prefill else 0

    def read(self, tips: Sequence[Node], nodes: Collection[Node]) -> Steps[None]:
        view = self._view
        wanted = {node for node in nodes if view.visibility.seen(node.position) < view.model.window}
        self._logits = yield from view.evaluate(tips, wanted)
        if self._logits:
            self._has_stepped = True

    def propose(self, node: Node) -> Offer | None:
        if node not in self._logits:
            return None
        logits = sampler.adjusted(self._state, node, self._logits[node])
        temperature = self._state.settings["temperature"]
        if self._state.method.guarded:
            tokens, confidence = scan.likeliest(logits, temperature or GREEDY_TEMPERATURE, SPAN)
            probs = sharpened(confidence)
        else:
            tokens, probs = scan.likeliest(logits, temperature, math.inf)
            confidence = probs
        if len(tokens) == 0:
            sampler.check_numbers(self._logits[node])
            return None
        return Offer(tokens=tokens, probs=probs, confidence=confidence)

    def odds(self, confidence: float) -> float:
        return float(odds_of(confidence) ** ODDS_POWER)
