"""Where a grammar leaves one text, the usual way to split it is nearly sure to be the target's."""

from ..planning.proposer import Proposer
from ..smc.node import Node
from ..smc.state import State

ODDS = 20.0


class Forced(Proposer):
    def __init__(self, state: State) -> None:
        self._state = state

    def guess(self, node: Node) -> list[tuple[int, float]]:
        constraint = self._state.constraint(node)
        if constraint is None or constraint.forced is None:
            return []
        return [(constraint.forced, ODDS)]
