"""One round's draws. The trie has a root for each distinct particle, and its branches end in `tips`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .node import Node
from .state import State


class Proposal(NamedTuple):
    """q at one node, over its S tokens: exactly the distribution of the first draw."""

    tokens: np.ndarray  # (S,) int32
    probs: np.ndarray  # (S,) float64
    lenient: bool  # it earns and spends the error budget


NO_PROPOSAL = Proposal(tokens=np.empty(0, np.int32), probs=np.empty(0), lenient=False)


@dataclass(slots=True)
class Fork:
    """A node's children, in the order in which they are tried: first the draws from q, then any guesses."""

    proposal: Proposal
    children: list[Node] = field(default_factory=list)
    draws: int = 0


class Trie:
    """It may grow in any order, by any rule that has not seen the draw that it decides on. No draw is taken back."""

    def __init__(self, state: State) -> None:
        self.tips = dict.fromkeys(state.particles)  # of the branches; each takes a sequence slot
        self.scored = dict.fromkeys(node for node in self.tips if not node.final)  # the target's rows
        self.forks: dict[Node, Fork] = {}
        self._state = state
        self._children: dict[tuple[Node, int], Node] = {}
        self._last_children: dict[tuple[Node, int], Node] = {}

    def child(self, parent: Node, token: int) -> Node:
        """The one node that all draws and guesses of this token share."""
        if (parent, token) not in self._children:
            self._children[parent, token] = self._state.child(parent, token)
        return self._children[parent, token]

    def last_child(self, parent: Node, token: int) -> Node:
        """A walk's last token is kept apart from an equal drafted one: a round must end on an unread node."""
        if (parent, token) not in self._last_children:
            self._last_children[parent, token] = self._state.child(parent, token)
        return self._last_children[parent, token]

    def add_draw(self, node: Node, proposal: Proposal, token: int) -> Node:
        """One more child of a scored node. Under a guard it was drawn from q without the earlier draws."""
        fork = self._fork(node, proposal)
        assert fork.proposal is proposal and fork.draws == len(fork.children), "draws come before guesses"
        child = self.child(node, token)
        fork.children.append(child)
        fork.draws += 1
        return child

    def score(self, node: Node) -> None:
        """Give a row to a node and those above it. One that was not drawn is a guess: a draw from a point mass."""
        if node.parent is None or node.final or node in self.scored:
            return
        self.score(node.parent)
        fork = self._fork(node.parent, NO_PROPOSAL)
        if node not in fork.children:
            fork.children.append(node)
        self.tips.pop(node.parent, None)
        self.tips[node] = None
        self.scored[node] = None

    def _fork(self, node: Node, proposal: Proposal) -> Fork:
        if node not in self.forks:
            self.forks[node] = Fork(proposal)
        return self.forks[node]
