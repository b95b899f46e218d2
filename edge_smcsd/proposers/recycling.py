"""Guess what the target predicted after the same token or two, in any row (Token Recycling, arXiv 2408.08696)."""

from collections.abc import Iterable

import numpy as np

from ..planning.proposer import Proposer
from ..smc import distribution
from ..smc.jit import jit
from ..smc.node import Node
from ..smc.round import Round
from ..smc.state import State

ENTRIES, KEPT = 2**14, 4  # contexts, and predictions for each
TEMPERATURE, SPAN = 0.7, 4.0  # one for all replies, whatever their own; nats
LEAST_WEIGHT = 0.15  # of the newest row in an entry's running mean
ODDS = (0.1, 0.18)  # of a prediction of probability ½, after one token and after two; fitted on SmolLM2


def empty_table() -> np.ndarray:
    """A hash table, in which a new context takes the place of whatever it collides with.

    An entry is a row: the context, how often it was seen, the tokens, and their probabilities.
    """
    return np.zeros((ENTRIES, 2 + 2 * KEPT))


@jit
def _entry(table: np.ndarray, before: int, token: int, order: int) -> tuple[int, np.ndarray]:
    context = (before + 1) * order << 24 | token + 1
    return context, table[context * 48271 % 2147483647 * 48271 % 2147483647 % ENTRIES]


@jit
def remember(table: np.ndarray, before: int, token: int, tokens: np.ndarray, probs: np.ndarray) -> None:
    for order in range(2):
        context, entry = _entry(table, before, token, order)
        if entry[0] != context:
            entry[:] = 0
        entry[0], entry[1] = context, entry[1] + 1
        weight, listed, kept = max(1 / entry[1], LEAST_WEIGHT), entry[2 : 2 + KEPT], entry[2 + KEPT :]
        for k in range(KEPT):
            kept[k] *= 1 - weight
        for i in range(len(tokens)):
            place = 0  # its own, or else the weakest
            for k in range(1, KEPT):
                if listed[place] != tokens[i] and (listed[k] == tokens[i] or kept[k] < kept[place]):
                    place = k
            if listed[place] == tokens[i]:
                kept[place] += weight * probs[i]
            elif kept[place] < weight * probs[i]:
                listed[place], kept[place] = tokens[i], weight * probs[i]


@jit
def recall(table: np.ndarray, before: int, token: int) -> list[tuple[int, float]]:
    """Tokens and their odds. One that both contexts predict is listed twice."""
    found = []
    for order in range(2):
        context, entry = _entry(table, before, token, order)
        for k in range(KEPT):
            probability = entry[2 + KEPT + k]
            if entry[0] == context and probability > 0:
                found.append((int(entry[2 + k]), ODDS[order] * (probability / (1.02 - probability)) ** 0.35))
    return found


class Recycling(Proposer):
    def __init__(self, table: np.ndarray, state: State) -> None:
        self._table, self._size = table, state.size

    def guess(self, node: Node) -> Iterable[tuple[int, float]]:
        return recall(self._table, (node.parent or node).token, node.token)

    def learn(self, verified: Round) -> None:
        for node, logits in verified.rows.items():
            predicted = distribution.propose(logits[: self._size], TEMPERATURE, SPAN)
            remember(self._table, (node.parent or node).token, node.token, *predicted)
