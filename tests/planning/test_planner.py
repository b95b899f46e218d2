"""The planner on cost tables like those of real devices."""

import statistics
from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
from toy import HOST, Bench, ToyModel, costs, published

from edge_smcsd.planning import measure
from edge_smcsd.planning.acceptance import Acceptance
from edge_smcsd.planning.cost_model import CostModel
from edge_smcsd.planning.costs import Profile
from edge_smcsd.planning.holding import Holder, branches_for
from edge_smcsd.planning.planner import Experience, Planner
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
    return best_shape(CostModel(profile.target, draft=profile.draft, host=HOST, **situation), acceptance, 32)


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


def measured(monkeypatch, seconds, on_gpu=False, sliding_window=0):
    model = ToyModel(1, window=4000)
    model.sliding_window = sliding_window
    model.replicate = lambda sequence, copies, spare: copies
    model.run = model.share = lambda *_: None
    monkeypatch.setattr(measure, "_seconds", lambda model, sequence, start, tokens, logits: seconds(len(tokens), start))
    return measure.measure(model, 3, 0, on_gpu, lambda task: task())


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_rebuild_is_told_apart_from_the_batch_that_needs_it(on_gpu, monkeypatch):
    shapes = [None]

    def seconds(rows, start):
        shapes.append((rows, start))
        return 20 + rows + (3 if shapes[-1] != shapes[-2] else 0)

    table = measured(monkeypatch, seconds, on_gpu)
    assert (table.rebuild, table.batch(1), table.batch(8), table.attention) == (3, 21, 28, 0)


def test_one_row_is_padded_to_two_on_a_gpu_where_that_is_cheaper(monkeypatch):
    table = measured(monkeypatch, lambda rows, start: 68 if rows == 1 else 58 + rows / 3, on_gpu=True)
    assert table.padded(1) == 2 and table.batch(1) == table.batch(2) < 59


def test_context_beyond_a_sliding_window_costs_only_the_layers_that_see_it(monkeypatch):
    def seconds(rows, start):
        layers = 0 if start == 0 else 1 if start > 512 else 6
        return 20 + rows + layers * rows * measure.CONTEXT / 1000

    table = measured(monkeypatch, seconds, sliding_window=512)
    assert table.attending(1, 400) == pytest.approx(6 * 0.4)
    assert table.attending(1, 8000) == pytest.approx(5 * 0.512 + 8)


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
        jobs = [bench.submit(seed=seed, max_tokens=30, alone=alone) for seed in range(32)]  # four full crowds
        return sum(job.draft_steps for job in bench.finish(jobs))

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


def test_the_next_reply_knows_that_a_draft_is_hopeless():
    def steps(experience):
        bench = pair(40.0, OUR_CPU)
        bench.experience = experience
        return [job.draft_steps for job in bench.many(6, max_tokens=60)]

    afresh = steps(None)
    carried = steps(Experience())
    assert carried[0] == afresh[0] and sum(carried[1:]) < sum(afresh[1:]) / 3


def test_a_size_is_held_through_small_losses_left_for_a_great_gain_and_moved_by_a_steady_one():
    holder = Holder()
    holder.begin(sizes=[1, 2, 4, 8], expected=3)

    def choose(reaches):
        rows = holder.choose(1, list(accumulate(reaches)), price=lambda rows: 0.2 * rows, detour=0.5)
        holder.learn()
        return rows

    assert [choose([1, 0.6, 0.1, 0.1]), choose([1, 0.6, 0.5]), choose([1, 0.6, 0.5, 0.4, 0.3])] == [4, 4, 4]
    assert [choose([1] * 8), choose([1, 0.6, 0.5, 0.4])] == [8, 4]
    assert [choose([1, 0.6]) for _ in range(8)][::7] == [4, 2]


def test_several_slots_never_divide_the_rows():
    assert all(rows % branches_for(rows) for rows in range(3, 1025))


def test_held_shapes_have_real_nodes_and_hardly_any_filler():
    bench = pair(1.5, published("dgx-spark"))
    job = bench.one(max_tokens=400, seed=0)
    sizes = [len(batch) for batch in bench.target.batches[1:]]
    assert Counter(sizes).most_common(1)[0][1] > 0.7 * len(sizes)
    assert job.tally.target_rows > 0.97 * sum(sizes) > 6 * len(sizes)


@pytest.mark.parametrize(("name", "rows"), [("rtx3090", 1), ("orin-nano", 2)])
def test_plain_decoding_takes_the_cheapest_shape_whatever_came_before(name, rows):
    bench = pair(1.5, published(name))
    bench.one(max_tokens=40, seed=0)
    bench.one(max_tokens=40, mode="plain")
    assert {len(batch) for batch in bench.target.batches[-39:]} == {rows}


def test_no_batch_wants_more_logits_than_the_model_has_room_for():
    bench = Bench(ToyModel(1, size=8), ToyModel(2, size=8), parallel=3)
    bench.target.most_outputs = 48
    jobs = bench.finish([bench.submit(mode="paper", particles=12, draft_tokens=6, max_tokens=20) for _ in range(3)])
    assert [len(job.reply) for job in jobs] == [20] * 3
    assert 24 < max(sum(row.wants_logits for row in batch) for batch in bench.target.batches) <= 48
