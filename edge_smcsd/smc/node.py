"""Tokens as nodes of a tree. Particles with the same history share a node, and so a row in each model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from .scoring import TokenScore


class Constraint(Protocol):
    """An immutable grammar state."""

    @property
    def allowed(self) -> np.ndarray | None:
        """(V,) bool; None if every token is."""

    @property
    def forced(self) -> int | None:
        """The token that spells the start of a text that must come next."""

    def after(self, token: int) -> "Constraint | None":
        """None once it has nothing more to hold."""


class Crossroads(ABC):
    """A `Constraint` at which a model chooses its way. What it cannot say on one of them still counts for that one."""

    @property
    @abstractmethod
    def heirs(self) -> np.ndarray:
        """(V,) bool. The likeliest of these takes over the probability of all that is not allowed."""


class Node:
    """Only `State` writes to one."""

    __slots__ = ("constraint", "credit", "error", "final", "parent", "position", "score", "taken_back", "token")

    def __init__(self, token: int, parent: "Node | None") -> None:
        self.token = token
        self.parent = parent
        self.position: int = parent.position + 1 if parent else 0
        self.final = False  # a reply ends here
        self.constraint: Constraint | None = None
        self.error = 0.0  # KL(π‖p) summed over the reply up to here, once a particle has come this way
        self.credit = 0.0  # what the reply has earned of its error budget up to here, and not spent
        self.score: TokenScore | None = None
        self.taken_back: tuple[int, ...] = ()  # tokens that followed it once, and may not again

    def back_to(self, position: int) -> "Iterator[Node]":
        """The path from this node up to `position`."""
        node: Node | None = self
        while node and node.position >= position:
            yield node
            node = node.parent

    def since(self, position: int) -> "list[Node]":
        """The path from `position` down to this node."""
        path = []
        node: Node | None = self
        while node and node.position >= position:
            path.append(node)
            node = node.parent
        return path[::-1]

    def ancestor(self, position: float) -> "Node":
        """The node at `position` on the path, or this one if it is shallower."""
        node = self
        while node.parent and node.position > position:
            node = node.parent
        return node


class Censor(Protocol):
    """Knows texts that a reply must never hold."""

    def offence(self, root: Node, end: Node) -> list[Node]:
        """The nodes that spell the first such text to be completed after `root`; none if there is none."""

    def cleared(self, tip: Node) -> Node:
        """The last node of the path that can be no part of one, whatever follows."""


def chain(tokens: Iterable[int]) -> Node:
    """The last node of a new path through these tokens."""
    node = None
    for token in tokens:
        node = Node(token, node)
    assert node is not None, "a prompt has at least one token"
    return node


def common_ancestor(nodes: Iterable[Node]) -> Node:
    level = set(nodes)
    while len(level) > 1:
        deepest = max(node.position for node in level)
        if deepest == 0:  # a prompt of one token, and its twins
            break
        level = {node.ancestor(deepest - 1) for node in level}
    return level.pop()
