"""Continuous batching: the running jobs share each draft step and each target batch."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from ..caches.head import AssistantView
from ..caches.model import CacheFull, Row
from ..caches.pool import shared_length
from ..caches.view import RIDE_ALONG, Request
from .job import Job
from .runner import Runner

GROWTH_CELLS = 64  # room that a job must find beyond its length to start
WORTH_WAITING = 32  # tokens of its prompt that another job is about to read


class Scheduler:
    """Not thread-safe: one thread submits and steps."""

    def __init__(self, target: Runner, drafts: Sequence[Runner], parallel: int = 1) -> None:
        self.target, self.drafts, self._parallel = target, drafts, parallel
        self._runners = (target, *drafts)
        self.most_particles = min(runner.most_particles for runner in self._runners)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first
        self._crowded = False  # a job was paused, and none has ended since

    @property
    def jobs(self) -> list[Job]:
        return [*self.running, *self.waiting]

    @property
    def busy(self) -> bool:
        return bool(self.jobs) or any(runner.pool.saving for runner in self._runners)

    def cells_held(self) -> int:
        """In the target. Any thread may ask."""
        return sum(map(len, list(self.target.pool.kept.values()))) + sum(job.target.cells for job in list(self.running))

    def step(self) -> None:
        """One round of every reply, and one chunk of one prompt."""
        for job in self.jobs:
            if job.cancelled.is_set():
                self._end(job)
        while self.waiting and len(self.running) < self._parallel and (not self.running or self._fits(self.waiting[0])):
            self.running.append(job := self.waiting.popleft())
            if job.request:
                job.readmit()
            self._advance(job, None)
        for draft in self.drafts:
            # Prompts take turns. A head's few tokens before a round need not.
            reading = self._asking(draft, prefill=True)
            short = [job for job in reading[1:] if job.request and len(job.request.nodes) <= RIDE_ALONG]
            self._serve(draft, reading[:1] + short)
            while drafting := self._asking(draft):
                self._serve(draft, drafting)
        self._serve(self.target, self._asking(self.target) + self._asking(self.target, prefill=True)[:1])
        for runner in self._runners:
            runner.pool.save_some()

    def abandon(self, error: Exception | None) -> None:
        """End every job."""
        for job in self.jobs:
            self._end(job, error)
        for runner in self._runners if error else ():
            runner.pool.saving.clear()

    def _asking(self, runner: Runner, prefill: bool = False) -> list[Job]:
        requests = ((job, job.request) for job in self.running if job.request)
        return [job for job, asked in requests if asked.view.pool is runner.pool and bool(asked.wanted) != prefill]

    def _fits(self, job: Job) -> bool:
        if self._crowded or self._free_slots(job) < job.least_slots:
            return False
        cells, jobs = 0, [*self.running, job]
        for i, later in enumerate(jobs):
            shared = [shared_length(later.prompt, earlier.prompt) for earlier in jobs[:i]]
            cells += later.state.length + GROWTH_CELLS - max(shared, default=0)
        # Prompts take turns anyway, so waiting for one that begins alike loses nothing.
        for other, length in zip(self.running, shared):
            if other.reading_from is not None and length - other.reading_from >= WORTH_WAITING:
                return False
        return cells <= job.target.model.cells

    def _free_slots(self, job: Job) -> int:
        others = (other for other in self.running if other is not job)
        held = (max(o.least_slots, *(max(view.held, view.most_slots) for view in o.views)) for o in others)
        return self.most_particles - sum(held)

    def _advance(self, job: Job, logits: np.ndarray | None) -> None:
        job.replies = len(self.running)
        job.slots = max(1, min(self._free_slots(job), self.most_particles // (len(self.running) + bool(self.waiting))))
        try:
            job.request = job.steps.send(logits)
        except StopIteration:
            self._end(job)
        except Exception as error:  # one job's failure must not end the others
            self._end(job, error)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        job.request, self._crowded = None, False
        job.steps.close()
        for view in job.views:
            try:
                # After a failed pass some of its cells were never computed.
                view.retire(job.state.particles[0]) if job.state.settings["cache"] and not error else view.leave()
            except Exception as failure:  # its slots are lost, but nobody is left waiting
                error = error or failure
        job.done.set_exception(error) if error else job.done.set_result(None)

    def _serve(self, runner: Runner, jobs: list[Job]) -> None:
        # A prompt is read in smaller chunks while other replies stream.
        streaming = any(job.request and job.request.wanted for job in self.running)
        chunk = (64 if streaming else 128) * (4 if runner.static_shapes else 1)
        while jobs := [job for job in jobs if job in self.running]:
            batch, rows = dict[Job, tuple[Request, list[Row]]](), list[Row]()
            for job in jobs:
                assert job.request
                if runner.pool.model.joins(rows + (own := job.request.rows(chunk))) or not batch:
                    batch[job] = job.request, own
                    rows += own
            started = time.perf_counter()
            try:
                logits = runner.run(rows)
            except CacheFull:
                self._make_room(runner)
                continue
            except Exception as error:
                for job in batch:
                    self._end(job, error)
                continue
            seconds, states = time.perf_counter() - started, runner.pool.model.states
            for job, (request, own) in batch.items():
                jobs.remove(job)
                request.view.record(request, own, seconds, None if states is None else states[: len(own)])
                count = sum(row.wants_logits for row in own)
                self._advance(job, logits[:count])
                logits, states = logits[count:], None if states is None else states[len(own) :]

    def _make_room(self, runner: Runner) -> None:
        """Drop a finished conversation, or else pause the newest job. It keeps its trie, so no draw is repeated."""
        if runner.pool.evict() or (runner.cache is AssistantView and self.target.pool.evict()):
            return
        if len(self.running) == 1:
            return self._end(self.running[0], CacheFull("the KV cache has no room for a single reply"))
        self.waiting.appendleft(self.running.pop())
        self._crowded = True
        for view in self.waiting[0].views:
            view.leave()
