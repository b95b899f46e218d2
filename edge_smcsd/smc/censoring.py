"""A particle that has written a banned text goes back to where that began, and may not take the same token there."""

from .node import Node
from .state import State

NARROW = 0.5  # a grammar that allows less than this share of the vocabulary leaves the model no free text


def censored(state: State, root: Node, end: Node) -> Node:
    """Where a walk from `root` to `end` really ends."""
    offence = state.censor.offence(root, end) if state.censor else []
    if not offence:
        return end
    # After going back, a reply may go on from a committed token in a way that makes that the beginning of one.
    undecided = [node for node in offence if node.position >= len(state.tokens)]
    tip = _before(state, _culprit(state, undecided))
    while state.is_dead_end(tip) and tip.position >= len(state.tokens):
        tip = _before(state, tip)
    return tip


def _before(state: State, node: Node) -> Node:
    assert node.parent
    return state.twin(node.parent, without=[node.token])


def _culprit(state: State, offence: list[Node]) -> Node:
    """In free text the first token, since a ban on a later one would only give a misspelling.

    Within a grammar that token may also begin the only good way on. There it is the last at which there was a choice.
    """
    if not state.constrained:
        return offence[0]
    for node in reversed(offence):
        assert node.parent
        constraint = state.recalled_constraint(node.parent)
        if constraint is None or constraint.allowed is None or constraint.allowed.mean() > NARROW:
            break
        if constraint.forced is None:
            return node
    return offence[0]
