"""Continuous batching: the running jobs share each draft step and each target batch."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from ..caches.model import BatchShape, CacheFull, Interrupted, Row
from ..caches.pool import shared_length
from ..caches.view import INLINE_PREFILL, Request
from .job import Job
from .runner import Runner

GROWTH_CELLS = 64  # room that a job must find beyond its length to start
WORTH_WAITING = 32  # tokens of its prompt that another job is about to read
PROMPT_CHUNK = 128  # tokens
STREAMING_CHUNK = 64  # while other replies stream, which wait for each chunk
GPU_CHUNK_FACTOR = 4
BRIEF_SECONDS = 0.002  # that a step waits for a check which has just begun, so that its job misses no batch


class _Part(NamedTuple):
    """One job's share of a batch."""

    job: Job
    request: Request
    rows: list[Row]


class Scheduler:
    """Not thread-safe: one thread submits and steps."""

    def __init__(self, target: Runner, drafts: Sequence[Runner], parallel: int = 1) -> None:
        self.target = target
        self.drafts = drafts
        self._parallel = parallel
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

    @property
    def only_waits(self) -> bool:
        """Whether a step would find nothing to do, since every job waits for another thread."""
        return all(job.is_parked for job in self.jobs) and not any(runner.pool.saving for runner in self._runners)

    def cells_held(self) -> int:
        """In the target. Any thread may ask, so it counts in copies."""
        kept = list(self.target.pool.kept.values())
        running = list(self.running)
        return sum(map(len, kept)) + sum(job.target.cells for job in running)

    def step(self) -> None:
        """One round of every reply, and one chunk of one prompt."""
        for job in self.jobs:
            if job.cancelled.is_set():
                self._end(job)
        self._wake()
        self._admit()
        for draft in self.drafts:
            self._run_draft(draft)
        scoring = self._asking(self.target, prefill=False)
        reading = self._asking(self.target, prefill=True)
        self._serve(self.target, scoring + reading[:1])
        for runner in self._runners:
            runner.pool.save_some()

    def abandon(self, error: Exception | None) -> None:
        """End every job. After an error nothing more goes to the disk."""
        for job in self.jobs:
            self._end(job, error)
        if error:
            for runner in self._runners:
                runner.pool.saving.clear()

    def _wake(self) -> None:
        """Go on with the jobs whose wait is over."""
        parked = [job for job in self.running if job.awaited]
        if not parked:
            return
        recently = time.monotonic() - BRIEF_SECONDS
        wait([job.awaited for job in parked if job.awaited and job.waits_since > recently], BRIEF_SECONDS)
        for job in parked:
            if not job.is_parked:
                self._advance(job, None)

    @property
    def _active(self) -> list[Job]:
        return [job for job in self.running if not job.is_stalled]

    def _admit(self) -> None:
        """In order, as long as they fit. One job always may run."""
        for job in list(self.waiting):
            if job.is_parked:
                continue
            if len(self._active) >= self._parallel:
                return
            while self.running and not self._fits(job):
                if not self._pause_a_stalled_job():
                    return
            self.waiting.remove(job)
            self.running.append(job)
            was_paused = job.request or job.awaited
            if was_paused:
                job.readmit()
            self._advance(job, None)

    def _pause_a_stalled_job(self) -> bool:
        """False if there is none."""
        stalled = next((job for job in self.running if job.is_stalled), None)
        if stalled:
            self._pause(stalled)
            self._crowded = False
        return stalled is not None

    def _pause(self, job: Job) -> None:
        """It keeps its trie, so no draw is repeated."""
        self.running.remove(job)
        self.waiting.appendleft(job)
        for view in job.views:
            view.leave()

    def _run_draft(self, draft: Runner) -> None:
        """Until no job asks for another step of it."""
        # Prompts take turns. A head's few tokens before a round need not.
        reading = self._asking(draft, prefill=True)
        short = [job for job in reading[1:] if job.request and len(job.request.nodes) <= INLINE_PREFILL]
        self._serve(draft, reading[:1] + short)
        while drafting := self._asking(draft, prefill=False):
            self._serve(draft, drafting)

    def _asking(self, runner: Runner, prefill: bool) -> list[Job]:
        return [
            job
            for job in self.running
            if job.request and job.request.view.pool is runner.pool and job.request.is_prefill == prefill
        ]

    def _fits(self, job: Job) -> bool:
        """Whether a job should start beside the running ones."""
        if self._crowded or self._free_slots(job) < job.least_slots:
            return False
        # Prompts take turns anyway, so waiting for one that begins alike loses nothing.
        if any(_is_reading_for(other, job) for other in self.running):
            return False
        return _cells_needed([*self.running, job]) <= job.target.model.cells

    def _free_slots(self, job: Job) -> int:
        return self.most_particles - sum(other.claimed_slots for other in self.running if other is not job)

    def _advance(self, job: Job, logits: np.ndarray | None) -> None:
        """Answer a job's request, and let it work until its next one."""
        job.awaited = None
        job.replies = len(self._active)
        sharers = job.replies + 1 if self.waiting else job.replies
        job.slots = max(1, min(self._free_slots(job), self.most_particles // sharers))
        try:
            asked = job.steps.throw(job.failure) if job.failure else job.steps.send(logits)
        except StopIteration:
            self._end(job)
        except Exception as error:  # one job's failure must not end the others
            self._end(job, error)
        else:
            job.request = asked
            if isinstance(asked, Future):
                job.request = None
                job.awaited = asked
                job.waits_since = time.monotonic()

    def _end(self, job: Job, error: Exception | None = None) -> None:
        if job in self.running:
            self.running.remove(job)
        else:
            self.waiting.remove(job)
        self._crowded = False
        _for_job(job, job.do_chores)
        error = error or job.failure
        job.request = None
        job.steps.close()
        for view in job.views:
            try:
                # After a failed pass some of its cells were never computed.
                if job.state.settings["cache"] and not error:
                    view.retire(job.state.particles[0])
                else:
                    view.leave()
            except Exception as failure:  # its slots are lost, but nobody is left waiting
                error = error or failure
        if error:
            job.done.set_exception(error)
        else:
            job.done.set_result(None)

    def _serve(self, runner: Runner, jobs: list[Job]) -> None:
        """Answer each job's request once, in as few batches as the model allows."""
        if not jobs:
            return
        streaming = any(job.request and not job.request.is_prefill for job in self.running)
        chunk = STREAMING_CHUNK if streaming else PROMPT_CHUNK
        if runner.on_gpu:
            chunk *= GPU_CHUNK_FACTOR
        while jobs:
            served = self._run(runner, _batch(runner, jobs, chunk))
            jobs = [job for job in jobs if job in self.running and job not in served]

    def _run(self, runner: Runner, parts: list[_Part]) -> list[Job]:
        """Run one batch, and hand each job its share. Gives those jobs; none if the batch failed or found no room."""
        if runner is self.target:
            for job in self.jobs:
                _for_job(job, job.finish_with_logits)
        started = time.perf_counter()
        try:
            logits = runner.run([row for part in parts for row in part.rows], _planned_shape(parts), self._do_chores)
        except CacheFull:
            self._make_room(runner)
            return []
        except Exception as error:
            for part in parts:
                self._end(part.job, None if isinstance(error, Interrupted) else error)
            return []
        seconds = time.perf_counter() - started
        states = runner.pool.model.states
        first_row = 0
        first_output = 0
        for job, request, rows in parts:
            outputs = sum(row.wants_logits for row in rows)
            own_states = None if states is None else states[first_row : first_row + len(rows)]
            job.record(request, rows, own_states, seconds)
            self._advance(job, logits[first_output : first_output + outputs])
            first_row += len(rows)
            first_output += outputs
        return [part.job for part in parts]

    def _do_chores(self) -> None:
        for job in self.jobs:
            _for_job(job, job.do_chores)

    def _make_room(self, runner: Runner) -> None:
        """Drop a finished conversation, or else pause a job: one that is stalled, or the newest."""
        if runner.pool.evict():
            return
        if runner.cache.borrows_cells and self.target.pool.evict():
            return
        if self._pause_a_stalled_job():
            return
        if len(self.running) == 1:
            self._end(self.running[0], CacheFull("the KV cache has no room for a single reply"))
            return
        self._pause(self.running[-1])
        self._crowded = True


def _for_job(job: Job, work: Callable[[], None]) -> None:
    """A failure is that job's alone, and ends it when it is next answered."""
    try:
        work()
    except Exception as error:
        job.failure = job.failure or error


def _planned_shape(parts: list[_Part]) -> BatchShape | None:
    """Only a reply that has a batch to itself decides its shape."""
    return parts[0].request.shape if len(parts) == 1 else None


def _batch(runner: Runner, jobs: list[Job], chunk: int) -> list[_Part]:
    """The first job's rows, and those of every other that can join them."""
    parts: list[_Part] = []
    rows: list[Row] = []
    for job in jobs:
        assert job.request
        own = job.request.rows(chunk)
        if not parts or runner.pool.model.joins(rows + own):
            parts.append(_Part(job, job.request, own))
            rows += own
    return parts


def _is_reading_for(reader: Job, job: Job) -> bool:
    """Whether one job is in the middle of a prompt, of which the other could then share a good part."""
    if reader.reading_from is None:
        return False
    return shared_length(job.shared_prompt, reader.shared_prompt) - reader.reading_from >= WORTH_WAITING


def _cells_needed(jobs: list[Job]) -> int:
    """With room to grow. A prefix that prompts share counts once."""
    cells = 0
    for i, job in enumerate(jobs):
        shared = max((shared_length(job.shared_prompt, earlier.shared_prompt) for earlier in jobs[:i]), default=0)
        cells += job.state.length + GROWTH_CELLS - shared
    return cells
