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
_STRETCH = 64  # tokens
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
def _places(source: np.ndarray, token: int) -> list[int]:
    """Where a token stands, before the end."""
    found = []
    wanted = np.int32(token)
    for start in range(0, len(source) - 1, _STRETCH):
        stretch = source[start : min(start + _STRETCH, len(source) - 1)]
        hits = np.int32(0)  # counting vectorises, and collecting does not
        for i in range(len(stretch)):
            hits = np.int32(hits + np.int32(stretch[i] == wanted))
        if hits:
            for i in range(len(stretch)):
                if stretch[i] == wanted:
                    found.append(start + i)
    return found


@jit()
def _votes(text: np.ndarray, earlier: np.ndarray) -> dict[np.int32, float]:
    """A match of m tokens has m³ votes for the token after it."""
    votes = {np.int32(BREAK): 0.0}  # an entry tells numba the types
    last = len(text) - 1
    for source, weight in ((text, 1.0), (earlier, EARLIER_VOTE)):
        for end in _places(source, text[last]):
            following = source[end + 1]
            longest = min(LONGEST_MATCH, end + 1, last + 1)
            matched = 1
            while matched < longest and source[end - matched] == text[last - matched]:
                matched += 1
            votes[following] = votes.get(following, 0.0) + weight * matched**3
    votes[np.int32(BREAK)] = 0.0
    return votes


@jit()
def most_voted(text: np.ndarray, earlier: np.ndarray) -> list[tuple[int, float, float]]:
    """Tokens, their votes, and their shares of all votes."""
    votes = _votes(text, earlier)
    total = 0.0
    for count in votes.values():
        total += count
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
        self._text[: len(state.tokens)] = state.tokens
        self._path: list[Node] = []  # whose tokens follow the prompt there

    def guess(self, node: Node) -> Iterable[tuple[int, float]]:
        self._write_path(node)
        return continuations(self._text[: node.position + 1], self._earlier.tokens)

    def _write_path(self, node: Node) -> None:
        """All but the end of the last path that was asked about still serves."""
        start = self._state.prompt_length
        path = self._path
        missing = []
        for step in node.back_to(start):
            if step.position - start < len(path) and path[step.position - start] is step:
                break
            missing.append(step)
        for step in reversed(missing):
            path[step.position - start :] = [step]
            self._text[step.position] = step.token

    def learn(self, verified: Round) -> None:
        if verified.committed and verified.committed[-1].final:
            self._earlier.add(self._state.tokens[self._state.prompt_length :])
