"""What each mode samples, against the enumerated distribution of a toy target."""

import gc
import math
import re
from pathlib import Path

import numpy as np
import pytest
from toy import DEAR_ROWS, FREE_ROWS, PROMPT, Bench, ToyModel, distance, fits, frequencies, published

from edge_smcsd.planning.planner import Experience
from edge_smcsd.planning.proposer import Proposer
from edge_smcsd.proposers import draft_model, suffix_store
from edge_smcsd.proposers.tables import Tables
from edge_smcsd.smc import guard as guarding
from edge_smcsd.smc.state import State

RUNS = 2500


@pytest.fixture(autouse=True)
def quick_collections():
    """Thousands of replies set the collector off again and again. It need not go through all that was there before."""
    gc.freeze()
    yield
    gc.unfreeze()


def mean_weight_is_one(jobs):
    weights = np.exp([job.state.log_evidence for job in jobs])
    return abs(weights.mean() - 1) < 4 * weights.std() / math.sqrt(len(jobs)) + 1e-6


@pytest.mark.parametrize("particles", [1, 2, 5])
def test_guard_one_is_exact_for_every_particle_count(particles):
    bench = Bench()
    assert fits(bench.many(RUNS, mode="exact", particles=particles, draft_tokens=2), bench.distribution())


@pytest.mark.parametrize(
    ("ends", "sampling", "method"),
    [
        ((), {}, {"mode": "plain"}),
        ((2,), {"max_tokens": 4}, {"mode": "exact", "particles": 3, "draft_tokens": 3}),
        ((2,), {"max_tokens": 5}, {"mode": "exact", "particles": 1, "draft_tokens": 4}),
        ((), {"top_k": 2, "max_tokens": 4}, {"mode": "exact", "particles": 3, "draft_tokens": 2}),
        ((), {"temperature": 0.5}, {"mode": "exact", "particles": 2, "draft_tokens": 2}),
        ((2,), {"max_tokens": 5}, {"guard": 1.0, "lag": 1, "particles": 4, "draft_tokens": 2}),
        ((), {}, {"error_budget": 0.0}),
    ],
)
def test_lossless_settings_keep_the_distribution(ends, sampling, method):
    bench = Bench(ends=ends)
    assert fits(bench.many(RUNS, **sampling, **method), bench.distribution(**sampling))


def documented_proposer():
    page, scope = (Path(__file__).parents[2] / "docs/development.md").read_text("utf-8"), {}
    exec(re.search("```python(.*?)```", page, re.S)[1], scope)
    return scope["LastPrediction"]


class Reckless(Proposer):
    """It offers tokens that the grammar forbids, and one that the vocabulary lacks."""

    def __init__(self, state):
        pass

    def guess(self, node):
        return [(0, 50.0), (1, 20.0), (9, 30.0)]


@pytest.mark.parametrize(
    ("kind", "particles"), [(documented_proposer, 1), (lambda: Reckless, 2)], ids=["docs", "reckless"]
)
def test_a_new_proposer_saves_rounds_and_keeps_the_distribution(kind, particles):
    def run(*proposers):
        bench = Bench(ToyModel(1, spread=2.0, memory=1), draft=False)
        bench.guessers = lambda _: proposers
        return bench, bench.many(RUNS if proposers else 1, max_tokens=6, particles=particles, constraint=NoRepeats())

    (bench, jobs), (_, [alone]) = run(kind()), run()
    assert np.mean([job.tally.rounds for job in jobs]) < 5.5 < alone.tally.rounds
    assert fits(jobs, bench.distribution(6, allowed=lambda reply, token: reply[-1:] != (token,)))


@pytest.mark.parametrize("particles", [1, 3])
def test_a_draft_cut_to_one_token_keeps_the_distribution(particles, monkeypatch):
    monkeypatch.setattr(draft_model, "SPAN", 0.0)
    bench = Bench()
    assert fits(bench.many(RUNS, mode="exact", particles=particles, draft_tokens=2), bench.distribution())


@pytest.mark.parametrize("particles", [1, 3])
def test_a_draft_that_sees_only_a_window_keeps_the_distribution(particles):
    bench = Bench(ToyModel(1, size=2), ToyModel(2, size=2, window=8))
    jobs = bench.many(RUNS, mode="exact", particles=particles, draft_tokens=1, max_tokens=6)
    assert np.mean([job.views[1].visibility.seen(8) < 8 for job in jobs]) > 0.9
    assert fits(jobs, bench.distribution(6))


@pytest.mark.parametrize("profile", [DEAR_ROWS, published("orin-nano")], ids=["few rows", "many, beside a GPU"])
@pytest.mark.parametrize("draft", [None, False], ids=["draft", "guesses alone"])
def test_the_planner_and_the_guesses_keep_the_distribution(draft, profile, monkeypatch):
    monkeypatch.setattr(suffix_store, "KEPT_TOKENS", 512)  # of two kinds, so that every other one begins a match
    target = ToyModel(1, size=2)
    bench = Bench(target, ToyModel(2, 2, 0.7, like=target) if draft is None else False, profile=profile)
    bench.experience = Experience()
    warm = Tables().proposers
    bench.guessers = lambda _: warm
    jobs = bench.many(RUNS, mode="exact", max_tokens=6)
    assert sum(job.tally.rounds for job in jobs) < 5.5 * RUNS
    assert fits(jobs, bench.distribution(6))


def softmax(logits):
    weights = np.exp(logits.astype(float) - logits.max())
    return weights / weights.sum()


def within_budget(p, q, credit):
    """π and its error for one draw, from the formulas of docs/algorithm.md."""
    limit = min(16, 1 + credit / 0.1)
    while limit > 1.01:
        r, g = np.maximum(p - q, 0), np.maximum(np.minimum(q, limit * p) - p, 0) * (p >= p.max() / 10)
        g *= min(1, (1 - 1 / limit) * r.sum() / (g.sum() or 1))
        taken = p + g - g.sum() * r / r.sum()
        if (error := (taken * np.log(taken / p)).sum()) <= credit:
            return taken, error
        limit **= 0.5
    return p, 0.0


@pytest.mark.parametrize("given", [{}, {"error_budget": 0.2}], ids=["the default budget", "a larger one"])
def test_smc_under_a_budget_samples_the_enumerated_distribution(given):
    """With one particle and a chain as long as the reply, each token but the last follows π."""
    bench, replies = Bench(), {(): (1.0, 0.0)}
    bench.guessers = lambda _: []
    for drafted in (True, True, True, False):
        earlier, replies = replies, {}
        for reply, (probability, credit) in earlier.items():
            p, q = (
                softmax(model.logits([*PROMPT, *reply]) / t) for model, t in ((bench.target, 1), (bench.draft, 0.6))
            )
            q[q < q.max() * math.exp(-6 / 0.6)] = 0
            credit += given.get("error_budget", 0.06)
            taken, error = within_budget(p, q / q.sum(), credit) if drafted else (p, 0.0)
            replies |= {(*reply, token): (probability * taken[token], credit - error) for token in range(3)}
    jobs = bench.many(RUNS, particles=1, draft_tokens=3, max_tokens=4, **given)
    assert fits(jobs, {reply: probability for reply, (probability, _) in replies.items()})
    assert not fits(jobs, bench.distribution(4))


def test_a_budget_never_favours_a_token_that_the_target_finds_unlikely():
    def share(**method):
        bench = Bench()
        bench.target.logits = lambda _: np.log(np.float32([0.55, 0.4, 0.05]))
        bench.draft.logits = lambda _: np.log(np.float32([0.05, 0.05, 0.9]))
        return np.mean([np.equal(job.reply, 2) for job in bench.many(50, draft_tokens=2, max_tokens=60, **method)])

    assert share(error_budget=0.5) == pytest.approx(0.05, abs=0.015) and share(guard=4.0) > 0.1


@pytest.mark.parametrize("profile", [DEAR_ROWS, FREE_ROWS], ids=["few branches", "many"])
def test_the_default_mode_as_planned_stays_within_its_budget_of_the_target(profile):
    bench = Bench(ToyModel(1, size=2), ToyModel(2, size=2), profile=profile)
    jobs, due = bench.many(RUNS, max_tokens=4), bench.distribution(4)
    assert (np.mean([job.tally.stats("smc", 2, 4, 0.0).particles for job in jobs]) > 3) == (profile is FREE_ROWS)
    divergence = sum(share * math.log(share / due[reply]) for reply, share in frequencies(jobs).items())
    reported = np.mean([job.tip.error for job in jobs])
    assert 0.01 < reported <= 3 * 0.06
    assert divergence < reported + len(due) / RUNS  # twice what sampling alone adds
    assert mean_weight_is_one(jobs) and distance(frequencies(jobs, weighted=True), due) < 0.05


def test_the_error_of_exact_is_computed_and_would_show_a_broken_guard(monkeypatch):
    def error():
        return Bench().one(mode="exact", draft_tokens=3, max_tokens=40, seed=0).tip.error

    assert error() == 0
    judge = guarding.judge
    monkeypatch.setattr(guarding, "judge", lambda *given: judge(*given[:-1], 1.05 * given[-1]))
    assert error() > 0.001


@pytest.mark.parametrize("method", [{"guard": 2.0}, {"mode": "paper"}], ids=["finite", "infinite"])
def test_the_error_falls_as_particles_grow(method):
    bench = Bench()
    errors = [
        distance(frequencies(bench.many(1500, particles=n, draft_tokens=2, **method)), bench.distribution())
        for n in (1, 4, 24)
    ]
    assert errors[0] > errors[1] + 0.03 > errors[2] + 0.03  # so few replies are about 0.05 from their own distribution
    assert errors[2] < 0.1


@pytest.mark.parametrize(
    ("ends", "sampling", "method"),
    [
        ((), {}, {"guard": 2.0, "particles": 1}),
        ((2,), {"max_tokens": 4}, {"guard": 3.0, "particles": 4, "lag": 1}),
        ((), {"top_k": 2}, {"guard": 3.0, "particles": 3}),
        ((), {}, {"error_budget": 0.3, "particles": 3}),
        ((2,), {"max_tokens": 4}, {"mode": "paper", "particles": 6}),
        ((), {"temperature": 2.0}, {"mode": "paper", "particles": 4, "lag": 0}),
    ],
)
def test_the_mean_weight_is_one_and_weighting_restores_the_distribution(ends, sampling, method):
    bench = Bench(ends=ends)
    jobs = bench.many(RUNS, draft_tokens=2, **sampling, **method)
    assert mean_weight_is_one(jobs)
    assert distance(frequencies(jobs, weighted=True), bench.distribution(**sampling)) < 0.07


@pytest.mark.parametrize(
    "damage", [lambda w: 0 * w, lambda w: -w, lambda w: w + 0.2], ids=["dropped", "inverted", "scaled"]
)
def test_these_checks_notice_broken_weights(damage, monkeypatch):
    advance = State.advance
    monkeypatch.setattr(
        State, "advance", lambda state, tips, increments: advance(state, tips, list(map(damage, increments)))
    )
    bench = Bench()
    jobs = bench.many(1000, guard=3.0, particles=4, draft_tokens=2)
    assert not mean_weight_is_one(jobs) or distance(frequencies(jobs, weighted=True), bench.distribution()) > 0.12


def test_a_guard_bounds_a_whole_replys_probability():
    bench, guard = Bench(), 1.5
    found = frequencies(bench.many(2 * RUNS, guard=guard, particles=1, draft_tokens=2))
    # Two of the three tokens can be drafted.
    for reply, probability in bench.distribution().items():
        noise = 4 * math.sqrt(probability * guard**2 / (2 * RUNS))
        assert probability / guard**2 - noise <= found[reply] <= probability * guard**2 + noise


def test_the_reported_error_bounds_a_whole_replys_divergence():
    bench = Bench()
    jobs, due = bench.many(RUNS, guard=4.0, particles=1, draft_tokens=2), bench.distribution()
    divergence = sum(share * math.log(share / due[reply]) for reply, share in frequencies(jobs).items())
    assert 0.05 < divergence <= 1.1 * np.mean([job.tip.error for job in jobs])


@pytest.mark.parametrize(("budget", "particles"), [(0.01, 1), (0.05, 1), (0.05, 4)])
def test_the_budget_holds_at_every_token_of_a_long_reply_and_is_used(budget, particles):
    target = ToyModel(1, 6, 2.0, window=2100, memory=3)
    bench = Bench(target, ToyModel(2, 6, 1.5, window=2100, memory=3, like=target))
    job = bench.one(error_budget=budget, particles=particles, draft_tokens=4, max_tokens=2000, seed=0)
    errors = np.array([node.error for node in job.tip.since(2)])
    assert (errors <= budget * np.arange(1, 2001) + 1e-9).all()
    assert errors[-1] > 0.8 * budget * 2000


@pytest.mark.parametrize(
    "method", [{}, {"mode": "paper", "draft_tokens": 2}], ids=["from the target", "from the draft"]
)
def test_power_aims_at_the_whole_replys_probability(method):
    bench = Bench(ends=(2,))
    found = frequencies(bench.many(1000, power=2.0, particles=48, **method))
    assert distance(found, bench.distribution(power=2.0)) < 0.08 < distance(found, bench.distribution(temperature=0.5))


class NoRepeats:
    def __init__(self, last=None):
        self.last, self.allowed = last, np.arange(3) != last
        self.forced = 0  # even a wrong claim must not change the distribution

    def after(self, token):
        assert token != self.last
        return NoRepeats(token)


def test_a_grammar_follows_each_particle():
    bench = Bench()
    due = bench.distribution(4, allowed=lambda reply, token: reply[-1:] != (token,))
    assert fits(bench.many(RUNS, mode="exact", particles=3, draft_tokens=2, max_tokens=4, constraint=NoRepeats()), due)
    assert frequencies(bench.many(100, mode="paper", max_tokens=4, constraint=NoRepeats())).keys() <= due.keys()


@pytest.mark.parametrize("mode", ["exact", "plain"])
def test_a_crowded_pool_keeps_the_distribution(mode, monkeypatch):
    monkeypatch.setattr("edge_smcsd.engine.scheduler.GROWTH_CELLS", 0)
    bench = Bench(ToyModel(1, cells=15), ToyModel(2, cells=15), parallel=6)
    pauses, make_room = [], bench.scheduler._make_room
    monkeypatch.setattr(
        bench.scheduler, "_make_room", lambda side: (make_room(side), pauses.append(bench.scheduler._crowded))
    )
    jobs = bench.many(RUNS, mode=mode, particles=2, draft_tokens=2)
    assert sum(pauses) > 100
    assert fits(jobs, bench.distribution())
