"""What the planner and the proposers keep from one reply to the next: under 2 MB in all."""

from collections.abc import Callable
from functools import partial

from ..planning.planner import Experience
from ..planning.proposer import Proposer
from ..settings import Settings
from ..smc.state import State
from .forced import Forced
from .recycling import Recycling, empty_table
from .suffix_store import EarlierReplies, SuffixStore


class Tables:
    def __init__(self) -> None:
        self.proposers: list[Callable[[State], Proposer]] = [
            partial(SuffixStore, EarlierReplies()),
            partial(Recycling, empty_table()),
            Forced,
        ]
        self.experience = Experience()

    def shared_with(self, settings: Settings) -> "Tables":
        """Timing could betray what other replies wrote, as it can through the prompt cache; and a seed must repeat."""
        return self if settings["cache"] and settings["seed"] is None else Tables()
