"""Guess what followed wherever a text has ended like this one (SuffixDecoding, arXiv 2411.04975)."""

from collections.abc import Iterable

import numpy as np

from ..planning.proposer import Proposer
from ..smc.jit import jit
from ..smc.node import Node
from ..smc.round import Round
from ..smc.state import State

KEPT_TOKENS = 2**15  # of earlier replies
LONGEST_MATCH = 64
GUESSES = 4
EARLIER_VOTE = 0.25  # of a match in another reply, against one in this text
BREAK = -1  # after each earlier reply


class EarlierReplies:
    def __init__(self) -> None:
        self.tokens = np.empty(0, np.int32)

    def add(self, reply: list[int]) -> None:
        self.tokens = np.concatenate([self.tokens, np.array([*reply, BREAK], np.int32)])[-KEPT_TOKENS:]


@jit
def continuations(text: np.ndarray, earlier: np.ndarray) -> list[tuple[int, float]]:
    """The tokens with most votes, and their odds. A match of m tokens has m³ votes for the token after it."""
    votes, total, last = {np.int32(BREAK): 0.0}, 0.0, len(text) - 1
    for source, weight in ((text, 1.0), (earlier, EARLIER_VOTE)):
        for end in range(len(source) - 1):
            if source[end] == text[last] and source[end + 1] != BREAK:
                matched, longest = 1, min(LONGEST_MATCH, end + 1, last + 1)
                while matched < longest and source[end - matched] == text[last - matched]:
                    matched += 1
                votes[source[end + 1]] = votes.get(source[end + 1], 0.0) + weight * matched**3
                total += weight * matched**3
    found = []
    for _ in range(min(GUESSES, len(votes) - 1)):
        best, most = np.int32(BREAK), 0.0
        for token, count in votes.items():
            if count > most:
                best, most = token, count
        found.append((int(best), 0.43 * most**0.43 * (most / total) ** 0.8))  # fitted on SmolLM2
        votes[best] = 0.0
    return found


class SuffixStore(Proposer):
    def __init__(self, earlier: EarlierReplies, state: State) -> None:
        self._earlier, self._state, self._copied = earlier, state, 0
        self._text = np.empty(state.last_position + 1, np.int32)

    def guess(self, node: Node) -> Iterable[tuple[int, float]]:
        known = len(self._state.tokens)
        tail = self._state.tokens[self._copied :] + [step.token for step in node.since(known)]
        self._text[self._copied : node.position + 1], self._copied = tail, known
        return continuations(self._text[: node.position + 1], self._earlier.tokens)

    def learn(self, verified: Round) -> None:
        if verified.committed and verified.committed[-1].final:
            self._earlier.add(self._state.tokens[self._state.prompt_length :])
