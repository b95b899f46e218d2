"""Guess what followed wherever a text has ended like this one (SuffixDecoding, arXiv 2411.04975)."""

from collections.abc import Iterable

import numpy as np

from ..planning.proposer import Proposer
from ..smc.jit import TOKENS, jit
from ..smc.node import Node
from ..smc.round import Round
from ..smc.state import State

KEPT_TOKENS = 2**15  # of earlier replies
LONGEST_MATCH = 64
GUESSES = 4
EARLIER_VOTE = 0.25  # of a match in another reply, against one in this text
BREAK = -1  # after each earlier reply
# A token has the odds ODDS · votes^VOTES_POWER · (its share of all votes)^SHARE_POWER. fit_odds.py fits these.
ODDS = 0.43
VOTES_POWER = 0.43
SHARE_POWER = 0.8


class EarlierReplies:
    def __init__(self) -> None:
        self.tokens = np.empty(0, np.int32)

    def add(self, reply: list[int]) -> None:
        self.tokens = np.concatenate([self.tokens, np.array([*reply, BREAK], np.int32)])[-KEPT_TOKENS:]


@jit()
def most_voted(text: np.ndarray, earlier: np.ndarray) -> list[tuple[int, float, float]]:
    """Tokens, their votes, and their shares of all votes. A match of m tokens has m³ votes for the token after it."""
    votes = {np.int32(BREAK): 0.0}  # an entry tells numba the types
    total = 0.0
    last = len(text) - 1
    for source, weight in ((text, 1.0), (earlier, EARLIER_VOTE)):
        for end in range(len(source) - 1):
            if source[end] == text[last] and source[end + 1] != BREAK:
                longest = min(LONGEST_MATCH, end + 1, last + 1)
                matched = 1
                while matched < longest and source[end - matched] == text[last - matched]:
                    matched += 1
                following = source[end + 1]
                votes[following] = votes.get(following, 0.0) + weight * matched**3
                total += weight * matched**3
    found = []
    for _ in range(min(GUESSES, len(votes) - 1)):
        best = np.int32(BREAK)
        most = 0.0
        for token, count in votes.items():
            if count > most:
                best = token
                most = count
        found.append((int(best), most, most / total))
        votes[best] = 0.0
    return found


@jit((TOKENS, TOKENS))
def continuations(text: np.ndarray, earlier: np.ndarray) -> list[tuple[int, float]]:
    """Tokens and their odds."""
    return [
        (token, ODDS * votes**VOTES_POWER * share**SHARE_POWER) for token, votes, share in most_voted(text, earlier)
    ]


class SuffixStore(Proposer):
    def __init__(self, earlier: EarlierReplies, state: State) -> None:
        self._earlier = earlier
        self._state = state
        self._text = np.empty(state.last_position + 1, np.int32)
        self._copied = 0  # committed tokens that are in the text already

    def guess(self, node: Node) -> Iterable[tuple[int, float]]:
        known = len(self._state.tokens)
        tail = self._state.tokens[self._copied :] + [step.token for step in node.since(known)]
        self._text[self._copied : node.position + 1] = tail
        self._copied = known
        return continuations(self._text[: node.position + 1], self._earlier.tokens)

    def learn(self, verified: Round) -> None:
        if verified.committed and verified.committed[-1].final:
            self._earlier.add(self._state.tokens[self._state.prompt_length :])
