"""Drafting from the context: what followed the last time that the text ended like this."""

import numpy as np

from ..smc.jit import jit
from ..smc.trie import Node, Proposal

LONGEST_MATCH = 24


@jit
def _continuation(tokens: np.ndarray) -> tuple[int, int]:
    last, guess, longest = len(tokens) - 1, 0, 0
    for end in range(last - 1, -1, -1):
        matched = 0
        while matched <= end and matched < LONGEST_MATCH and tokens[end - matched] == tokens[last - matched]:
            matched += 1
        if matched > longest:
            guess, longest = tokens[end + 1], matched
    return guess, longest


class Lookup:
    def __init__(self, committed: list[int], last_position: int) -> None:
        self._committed, self._copied = committed, 0
        self._tokens = np.empty(last_position + 1, np.int32)

    def guess(self, node: Node) -> tuple[int, int]:
        """The token after the latest longest match, and the match's length, which is 0 if there is none."""
        known = len(self._committed)
        self._tokens[self._copied : known], self._copied = self._committed[self._copied :], known
        self._tokens[known : node.position + 1] = [step.token for step in node.since(known)]
        return _continuation(self._tokens[: node.position + 1])


def certain(token: int) -> Proposal:
    return Proposal(np.array([token], np.int32), np.ones(1))
