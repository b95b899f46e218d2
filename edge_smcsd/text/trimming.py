"""Drop a conversation's oldest turns until it fits."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ContextError

REPLY_SHARE = 1 / 8  # of the context, which is left for the reply


def trimmed(messages: list[Any], length: Callable[[list[Any]], int], window: int) -> list[Any]:
    """System messages stay, and all from the user's last one. `length` counts a prompt's tokens, and checks it."""

    def fits(kept: list[Any]) -> bool:
        try:
            return length(kept) <= window * (1 - REPLY_SHARE)
        except ContextError:
            return False

    def since(start: int) -> list[Any]:
        return [one for i, one in enumerate(messages) if i >= start or one["role"] in ("system", "developer")]

    turns = [i for i, one in enumerate(messages) if isinstance(one, Mapping) and one.get("role") == "user"]
    if len(turns) < 2 or fits(messages):
        return messages
    cuts = _cuts(messages, turns, window)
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
