"""Tokens as nodes of a tree. Particles with the same history share a node, and so a row in both models."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .protocol import Constraint

TARGET, DRAFT = 0, 1


class TokenScore(NamedTuple):
    token: int
    logprob: float  # by the target itself, before any sampling setting
    top: list[tuple[int, float]]  # the likeliest tokens there, with their logprobs
    excess: float  # -log p(token) - H(p), under the sampling settings
    in_tail: bool  # under 1% as likely as the likeliest token


class Node:
    __slots__ = ("constraint", "credit", "error", "holders", "parent", "position", "score", "token")

    def __init__(self, token: int, parent: "Node | None") -> None:
        self.token, self.parent = token, parent
        self.position: int = parent.position + 1 if parent else 0
        self.holders = [0, 0]  # for each model, a bit for each sequence id that holds this node's KV cell
        self.constraint: Constraint | None = None
        self.error = 0.0  # KL(π‖p) summed over the reply up to here, once a particle has come this way
        self.credit = 0.0  # what the reply has earned of its error budget up to here, and not spent
        self.score: TokenScore | None = None

    def since(self, position: int) -> "list[Node]":
        """The path from `position` down to this node."""
        path, node = [], self
        while node.position >= position:
            path.append(node)
            if node.parent is None:
                break
            node = node.parent
        return path[::-1]

    def ancestor(self, position: int) -> "Node":
        """The node at `position` on the path, or this one if it is shallower."""
        node = self
        while node.parent and node.position > position:
            node = node.parent
        return node


def chain(tokens: Iterable[int]) -> Node:
    node = None
    for token in tokens:
        node = Node(token, node)
    assert node is not None, "a prompt has at least one token"
    return node


def common_ancestor(nodes: Iterable[Node]) -> Node:
    level = set(nodes)
    while len(level) > 1:
        deepest = max(node.position for node in level)
        level = {node.ancestor(deepest - 1) for node in level}
    return level.pop()


class Proposal(NamedTuple):
    """The draft's law at a node: exactly the one that is drawn from."""

    tokens: np.ndarray
    probs: np.ndarray


class Fork(NamedTuple):
    """The draws at one node: their places in the proposal, the nodes that they lead to, and who drew them."""

    proposal: Proposal
    draws: np.ndarray
    children: list[Node]
    particles: list[int]
    from_context: bool
    survivals: list[float]  # what the planner expects of each draw


class Trie:
    """One round's growth. It has a root for each distinct particle."""

    def __init__(self, roots: list[Node], live: list[int]) -> None:
        self.tips = list(roots)  # for each particle, the deepest node that the target will score
        self.scored = dict.fromkeys(roots[i] for i in live)
        self.forks: dict[Node, Fork] = {}
        self._nodes: dict[tuple[Node, int, bool], Node] = {}

    def child(self, parent: Node, token: int, drafted: bool) -> Node:
        """A token from the target is kept apart from an equal drafted one: a round must end on an unread node."""
        key = (parent, token, drafted)
        if key not in self._nodes:
            self._nodes[key] = Node(token, parent)
        return self._nodes[key]
