"""Work that asks for rows and is handed their logits, so that any number of jobs can share a batch."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np

from ..caches.view import CacheView, Request
from ..smc.round import Steps
from ..smc.state import State


class Job:
    def __init__(self, state: State, target: CacheView, others: Iterable[CacheView], steps: Steps[None]) -> None:
        self.state, self.target, self.views, self.steps = state, target, [target, *others], steps
        self.least_slots = state.method.particles or 1
        self.cancelled = threading.Event()
        self.done: Future[None] = Future()  # once it has finished, failed or been cancelled, and given its cells back
        # The scheduler keeps these: what the job waits for, the jobs in its batches, and the particles it may have.
        self.request: Request | None = None
        self.replies = self.slots = 1
        self.prompt = np.array(state.tokens[: state.prompt_length * state.settings["cache"]], np.int32)  # to share
        self.reading_from: int | None = None  # while it reads its prompt: how much of that it found cached

    def readmit(self) -> None:
        """After a pause, in which it gave its cells back."""
