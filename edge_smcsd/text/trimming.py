"""Drop a conversation's oldest turns until it fits."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ContextError

REPLY_SHARE = 1 / 8  # of the context, which is left for the reply


def trimmed(messages: list[Any], length: Callable[[list[Any]], int], window: int) -> list[Any]:
    """System messages stay, and all from the user's last one. `length` counts a prompt's tokens, and checks it."""

    def fits(kept: list[Any]) -> bool:
        with contextlib.suppress(ContextError):
            return length(kept) <= window * (1 - REPLY_SHARE)
        return False

    def since(start: int) -> list[Any]:
        return [one for i, one in enumerate(messages) if i >= start or one["role"] in ("system", "developer")]

    turns = [i for i, one in enumerate(messages) if isinstance(one, Mapping) and one.get("role") == "user"]
    if len(turns) < 2 or fits(messages):
        return messages
    # Each new cut means reading all again. So cuts lie about a quarter of the context apart, and stay where they are
    # as the conversation grows. A token is about four bytes in any script.
    cuts, size = list[int](), 0
    for start, following in itertools.pairwise(turns[:-1]):
        if (size := size + len(str(messages[start:following]).encode())) >= window:
            cuts, size = [*cuts, following], 0
    cuts += [turn for turn in turns[1:] if turn > max(cuts, default=0)]
    return since(cuts[bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(since(cut)))])
