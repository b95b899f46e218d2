"""A model's hidden states, kept until the draft head that reads them has no more use for them."""

from collections.abc import Iterable

import numpy as np

from ..smc.node import Node


class HiddenStates:
    def __init__(self) -> None:
        self._states: dict[Node, np.ndarray] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._states

    def __getitem__(self, node: Node) -> np.ndarray:
        return self._states[node]

    def add(self, nodes: Iterable[Node], states: np.ndarray) -> None:
        """They are copied, since the model's next batch overwrites its own."""
        self._states.update(zip(nodes, states.copy()))

    def drop_before(self, position: int, but_for: Node | None) -> None:
        states = self._states.items()
        self._states = {node: state for node, state in states if node.position >= position or node is but_for}

    def clear(self) -> None:
        self._states.clear()
