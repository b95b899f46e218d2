"""Continuous batching: the running jobs share each draft step and each target batch."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..caches.view import Lane, Pool
from ..planning.costs import Profile
from ..smc.protocol import MAX_PARTICLES, MAX_ROWS, CacheFull, Model, Row
from ..smc.trie import DRAFT, TARGET
from .job import Job, Request, Steps
from .padding import Padder

GROWTH_CELLS = 64  # room that a job must find beyond its length to start


@dataclass(eq=False)
class _Entry:
    job: Job
    steps: Steps[None]
    request: Request | None = None


class Scheduler:
    """Not thread-safe: one thread submits and steps."""

    def __init__(self, models: Sequence[Model], profile: Profile, parallel: int = 1) -> None:
        self.pools = [Pool(model) for model in models]
        self.waiting: deque[_Entry] = deque()
        self.running: list[_Entry] = []  # oldest first
        self._parallel, self._steady = parallel, profile.steady
        self._padders = [Padder(costs, profile.steady) for costs in (profile.target, profile.draft) if costs]
        self._crowded = False  # a job was paused, and none has ended since

    def submit(self, job: Job) -> None:
        job.lanes = [Lane(pool, side) for side, pool in enumerate(self.pools)]
        self.waiting.append(_Entry(job, job.steps()))

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def cells_held(self) -> int:
        """In the target. Any thread may ask."""
        kept = sum(map(len, list(self.pools[TARGET].kept.values())))
        return kept + sum(entry.job.lanes[TARGET].cells for entry in list(self.running))

    def step(self) -> None:
        """One round of every reply, and one chunk of one prompt."""
        for entry in [entry for entry in (*self.running, *self.waiting) if entry.job.cancelled]:
            self._end(entry)
        self._admit()
        self._serve(DRAFT, self._asking(DRAFT, reading=True)[:1])
        while drafting := self._asking(DRAFT, reading=False):
            self._serve(DRAFT, drafting)
        self._serve(TARGET, self._asking(TARGET, reading=False) + self._asking(TARGET, reading=True)[:1])

    def abandon(self, error: Exception | None) -> None:
        """End every job."""
        for entry in (*self.running, *self.waiting):
            self._end(entry, error)

    def _asking(self, side: int, reading: bool) -> list[_Entry]:
        return [e for e in self.running if e.request and e.request.side == side and e.request.reading == reading]

    def _admit(self) -> None:
        while (
            self.waiting
            and len(self.running) < self._parallel
            and (not self.running or self._fits(self.waiting[0].job))
        ):
            entry = self.waiting.popleft()
            if not entry.job.use_cache:
                for pool in self.pools:
                    while pool.evict():
                        pass
            self.running.append(entry)
            self._advance(entry, None)

    def _fits(self, job: Job) -> bool:
        jobs = [job, *(entry.job for entry in self.running)]
        cells = sum(other.length + GROWTH_CELLS for other in jobs)
        return (
            not self._crowded and cells <= self.pools[TARGET].model.cells and self._free_seats(job) >= job.least_seats
        )

    def _free_seats(self, job: Job) -> int:
        others = [entry.job for entry in self.running if entry.job is not job]
        return MAX_PARTICLES - sum(
            max(other.least_seats, len(other.particles), *(len(lane.sequences) for lane in other.lanes))
            for other in others
        )

    def _advance(self, entry: _Entry, logits: np.ndarray | None) -> None:
        job, allowance = entry.job, entry.job.allowance
        allowance.replies = len(self.running)
        allowance.seats = max(1, min(self._free_seats(job), MAX_PARTICLES // (len(self.running) + bool(self.waiting))))
        # A prompt is read in smaller chunks while other replies stream.
        streaming = any(other is not entry and other.request and not other.request.reading for other in self.running)
        allowance.chunk = (64 if streaming else 128) * (4 if self._steady else 1)
        try:
            entry.request = entry.steps.send(logits)
        except StopIteration:
            self._end(entry)
        except Exception as error:  # one job's failure must not end the others
            self._end(entry, error)

    def _end(self, entry: _Entry, error: Exception | None = None) -> None:
        (self.running if entry in self.running else self.waiting).remove(entry)
        entry.steps.close()
        self._crowded = False
        try:
            for lane in entry.job.lanes:
                # After a failed pass some of its cells were never computed.
                lane.clear() if error else lane.retire(entry.job.particles[0])
        finally:
            entry.job.ended(error)

    def _serve(self, side: int, entries: list[_Entry]) -> None:
        while entries := [entry for entry in entries if entry in self.running]:
            batch, rows = list[tuple[_Entry, Request]](), list[Row]()
            for entry in entries:
                assert entry.request
                if not batch or len(rows) + len(entry.request.rows) <= MAX_ROWS:
                    batch.append((entry, entry.request))
                    rows += entry.request.rows
            started = time.perf_counter()
            try:
                logits = self._run(side, rows)
            except CacheFull:
                self._make_room(side)
                continue
            except Exception as error:
                for entry, _ in batch:
                    self._end(entry, error)
                continue
            seconds, first = time.perf_counter() - started, 0
            for entry, request in batch:
                entries.remove(entry)
                entry.job.lanes[side].record(request.nodes, request.rows)
                entry.job.model_seconds[side] += seconds
                count = sum(row.wants_logits for row in request.rows)
                self._advance(entry, logits[first : first + count])
                first += count

    def _run(self, side: int, rows: list[Row]) -> np.ndarray:
        pool = self.pools[side]
        paddable = pool.model.can_rewind and any(row.wants_logits for row in rows)
        filler, filler_ids = self._padders[side].shape(rows, len(pool.free)) if paddable else (0, 0)
        if not filler or not pool.free:
            return pool.model.run(rows)
        ids = [pool.take() for _ in range(filler_ids)]
        # The number of outputs is part of a batch's shape too.
        real = [row._replace(wants_logits=True) for row in rows] if self._steady else rows
        try:
            logits = pool.model.run(
                real + [Row(0, i // filler_ids, [ids[i % filler_ids]], True) for i in range(filler)]
            )
        except CacheFull:
            return pool.model.run(rows)
        finally:
            for sequence in ids:
                pool.release(sequence)
        return logits if real == rows else logits[[i for i, row in enumerate(rows) if row.wants_logits]]

    def _make_room(self, side: int) -> None:
        """Drop a finished conversation, or else pause the newest job. It keeps its trie, so its law is untouched."""
        if self.pools[side].evict():
            return
        if len(self.running) == 1:
            self._end(self.running[0], CacheFull("the KV cache has no room for a single reply"))
            return
        entry = self.running.pop()
        for lane in entry.job.lanes:
            lane.clear()
        self.waiting.appendleft(entry)
        self._crowded = True
