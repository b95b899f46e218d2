"""One round's draws. The trie has a root for each distinct particle."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from . import distribution
from .node import Node
from .state import State


class Proposal(NamedTuple):
    """q at one node, over its S tokens: exactly the distribution that is drawn from."""

    tokens: np.ndarray  # (S,) int32
    probs: np.ndarray  # (S,) float64
    lenient: bool  # it earns and spends the error budget


class Fork(NamedTuple):
    """The n draws at one node."""

    proposal: Proposal
    particles: list[int]  # who drew each
    draws: np.ndarray  # (n,) places in the proposal
    children: list[Node]  # equal draws lead to the same one


class Trie:
    def __init__(self, state: State) -> None:
        self.tips = list(state.particles)  # for each particle, the deepest node that the target will score
        self.scored = dict.fromkeys(node for node in self.tips if not node.final)  # the target's rows
        self.forks: dict[Node, Fork] = {}
        self._state, self._nodes = state, dict[tuple[Node, int, bool], Node]()

    def particles_at(self, node: Node) -> list[int]:
        return [i for i, tip in enumerate(self.tips) if tip is node]

    def child(self, parent: Node, token: int, drafted: bool) -> Node:
        """A token from the target is kept apart from an equal drafted one: a round must end on an unread node."""
        key = (parent, token, drafted)
        if key not in self._nodes:
            self._nodes[key] = self._state.child(parent, token)
        return self._nodes[key]

    def draw(self, node: Node, proposal: Proposal) -> None:
        """Once for each particle there."""
        particles = self.particles_at(node)
        draws = [distribution.draw(proposal.probs, self._state.rng.random()) for _ in particles]
        children = [self.child(node, int(proposal.tokens[draw]), drafted=True) for draw in draws]
        self.forks[node] = Fork(proposal, particles, np.array(draws), children)

    def extend(self, node: Node, children: Iterable[Node]) -> None:
        """Give these children of a node a row, and move there the particles that drew them."""
        self.scored |= dict.fromkeys(children)
        for particle, child in zip(self.forks[node].particles, self.forks[node].children):
            if child in self.scored:
                self.tips[particle] = child
