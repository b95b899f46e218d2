"""Drop a conversation's oldest turns until it fits."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ContextError, TooManyMedia
from .messages import MOST_MESSAGES

REPLY_SHARE = 1 / 8  # of the context, which is left for the reply
_ALWAYS_KEPT = ("system", "developer")


def trimmed(messages: list[Any], length: Callable[[list[Any]], int], window: int) -> list[Any]:
    """System messages stay, the user's last one, and the last step of the tool loop after it.

    `length` counts a prompt's tokens, and checks it.
    """
    roles = [one.get("role") if isinstance(one, Mapping) else None for one in messages]
    questions = [i for i, role in enumerate(roles) if role == "user"]
    if not questions or None in roles:
        return messages
    question = questions[-1]
    steps = [i for i in range(question + 1, len(roles)) if roles[i] == "assistant" and messages[i].get("tool_calls")]

    def fits(kept: list[Any]) -> bool:
        try:
            return len(kept) <= MOST_MESSAGES and length(kept) <= window * (1 - REPLY_SHARE)
        except (ContextError, TooManyMedia):
            return False

    def since(start: int) -> list[Any]:
        return [one for i, one in enumerate(messages) if i >= start or i == question or roles[i] in _ALWAYS_KEPT]

    turns = questions + steps[1:]
    if len(turns) < 2 or fits(messages):
        return messages
    cuts = _cuts(messages, questions, window) + _cuts(messages, steps, window)
    # The last cut is taken untried, so that the caller meets the error if even that is too long.
    first_that_fits = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(since(cut)))
    return since(cuts[first_that_fits])


def _cuts(messages: list[Any], turns: list[int], window: int) -> list[int]:
    """The turns at which a trimmed conversation may begin.

    Each new cut means reading all again. So cuts lie about a quarter of the context apart, and stay where they are
    as the conversation grows. After the last of those, any turn will do.
    """
    cuts = []
    size = 0  # bytes since the last cut. A token is about four in any script
    for start, following in itertools.pairwise(turns[:-1]):
        size += len(str(messages[start:following]).encode())
        if size >= window:
            cuts.append(following)
            size = 0
    last_stride = cuts[-1] if cuts else 0
    return cuts + [turn for turn in turns[1:] if turn > last_stride]
