"""Drafting from the context: what followed the last time that the text ended like this."""

import math

import numpy as np

from ..planning.proposer import Offer, Proposer
from ..smc.jit import jit
from ..smc.node import Node
from ..smc.state import State

LONGEST_MATCH = 24


@jit
def continuation(tokens: np.ndarray) -> tuple[int, int]:
    last, guess, longest = len(tokens) - 1, 0, 0
    for end in range(last - 1, -1, -1):
        matched = 0
        while matched <= end and matched < LONGEST_MATCH and tokens[end - matched] == tokens[last - matched]:
            matched += 1
        if matched > longest:
            guess, longest = tokens[end + 1], matched
    return guess, longest


class Lookup(Proposer):
    """Not lenient: that would make the text copy and repeat itself."""

    def __init__(self, state: State) -> None:
        self._committed, self._copied = state.tokens, 0
        self._tokens = np.empty(state.last_position + 1, np.int32)

    def propose(self, node: Node) -> Offer | None:
        """The token after the latest longest match, with the match's length as its confidence."""
        known = len(self._committed)
        self._tokens[self._copied : known], self._copied = self._committed[self._copied :], known
        self._tokens[known : node.position + 1] = [step.token for step in node.since(known)]
        token, matched = continuation(self._tokens[: node.position + 1])
        return Offer(np.array([token], np.int32), np.ones(1), np.array([matched])) if matched else None

    def log_odds(self, confidence: float) -> float:
        return -1.25 + 1.35 * math.log(confidence)  # from trials on SmolLM2, and a guess for other models
