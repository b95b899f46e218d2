"""Pool what all proposers say at one node.

Each adds odds o(x) to tokens, and x is expected with chance o(x) / (1 + Σ o). So two that agree count for more than
either, and one that is sure outweighs the rest.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..smc import sampler
from ..smc.node import Node
from ..smc.state import State
from .acceptance import Acceptance
from .proposer import Proposer


class Guesses(NamedTuple):
    """One guesser's."""

    rate: Acceptance
    scale: float  # that rate's, when they were made
    stated: Sequence[tuple[int, float]]  # tokens and their odds


class Odds:
    """The chance of each child of a node, given the node."""

    def __init__(
        self, state: State, node: Node, guessers: Iterable[Proposer], rates: Mapping[Proposer, Acceptance]
    ) -> None:
        self._guesses: list[Guesses] = []
        pooled: dict[int, float] = {}  # the guessers' odds, by token
        for guesser in guessers:
            stated = list(guesser.guess(node))
            if stated and state.constrained:
                possible = sampler.possible(state, node, np.array([token for token, _ in stated], np.int32))
                stated = list(itertools.compress(stated, possible))
            if not stated:
                continue
            rate = rates[guesser]
            self._guesses.append(Guesses(rate, rate.scale, stated))
            for token, odds in stated:
                if token < state.vocabulary_size:
                    pooled[token] = pooled.get(token, 0.0) + rate.scale * odds
        self._pooled = pooled
        self._undrawn = dict(pooled)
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
        for guesses in self._guesses:
            all_odds = guesses.scale * sum(odds for _, odds in guesses.stated)
            taken_odds = guesses.scale * sum(odds for token, odds in guesses.stated if token == taken)
            share_of_hit = taken_odds / self._pooled[taken] if taken_odds else 0.0
            guesses.rate.correct(predicted=min(1.0, all_odds / whole), outcome=share_of_hit)
