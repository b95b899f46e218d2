"""Measure what our own code costs, by running whole replies on models that take no time."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..caches.attention import AttentionView
from ..caches.model import Meanwhile, Model, Row, nothing
from ..planning.costs import Costs, HostCosts
from ..proposers.draft_model import DraftModel
from ..proposers.tables import Tables
from ..smc.method import resolve
from ..smc.state import State
from .generation import Generation
from .runner import Runner
from .scheduler import Scheduler

STORED_ROWS = 32  # too many for a core's own cache, as a device's logits are
LIKELY_TOKENS = 24  # of a row
LEAD = 30.0  # of their logits over all others
PROMPT_TOKENS = 64
ROUNDS = 8
TRIES = 4
NO_TIME = Costs(rows=(1, STORED_ROWS), seconds=(1e-9, 1e-9))


class _Sizes(NamedTuple):
    particles: int
    draft_tokens: int


# Few steps and rows, more steps, and more rows.
SIZES = (_Sizes(1, 1), _Sizes(1, 5), _Sizes(8, 2))


class _StandIn(Model):
    """It answers any batch with the next of some random rows."""

    window = 1024
    cells = 1024

    def __init__(self, vocabulary_size: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._logits = np.tile(rng.standard_normal(vocabulary_size, np.float32), (STORED_ROWS, 1))
        for row in self._logits:
            row[rng.integers(vocabulary_size, size=LIKELY_TOKENS)] += LEAD
        self._next = 0

    def run(self, rows: Sequence[Row], meanwhile: Meanwhile = nothing) -> np.ndarray:
        outputs = sum(row.wants_logits for row in rows)
        start = self._next if self._next + outputs <= STORED_ROWS else 0
        self._next = start + outputs
        return self._logits[start : start + outputs]

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        pass

    def trim(self, sequence: int, start: int) -> None:
        pass

    def export(self, sequence: int) -> np.ndarray:
        return np.empty(0, np.uint8)

    def adopt(self, sequence: int, data: np.ndarray) -> bool:
        return False


class _Timed(NamedTuple):
    seconds: float
    rounds: int
    steps: int
    rows: int


def _reply(scheduler: Scheduler, vocabulary_size: int, sizes: _Sizes) -> _Timed:
    settings = resolve({**sizes._asdict(), "max_tokens": 10 * ROUNDS, "seed": 0, "cache": False})
    prompt = [token % vocabulary_size for token in range(PROMPT_TOKENS)]
    state = State(prompt, settings, vocabulary_size=vocabulary_size, window=_StandIn.window)
    proposers = Tables().proposers
    proposers.append(partial(DraftModel, scheduler.drafts[0].view, NO_TIME))
    job = Generation(state, scheduler.target, proposers, deliver=lambda _: True, host=HostCosts())
    scheduler.waiting.append(job)
    tally = job.tally
    while tally.rounds == 0:  # that one plans, and reads the prompt
        scheduler.step()
    steps_before = tally.drafts.steps
    rows_before = tally.target_rows
    started = time.perf_counter()
    while scheduler.jobs and tally.rounds <= ROUNDS:
        scheduler.step()
    seconds = time.perf_counter() - started
    scheduler.abandon(None)
    job.done.result()
    return _Timed(
        seconds=seconds,
        rounds=tally.rounds - 1,
        steps=tally.drafts.steps - steps_before,
        rows=tally.target_rows - rows_before,
    )


def measure_host(vocabulary_size: int) -> HostCosts:
    """Solve seconds = rounds · round + steps · step + rows · row, from the quickest try at each size."""
    target, draft = (Runner(_StandIn(vocabulary_size, seed), AttentionView, NO_TIME, on_gpu=False) for seed in (0, 1))
    scheduler = Scheduler(target, [draft])
    tries = [[_reply(scheduler, vocabulary_size, sizes) for sizes in SIZES] for _ in range(TRIES)]
    quickest = [min(of_one_size) for of_one_size in zip(*tries)]
    counts = np.array([[timed.rounds, timed.steps, timed.rows] for timed in quickest], float)
    solution = np.linalg.lstsq(counts, [timed.seconds for timed in quickest], rcond=None)[0]
    a_round, a_step, a_row = np.maximum(solution, 0).tolist()
    return HostCosts(round=a_round, step=a_step, row=a_row)
