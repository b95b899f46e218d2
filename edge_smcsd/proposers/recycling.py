"""Guess what the target predicted after the same token or two, in any row (Token Recycling, arXiv 2408.08696)."""

from collections.abc import Iterable

import numpy as np

from ..planning.proposer import Proposer
from ..smc import scan
from ..smc.jit import DOUBLES, INT, TABLE, TOKENS, jit
from ..smc.node import Node
from ..smc.round import Round
from ..smc.state import State

ENTRIES = 2**14  # contexts
KEPT = 4  # predictions for each
TEMPERATURE = 0.7  # one for all replies, whatever their own
SPAN = 4.0  # nats
LEAST_WEIGHT = 0.15  # of the newest row in an entry's running mean
MOST_UNVISITED = 2  # rows of a round that are scanned for this alone
# A prediction of probability p has the odds ODDS[order] · (p / (CERTAINTY − p))^ODDS_POWER. fit_odds.py fits these.
ODDS = (0.1, 0.18)  # after one token, and after two
CERTAINTY = 1.02
ODDS_POWER = 0.35

# The columns of an entry.
_CONTEXT = 0
_TIMES_SEEN = 1
_TOKENS = 2
_PROBS = _TOKENS + KEPT
# Lehmer's generator, as a hash.
_MULTIPLIER = 48271
_MODULUS = 2**31 - 1


def empty_table() -> np.ndarray:
    """A hash table with an entry in each row. A new context takes the place of whatever it collides with."""
    return np.zeros((ENTRIES, _PROBS + KEPT))


@jit()
def _entry(table: np.ndarray, before: int, token: int, order: int) -> tuple[int, np.ndarray]:
    """The context as one number, which is never 0, and its row. Order 0 leaves the token before out."""
    context = token + 1
    if order > 0:
        context |= (before + 1) << 24
    hashed = context * _MULTIPLIER % _MODULUS * _MULTIPLIER % _MODULUS
    return context, table[hashed % ENTRIES]


@jit()
def _place(listed: np.ndarray, kept: np.ndarray, token: int) -> int:
    """The token's own place in an entry, or else the weakest prediction's."""
    weakest = 0
    for k in range(KEPT):
        if listed[k] == token:
            return k
        if kept[k] < kept[weakest]:
            weakest = k
    return weakest


@jit((TABLE, INT, INT, TOKENS, DOUBLES))
def remember(table: np.ndarray, before: int, token: int, tokens: np.ndarray, probs: np.ndarray) -> None:
    """Blend one row's predictions into the running means of both its contexts."""
    for order in range(2):
        context, entry = _entry(table, before, token, order)
        if entry[_CONTEXT] != context:
            entry[:] = 0
        entry[_CONTEXT] = context
        entry[_TIMES_SEEN] += 1
        weight = max(1 / entry[_TIMES_SEEN], LEAST_WEIGHT)
        listed = entry[_TOKENS:_PROBS]
        kept = entry[_PROBS:]
        for k in range(KEPT):
            kept[k] *= 1 - weight
        for i in range(len(tokens)):
            place = _place(listed, kept, tokens[i])
            if listed[place] == tokens[i]:
                kept[place] += weight * probs[i]
            elif kept[place] < weight * probs[i]:
                listed[place] = tokens[i]
                kept[place] = weight * probs[i]


@jit()
def predictions(table: np.ndarray, before: int, token: int) -> list[tuple[int, int, float]]:
    """Tokens, the orders of the contexts that predict them, and their probabilities there."""
    found = []
    for order in range(2):
        context, entry = _entry(table, before, token, order)
        for k in range(KEPT):
            probability = entry[_PROBS + k]
            if entry[_CONTEXT] == context and probability > 0:
                found.append((int(entry[_TOKENS + k]), order, probability))
    return found


@jit((TABLE, INT, INT))
def recall(table: np.ndarray, before: int, token: int) -> list[tuple[int, float]]:
    """Tokens and their odds. One that both contexts predict is listed twice."""
    return [
        (predicted, ODDS[order] * (probability / (CERTAINTY - probability)) ** ODDS_POWER)
        for predicted, order, probability in predictions(table, before, token)
    ]


def _token_before(node: Node) -> int:
    return (node.parent or node).token


class Recycling(Proposer):
    def __init__(self, table: np.ndarray, state: State) -> None:
        self._table = table
        self._vocabulary_size = state.vocabulary_size

    def guess(self, node: Node) -> Iterable[tuple[int, float]]:
        return recall(self._table, _token_before(node), node.token)

    def learn(self, verified: Round) -> None:
        """From the rows that a walk has scanned already, and from the first few others, which were the likeliest."""
        for node, p in verified.visited.items():
            tokens, probs = scan.near_peak(p.logits, p.peaks, TEMPERATURE, SPAN)
            remember(self._table, _token_before(node), node.token, tokens, probs)
        unvisited = [node for node in verified.rows if node not in verified.visited]
        for node in unvisited[:MOST_UNVISITED]:
            tokens, probs = scan.likeliest(verified.rows[node][: self._vocabulary_size], TEMPERATURE, SPAN)
            remember(self._table, _token_before(node), node.token, tokens, probs)
