"""The planner on cost tables like those of real devices."""

import statistics
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from toy import Bench, ToyModel, costs

from edge_smcsd.planning import measure
from edge_smcsd.planning.acceptance import Acceptance
from edge_smcsd.planning.cost_model import CostModel
from edge_smcsd.planning.costs import Profile
from edge_smcsd.planning.planner import Planner
from edge_smcsd.planning.proposer import Price, Proposer
from edge_smcsd.planning.shapes import best_shape
from edge_smcsd.smc.method import Method
from edge_smcsd.smc.weigh import Walk

# llama.cpp's own x86 kernels: groups of four rows are cheap, and each row left over is dear.
STOCK_CPU = Profile(costs(lambda n: 20 + 55 * (n // 4) + 28 * (n % 4), 8e-6), costs(lambda n: 2 + 5 * n, 2e-6, 1e-3))
OUR_CPU = Profile(costs(lambda n: max(21 + n / 2, 3.6 * n), 8e-6), costs(lambda n: 2.5 + 0.3 * n, 2e-6, 5e-4))
APPLE = Profile(costs(lambda n: 12 + 2.6 * min(n, 8) + 0.3 * n), costs(lambda n: 2.5 + 0.2 * n), static_shapes=True)
JETSON = Profile(costs(lambda n: 60 + 0.4 * max(0, n - 8)), costs(lambda n: 7 + 0.05 * n), static_shapes=True)
LARGE_GPU = Profile(costs(lambda n: 25 + 0.02 * n), costs(lambda n: 1 + 0.002 * n), static_shapes=True)


def shape(profile, acceptance=0.78, **situation):
    return best_shape(CostModel(profile.target, draft=profile.draft, **situation), acceptance, 32)


class Priced(Proposer):
    def __init__(self, *price):
        self.price = lambda: Price(*price)


def drafts(profile, context, replies=1, skipped=0, backlog=0, produced=0, remaining=500):
    planner = Planner([Priced(profile.draft, skipped, backlog)], Method())
    return bool(planner.plan(CostModel(profile.target, context, replies), 8, produced, remaining).draft)


def test_of_several_drafts_the_one_that_saves_most_runs():
    cheap, dear, free = Priced(OUR_CPU.draft), Priced(STOCK_CPU.draft), Priced()
    for proposers in ([cheap, dear, free], [free, dear, cheap]):
        plan = Planner(proposers, Method(particles=1)).plan(CostModel(OUR_CPU.target), 8, 0, 500)
        assert (plan.guessers, plan.draft) == ([free], cheap)


def test_stock_cpu_kernels_get_one_full_group_of_rows():
    assert shape(STOCK_CPU)[:2] == (1, 3)
    assert [STOCK_CPU.target.padded(rows) for rows in (1, 2, 3, 4, 7)] == [1, 2, 4, 4, 8]


def test_tries_widen_and_deepen_as_rows_get_cheaper():
    assert shape(APPLE).branches == 1 <= shape(OUR_CPU).branches <= 2 < shape(JETSON).branches
    assert shape(LARGE_GPU).branches >= 8
    assert shape(LARGE_GPU).depth >= 7 > shape(OUR_CPU).depth


@pytest.mark.parametrize("profile", [STOCK_CPU, OUR_CPU, LARGE_GPU])
@pytest.mark.parametrize(("branches", "depth"), [(1, None), (1, 2), (64, None), (64, 14)])
def test_every_acceptance_rate_has_a_shape(profile, branches, depth):
    costs = CostModel(profile.target, draft=profile.draft)
    rates = [best_shape(costs, acceptance, branches, depth).rate for acceptance in (0.0, 0.02, 0.5, 1.0)]
    assert 0 < rates[0] < rates[1] < rates[2] < rates[3]


def test_tries_deepen_with_acceptance_and_shrink_with_context():
    assert shape(OUR_CPU, 0.92).depth > shape(OUR_CPU, 0.6).depth
    assert shape(OUR_CPU, context=4000).depth < shape(OUR_CPU, context=100).depth


@pytest.mark.parametrize(
    ("true", "found"),
    [((0, 8), (0, 8)), ((24, 5), (24, 5)), ((64, 0), (48, 2)), ((-8, 8), (0, 7))],
    ids=["each row pays", "rows share", "rows look free", "the first looks free"],
)
def test_a_contexts_cost_is_split_between_the_reply_and_its_rows(true, found, monkeypatch):
    def seconds(model, sequence, start, tokens, logits=True):
        return 0.02 + 0.002 * len(tokens) + (start > 0) * measure.CONTEXT * (true[0] + len(tokens) * true[1]) / 1e6

    model = ToyModel(1)
    model.replicate = lambda sequence, copies, spare: copies
    monkeypatch.setattr(measure, "_seconds", seconds)
    table = measure.measure(model, 3, 0, False, lambda task: task())
    assert (table.fetch * 1e6, table.attention * 1e6) == pytest.approx(found, abs=1e-6)


def test_rows_cost_by_the_distinct_experts_that_they_touch(monkeypatch):
    model = ToyModel(1)
    model.replicate = lambda sequence, copies, spare: copies
    monkeypatch.setattr(measure, "_seconds", lambda model, sequence, start, tokens, logits: len(set(tokens)))
    table = measure.measure(model, 50_000, 0, False, lambda task: task())
    assert table.seconds == table.rows


def test_noise_never_makes_a_row_free_and_a_cheaper_larger_batch_is_still_padded_to(monkeypatch):
    model, timed = ToyModel(1), {1: 54, 2: 52, 3: 90, 4: 70}
    model.replicate = lambda sequence, copies, spare: copies
    monkeypatch.setattr(measure, "_seconds", lambda *given: timed.get(len(given[3]), 12 * len(given[3]) + 11))
    table = measure.measure(model, 3, 0, False, lambda task: task())
    assert table.batch(2) == pytest.approx(54 + 0.2 * 11) and table.padded(3) == 4 and table.batch(8) == 107


@pytest.mark.parametrize("right", [0.0, 0.1, 0.7])
def test_a_guessers_chance_nears_its_true_rate_in_a_hundred_tries(right):
    rate = Acceptance(Proposer.prior_draws)
    for tries in range(100):
        chance = 0.43 * rate.scale / (1 + 0.43 * rate.scale)
        rate.correct(chance, int((tries + 1.5) * right) - int((tries + 0.5) * right))
    assert chance == pytest.approx(right, abs=0.04)


def test_the_draft_is_priced_by_what_it_sees():
    profile = replace(OUR_CPU, target=replace(OUR_CPU.target, fetch=10e-6, attention=1e-6))
    profile = replace(profile, draft=replace(profile.draft, fetch=8e-6))
    assert not drafts(profile, 7000)
    assert drafts(profile, 7000, skipped=6144)


def test_long_contexts_keep_the_draft_where_rows_share_their_cost():
    def alone_and_crowded(fetch, attention):
        profile = replace(OUR_CPU, target=replace(OUR_CPU.target, fetch=fetch, attention=attention))
        return [drafts(profile, 3000, replies) for replies in (1, 8)]

    assert alone_and_crowded(0, 40e-6) == [False, False]
    assert alone_and_crowded(160e-6, 20e-6) == [True, True]


def test_tries_shrink_under_load_down_to_plain_batching():
    assert shape(OUR_CPU, replies=3).depth < shape(OUR_CPU).depth
    assert not drafts(OUR_CPU, 100, replies=8)
    assert drafts(LARGE_GPU, 100, replies=8)


def test_a_reply_planned_as_if_alone_drafts_as_much_in_a_crowd():
    def steps(parallel, alone):
        bench = Bench(ToyModel(1, 200), ToyModel(2, 200, 0.3, like=ToyModel(1, 200)), (), OUR_CPU, parallel)
        return sum(job.draft_steps for job in bench.many(8, max_tokens=30, alone=alone))

    assert steps(8, True) > 0.9 * steps(1, False) > 4 * steps(8, False)


def test_collapsing_weights_ask_for_more_particles_where_rows_are_cheap():
    def particles(profile, variance):
        planner = Planner([Priced(profile.draft)], Method())
        for _ in range(30):
            planner.learn(SimpleNamespace(walks=[Walk(None, variance**0.5)]), 1, 1)
        return planner.plan(CostModel(profile.target, 200), 32, 0, 500).particles

    assert particles(JETSON, 3.0) > particles(JETSON, 0.0)
    assert particles(STOCK_CPU, 3.0) <= 2 < particles(JETSON, 3.0)
    assert shape(LARGE_GPU, 1.0).branches == 1


def test_the_draft_reads_a_long_prompt_only_if_the_reply_can_repay_it():
    assert not drafts(OUR_CPU, 1500, backlog=1500, remaining=30)
    assert drafts(OUR_CPU, 1500, backlog=10, remaining=30)
    assert drafts(OUR_CPU, 1500, backlog=1500, produced=600, remaining=1000)


def pair(noise, profile):
    target = ToyModel(1, 200, 4.0, window=1200, memory=12)
    return Bench(target, ToyModel(2, 200, noise, window=1200, memory=12, like=target), profile=profile)


@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize("noise", [0.0, 1.5])
def test_the_learnt_acceptance_is_the_true_one_at_any_depth(noise, depth):
    bench = pair(noise, OUR_CPU)
    bench.guessers = lambda _: []
    learnt = []
    agreements = []
    for job in [bench.one(prompt=[i, 1], max_tokens=200, temperature=0, draft_tokens=depth) for i in range(5)]:
        learnt.append(job.planner.acceptance[job.proposers[-1]].mean)
        text = job.state.tokens
        agreements += [bench.draft.logits(text[:i]).argmax() == text[i] for i in range(2, len(text))]
    assert statistics.mean(learnt) == pytest.approx(statistics.mean(map(float, agreements)), abs=0.1)


def test_a_draft_that_costs_too_much_never_runs():
    bench = pair(0.1, replace(OUR_CPU, draft=OUR_CPU.target))
    assert len(bench.one(max_tokens=100).reply) == 100
    assert bench.draft.batches == []


def test_a_poor_draft_is_dropped_and_probed_now_and_then():
    bench = pair(40.0, OUR_CPU)
    job = bench.one(max_tokens=1000, seed=0)
    assert job.draft_steps < 180
    drafted = sorted(row.position for batch in bench.draft.batches for row in batch if row.wants_logits)
    assert sum(later - earlier > 30 for earlier, later in pairwise(drafted)) >= 3


@pytest.mark.parametrize("profile", [JETSON, LARGE_GPU])
def test_a_gpu_sees_the_same_shape_again_and_again(profile):
    def repeats(static_shapes):
        bench = pair(1.5, replace(profile, static_shapes=static_shapes))
        bench.one(max_tokens=400, seed=0, mode="exact")
        shapes = [
            (len(b), sum(r.wants_logits for r in b), len({s for r in b for s in r.sequences}))
            for b in bench.target.batches
        ]
        return Counter(a == b for a, b in pairwise(shapes))[True] / len(shapes)

    assert repeats(True) > 0.6 > 0.55 > repeats(False)


def test_a_gpu_keeps_one_shape_through_a_drafts_steps_and_leaves_plain_decoding_unpadded():
    bench = pair(1.5, JETSON)
    bench.one(max_tokens=200, seed=0, mode="exact", particles=2)
    sizes = [len(batch) for batch in bench.draft.batches]
    assert sum(a != b for a, b in pairwise(sizes)) < 0.1 * len(sizes)
    bench.one(max_tokens=40, mode="plain")
    assert {len(batch) for batch in bench.target.batches[-25:]} == {1}


def test_no_batch_wants_more_logits_than_the_model_has_room_for():
    bench = Bench(ToyModel(1, size=8), ToyModel(2, size=8), parallel=3)
    bench.target.most_outputs = 48
    jobs = bench.finish([bench.submit(mode="paper", particles=12, draft_tokens=6, max_tokens=20) for _ in range(3)])
    assert [len(job.reply) for job in jobs] == [20] * 3
    assert 24 < max(sum(row.wants_logits for row in batch) for batch in bench.target.batches) <= 48
