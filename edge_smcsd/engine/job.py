"""Work that asks for rows and is handed their logits, so that any number of jobs can share a batch."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from ..caches.model import Row
from ..caches.spans import Media, Viewer
from ..caches.view import CacheView, Request
from ..smc.round import Steps
from ..smc.state import State

PATIENCE_SECONDS = 0.1  # for which a job may wait for a check, and still count as running


class Job:
    def __init__(
        self,
        state: State,
        target: CacheView,
        others: Iterable[CacheView],
        steps: Steps[None],
        media: Media | None = None,
    ) -> None:
        self.state = state
        self.target = target
        self.views = [target, *others]
        self.steps = steps
        self.least_slots = state.method.particles or 1
        shared = state.tokens[: state.prompt_length] if state.settings["cache"] else []
        self.shared_prompt = np.array(shared, np.int32)  # what other jobs may use of it
        self.reading_from: int | None = None  # while it reads its prompt: how much of that it found cached
        self.cancelled = threading.Event()
        self.done: Future[None] = Future()  # once it has finished, failed or been cancelled, and given its cells back
        self.viewer = Viewer(cache=state.settings["cache"], cancelled=self.cancelled)
        if media:
            target.show(media, self.viewer)

        # The scheduler keeps these.
        self.request: Request | None = None  # the rows that it waits for
        self.awaited: Future[Any] | None = None  # or else the work of another thread
        self.waits_since = 0.0
        self.failure: Exception | None = None  # of work that it had put off
        self.replies = 1  # in its batches
        self.slots = 1  # that it may have

    @property
    def is_parked(self) -> bool:
        return self.awaited is not None and not self.awaited.done()

    @property
    def is_stalled(self) -> bool:
        """It may never go on, or only once another job has run, so it must keep none from starting."""
        return self.is_parked and time.monotonic() - self.waits_since > PATIENCE_SECONDS

    @property
    def claimed_slots(self) -> int:
        return max(self.least_slots, *(view.claimed_slots for view in self.views))

    def record(self, request: Request, rows: Sequence[Row], states: np.ndarray | None, seconds: float) -> None:
        """These rows of its request have run, in a batch that took so long."""
        request.view.record(request, rows, states)

    def finish_with_logits(self) -> None:
        """The target's next batch is about to overwrite those of its last."""

    def do_chores(self) -> None:
        """All that it has put off until a batch is under way."""

    def readmit(self) -> None:
        """After a pause, in which it gave its cells back."""
