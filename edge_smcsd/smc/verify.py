"""Traversal verification (arXiv 2505.12398) at one node. For a chain it is block verification (arXiv 2403.10444).

A node is accepted with chance a, so its subtree must supply the measure u = a·π. Child j, drawn from q_j, is accepted
with chance min(1, u(x)/q_j(x)), which supplies min(u, q_j) on average. If it and all below it are refused, then

    u ← max(u − q_j, 0) / (Σ max(u − q_j, 0) + 1 − Σ u)

is still owed, and after the last child a token is drawn from u, with chance Σ u. Adding a child anywhere leaves the
mean outcome as it was, which is why the trie may grow by any rule that does not look ahead.
"""

from typing import NamedTuple

import numpy as np

from .jit import DOUBLES, FLOAT, INT, INTS, TOKENS, jit


class Tries(NamedTuple):
    chances: np.ndarray  # (n,): a for each child, once those before it are refused
    owed: np.ndarray  # (S,): the last u
    owed_outside: float
    refusal: float  # 1 − Σ u


@jit((TOKENS, DOUBLES, INTS))
def support(tokens: np.ndarray, probs: np.ndarray, children: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """q's tokens and probabilities, widened to hold all the children's tokens, and the places of those."""
    size = len(tokens)
    listed = np.empty(size + len(children), np.int32)
    q = np.zeros(size + len(children))
    for i in range(size):
        listed[i] = tokens[i]
        q[i] = probs[i]
    places = np.zeros(len(children), np.int64)
    for j, token in enumerate(children):
        listed[size] = token  # it ends the search, and stays if the token is new
        while listed[places[j]] != token:
            places[j] += 1
        if places[j] == size:
            size += 1
    return listed[:size], q[:size], places


@jit((DOUBLES, FLOAT, DOUBLES, INTS, INT, INT, FLOAT))
def tries(pi: np.ndarray, outside: float, q: np.ndarray, places: np.ndarray, first: int, last: int, a: float) -> Tries:
    """The children lie at `places` in π. From `first` up to `last` they count as draws, and otherwise as guesses.

    For a draw q_j is q without the earlier children, and for a guess a point mass. Any draw may count as a guess.
    """
    chances = np.empty(len(places))
    left = q.copy()  # without the children so far
    owed = np.empty(len(pi))
    for i in range(len(pi)):
        owed[i] = a * pi[i]
    owed_outside = a * outside
    refusal = 1 - a
    for j, place in enumerate(places):
        drawn = first <= j < last
        share = 1 / left.sum() if drawn else 0.0  # q_j = share·left
        proposed = share * left[place] if drawn else 1.0  # q_j(x)
        chances[j] = min(1.0, owed[place] / proposed)
        owed[place] = 0
        left[place] = 0
        mass = owed_outside
        for i in range(len(owed)):
            owed[i] = max(owed[i] - share * left[i], 0.0)
            mass += owed[i]
        if chances[j] == 1 or mass + refusal <= 0:  # the second means u = q_j, so it is the first but for rounding
            chances[j] = 1
            return Tries(chances[: j + 1], owed, owed_outside, 0.0)
        scale = 1 / (mass + refusal)
        for i in range(len(owed)):
            owed[i] *= scale
        owed_outside *= scale
        refusal *= scale
    return Tries(chances, owed, owed_outside, refusal)
