"""Pool what all proposers say at one node.

Each adds odds o(x) to tokens, and x is expected with chance o(x) / (1 + Σ o). So two that agree count for more than
either, and one that is sure outweighs the rest.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ..smc import sampler
from ..smc.node import Node
from ..smc.state import State
from .acceptance import Acceptance
from .proposer import Proposer


class Odds:
    """The chance of each child of a node, given the node."""

    def __init__(
        self, state: State, node: Node, guessers: Iterable[Proposer], rates: Mapping[Proposer, Acceptance]
    ) -> None:
        self._guesses = [
            (rates[one], token, odds * rates[one].scale) for one in guessers for token, odds in one.guess(node)
        ]
        if state.constrained and self._guesses:
            possible = sampler.possible(state, node, np.array([token for _, token, _ in self._guesses], np.int32))
            self._guesses = [guess for guess, kept in zip(self._guesses, possible) if kept]
        self._pooled: dict[int, float] = {}
        for _, token, odds in self._guesses:
            if token < state.size:
                self._pooled[token] = self._pooled.get(token, 0.0) + odds
        self._open, self._drawn = dict(self._pooled), dict[int, float]()
        self.left = 1.0  # the chance that every draw so far is refused

    def chance(self, token: int, odds: float) -> float:
        """That a next draw with these odds is accepted, if it is tried."""
        return (odds + self._open.get(token, 0.0)) / (1 + odds + sum(self._open.values()))

    def add_draw(self, token: int, odds: float) -> float:
        chance = self.chance(token, odds)
        self._drawn[token], self.left = self.left * chance, self.left * (1 - chance)
        self._open.pop(token, None)
        return chance

    def children(self) -> dict[int, float]:
        unit = self.left / (1 + sum(self._open.values()))
        return self._drawn | {token: unit * odds for token, odds in self._open.items()}

    def best_guess(self) -> float:
        return max(self._pooled.values(), default=0.0) / (1 + sum(self._pooled.values()))

    def learn(self, taken: int) -> None:
        """The gradient of log chance(taken) in each guesser's log scale."""
        whole = 1 + sum(self._pooled.values())
        for rate, token, odds in self._guesses:
            rate.correct(odds / whole, odds / self._pooled[token] if token == taken else 0.0)
