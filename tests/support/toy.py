"""Toy models small enough to enumerate. They keep a real table of KV cells and enforce llama.cpp's rules on it."""

import functools
import itertools
import math
from collections import Counter

import numpy as np

from edge_smcsd.caches.attention import AttentionView
from edge_smcsd.caches.model import SLOTS, CacheFull, Model, nothing
from edge_smcsd.engine.generation import Generation
from edge_smcsd.engine.runner import Runner
from edge_smcsd.engine.scheduler import Scheduler
from edge_smcsd.engine.searching import Searching
from edge_smcsd.evaluate.simulation.devices import device_named
from edge_smcsd.planning.costs import Costs, HostCosts, Profile
from edge_smcsd.proposers.draft_model import DraftModel
from edge_smcsd.proposers.tables import Tables
from edge_smcsd.smc.method import resolve
from edge_smcsd.smc.search import Search
from edge_smcsd.smc.state import State

PROMPT = [0, 1]
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128)


HOST = HostCosts(round=2e-4, step=3e-4, row=1.5e-4, mask=3e-4)


def costs(cost_of_rows, attention=0.0, prompt_row=0.0, rebuild=0.0):
    return Costs(SIZES, tuple(cost_of_rows(rows) / 1e3 for rows in SIZES), attention, prompt_row, rebuild=rebuild)


FREE_ROWS = Profile(costs(lambda rows: 20 + 0.02 * rows), costs(lambda rows: 1 + 0.002 * rows))
DEAR_ROWS = Profile(
    costs(lambda rows: max(24, 3.5 * rows), rebuild=7e-4), costs(lambda rows: 2.5 + 0.3 * rows, rebuild=7e-4)
)


def published(name):
    device = device_named(name)
    return Profile(device.target, device.draft, static_shapes=True)


class ToyModel(Model):
    """Its logits are a random function of the last `memory` tokens that a row can really see in the cache."""

    sliding_window = 0
    busy = False  # between submitting a batch and collecting it

    def __init__(self, seed, size=3, spread=1.0, window=64, cells=4096, memory=8, like=None):
        self.seed, self.size, self.spread, self.window, self.cells = seed, size, spread, window, cells
        self.memory, self.like = memory, like
        self.held = [[] for _ in range(SLOTS)]
        self.batches = []
        self._last_logits = np.empty(0)
        self._cell_ids = itertools.count()
        self._random = functools.cache(self._random)

    def _random(self, recent):
        noise = np.random.default_rng([self.seed, len(recent), *recent]).normal(0, self.spread, self.size)
        return (noise + (self.like.logits(recent) if self.like else 0)).astype(np.float32)

    def logits(self, history):
        return self._random(tuple(history[-self.memory :]))

    @property
    def used(self):
        return len({cell for cells in self.held for cell, _ in cells})

    def run(self, rows, meanwhile=nothing):
        if self.cells < 4096 and self.used + len(rows) > self.cells:
            raise CacheFull
        self.batches.append(rows)
        before = {s: self.held[s][:] for row in rows for s in row.sequences}
        for row in rows:
            assert all(before[s] == before[row.sequences[0]] for s in row.sequences), "ids share a row but not cells"
        logits = []
        for token, position, sequences, wanted, *_ in rows:
            cell = (next(self._cell_ids), token)
            for sequence in sequences:
                assert len(self.held[sequence]) == position < self.window
                self.held[sequence].append(cell)
            if wanted:
                logits.append(self.logits([token for _, token in self.held[sequences[0]][-self.memory :]]))
        self._last_logits[:] = np.nan  # as llama.cpp overwrites them
        self.busy = True
        meanwhile()
        self.busy = False
        self._last_logits = np.array(logits, np.float32).reshape(-1, self.size)
        return self._last_logits

    def share(self, source, destination, start, stop):
        assert len(self.held[destination]) == start and len(self.held[source]) >= stop
        self.held[destination] += self.held[source][start:stop]

    def trim(self, sequence, start):
        del self.held[sequence][start:]


class Recorded(Generation):
    @property
    def reply(self):
        return tuple(self.state.tokens[self.state.prompt_length :])

    @property
    def tip(self):
        return self.state.particles[0]

    @property
    def draft_steps(self):
        return self.tally.drafts.steps


class RecordedSearch(Recorded, Searching):
    pass


class Bench:
    def __init__(self, target=None, draft=None, ends=(), profile=FREE_ROWS, parallel=1, cache=AttentionView):
        self.target, self.ends = target or ToyModel(1), ends
        self.draft = ToyModel(2) if draft is None else draft
        tables = [(self.target, profile.target), (self.draft, profile.draft)]
        self.runners = [Runner(model, cache, table, profile.static_shapes) for model, table in tables if model]
        self.scheduler = Scheduler(self.runners[0], self.runners[1:], parallel)
        self.drafts = [functools.partial(DraftModel, one.view, one.costs) for one in self.runners[1:]]
        self.experience = None
        tables = Tables()
        self.guessers = lambda settings: tables.shared_with(settings).proposers

    def submit(
        self,
        prompt=PROMPT,
        constraint=None,
        alone=False,
        deliver=lambda _: True,
        censor=None,
        potential=None,
        **settings,
    ):
        settings = resolve({"temperature": 1.0, "max_tokens": 3, **settings})
        state = State(
            prompt,
            settings,
            vocabulary_size=self.target.size,
            window=self.target.window,
            ends=lambda n: n.token in self.ends,
            constraint=constraint,
            censor=censor,
            checked=potential is not None,
        )
        proposers = [*self.guessers(settings), *self.drafts]
        new_job = functools.partial(RecordedSearch, Search(state, potential)) if potential else Recorded
        job = new_job(state, self.runners[0], proposers, deliver, host=HOST, experience=self.experience, alone=alone)
        self.scheduler.waiting.append(job)
        return job

    def finish(self, jobs):
        while self.scheduler.jobs:
            self.scheduler.step()
        for job in jobs:
            job.done.result(0)
        return jobs

    def one(self, **settings):
        return self.finish([self.submit(**settings)])[0]

    def many(self, runs, **settings):
        waves = (range(start, min(start + 20, runs)) for start in range(0, runs, 20))
        return [job for seeds in waves for job in self.finish([self.submit(seed=seed, **settings) for seed in seeds])]

    def distribution(self, max_tokens=3, temperature=1.0, top_k=0, power=1.0, allowed=None):
        """The target's distribution over whole replies, worked out apart from the product's sampler."""
        done, growing = {}, {(): 1.0}
        while growing:
            reply, probability = growing.popitem()
            weights = np.exp(self.target.logits([*PROMPT, *reply]).astype(float) / temperature)
            if allowed:
                weights *= [allowed(reply, token) for token in range(len(weights))]
            if top_k:
                weights[np.argsort(-weights)[top_k:]] = 0
            for token in np.flatnonzero(weights).tolist():
                over = token in self.ends or len(reply) + 1 == max_tokens
                (done if over else growing)[(*reply, token)] = probability * weights[token] / weights.sum()
        total = sum(probability**power for probability in done.values())
        return {reply: probability**power / total for reply, probability in done.items()}


def frequencies(jobs, weighted=False):
    counts = Counter()
    for job in jobs:
        counts[job.reply] += (math.exp(job.state.log_evidence) if weighted else 1) / len(jobs)
    return counts


def distance(found, expected):
    return sum(abs(found.get(reply, 0) - expected.get(reply, 0)) for reply in {*found, *expected}) / 2


def fits(jobs, expected):
    """A chi-squared test at about four standard deviations."""
    found, runs = frequencies(jobs), len(jobs)
    common = [reply for reply, probability in expected.items() if probability * runs >= 5]
    cells = [(found[reply], expected[reply]) for reply in common]
    rest = (1 - sum(seen for seen, _ in cells), 1 - sum(due for _, due in cells))
    cells += [rest] if rest[1] * runs >= 1 else []
    statistic = runs * sum((seen - due) ** 2 / due for seen, due in cells)
    return found.keys() <= expected.keys() and statistic < len(cells) + 4 * math.sqrt(2 * len(cells)) + 2
