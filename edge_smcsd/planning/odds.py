"""Pool what all proposers say at one node.

Each adds odds o(x) to tokens, and x is expected with chance o(x) / (1 + Σ o). So two that agree count for more than
either, and one that is sure outweighs the rest.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..smc import sampler
from ..smc.node import Node
from ..smc.state import State
from .acceptance import Acceptance
from .proposer import Proposer


class Guess(NamedTuple):
    rate: Acceptance  # its guesser's
    token: int
    odds: float  # as corrected by that rate


class Odds:
    """The chance of each child of a node, given the node."""

    def __init__(
        self, state: State, node: Node, guessers: Iterable[Proposer], rates: Mapping[Proposer, Acceptance]
    ) -> None:
        self._guesses: list[Guess] = []
        for guesser in guessers:
            rate = rates[guesser]
            self._guesses += [Guess(rate, token, odds * rate.scale) for token, odds in guesser.guess(node)]
        if state.constrained and self._guesses:
            tokens = np.array([guess.token for guess in self._guesses], np.int32)
            possible = sampler.possible(state, node, tokens)
            self._guesses = [guess for guess, kept in zip(self._guesses, possible) if kept]

        self._pooled: dict[int, float] = {}  # the guessers' odds, by token
        for guess in self._guesses:
            if guess.token < state.vocabulary_size:
                self._pooled[guess.token] = self._pooled.get(guess.token, 0.0) + guess.odds
        self._undrawn = dict(self._pooled)
        self._drawn: dict[int, float] = {}  # each draw's chance of being the child that is taken
        self.all_refused = 1.0  # the chance that every draw so far is

    def chance(self, odds: float, token: int | None = None) -> float:
        """That a next draw with these odds is accepted, if it is tried. Guesses at the same token add to them."""
        guessed = 0.0 if token is None else self._undrawn.get(token, 0.0)
        return (odds + guessed) / (1 + odds + sum(self._undrawn.values()))

    def add_draw(self, token: int, odds: float) -> float:
        """Gives its `chance`."""
        chance = self.chance(odds, token)
        self._drawn[token] = self.all_refused * chance
        self.all_refused *= 1 - chance
        self._undrawn.pop(token, None)
        return chance

    def children(self) -> dict[int, float]:
        """Each token's chance. Guesses are tried only once all draws are refused."""
        unit = self.all_refused / (1 + sum(self._undrawn.values()))
        return self._drawn | {token: unit * odds for token, odds in self._undrawn.items()}

    def best_guess(self) -> float:
        """Its chance, without any draws."""
        return max(self._pooled.values(), default=0.0) / (1 + sum(self._pooled.values()))

    def learn(self, taken: int) -> None:
        """The gradient of log chance(taken) in each guesser's log scale."""
        whole = 1 + sum(self._pooled.values())
        for guess in self._guesses:
            share_of_hit = guess.odds / self._pooled[taken] if guess.token == taken else 0.0
            guess.rate.correct(predicted=guess.odds / whole, outcome=share_of_hit)
