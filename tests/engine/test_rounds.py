"""How a reply behaves from round to round, on toy models."""

import math

import numpy as np
import pytest
from toy import DEAR_ROWS, FREE_ROWS, Bench, ToyModel, published

from edge_smcsd.caches.model import SLOTS
from edge_smcsd.engine.generation import PLANNED_ROUNDS
from edge_smcsd.planning.costs import Profile
from edge_smcsd.proposers import draft_model

MODES = [
    {"mode": "exact", "particles": 3, "draft_tokens": 4},
    {"mode": "smc"},
    {"mode": "smc", "particles": 4, "lag": 3, "guard": 4.0},
    {"mode": "paper"},
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "sampling", [{}, {"frequency_penalty": 2.0}, {"presence_penalty": -1.0, "repeat_penalty": 1.5}]
)
def test_greedy_text_is_plain_decodings(mode, sampling):
    bench = Bench(ToyModel(1, 8), ToyModel(2, 8, 0.5, like=ToyModel(1, 8)))
    settings = {"temperature": 0.0, "max_tokens": 30, **sampling}
    assert bench.one(**mode, **settings).reply == bench.one(mode="plain", **settings).reply


@pytest.mark.parametrize("mode", MODES)
def test_a_token_that_the_target_rules_out_never_appears(mode):
    bench = Bench()
    assert {job.reply for job in bench.many(50, top_k=1, max_tokens=6, **mode)} == set(bench.distribution(6, top_k=1))


@pytest.mark.parametrize("mode", [*MODES, {"particles": 4, "draft_tokens": 3, "lag": 2}])
def test_nothing_is_drawn_or_scored_after_an_end_token_or_the_limit(mode):
    bench = Bench(ends=(2,))
    for job in bench.many(100, max_tokens=5, **mode):
        assert 2 not in job.reply[:-1]
        assert job.reply[-1] == 2 or len(job.reply) == 5
        assert job.tally.rounds == job.tally.target.steps
    rows = [row for model in (bench.target, bench.draft) for batch in model.batches for row in batch]
    assert all(row.token != 2 and row.position < 6 for row in rows)


def test_a_perfect_draft_keeps_the_weights_equal():
    job = Bench(ToyModel(1), ToyModel(1)).one(mode="paper", draft_tokens=2, max_tokens=9, temperature=0.6, seed=0)
    assert (job.tally.rounds, job.tally.resamples) == (3, 0)
    assert job.tally.stats("paper", 2, 9, 0.0).ess == pytest.approx(8)


def test_paper_resamples_and_shares_rows():
    bench = Bench()
    job = bench.one(mode="paper", max_tokens=36, seed=0)
    assert job.tally.rounds == 4
    assert job.tally.resamples > 0
    assert job.tally.target_rows < 4 * 8 * 9


def test_no_guard_has_the_papers_particles_and_depth_unless_they_are_given():
    def rounds_and_particles(**given):
        job = Bench(ToyModel(1, window=200), ToyModel(2, window=200)).one(max_tokens=90, seed=0, **given)
        return job.tally.rounds, len(job.state.particles)

    assert rounds_and_particles(guard=math.inf) == rounds_and_particles(mode="paper") == (10, 8)
    assert rounds_and_particles(guard=math.inf, particles=3) == (10, 3)
    assert rounds_and_particles(guard=math.inf, draft_tokens=2) == (30, 8)


@pytest.mark.parametrize("lag", [0, 2, 5])
def test_the_lag_caps_what_is_undecided(lag):
    bench = Bench()
    job = bench.submit(mode="paper", draft_tokens=2, lag=lag, max_tokens=40, seed=0)
    undecided = []
    while not job.done.done():
        bench.scheduler.step()
        undecided.append(job.state.length - len(job.state.tokens))
    assert max(undecided) == lag


@pytest.mark.parametrize("mode", MODES)
def test_a_seed_gives_the_same_reply_whatever_came_before(mode):
    bench, prompt = Bench(profile=DEAR_ROWS), [0, 1, 2] * 10
    first = bench.one(prompt=prompt, seed=11, max_tokens=20, **mode).reply
    bench.one(prompt=[*prompt[:9], 2], seed=3, max_tokens=9)
    again = bench.one(prompt=prompt, seed=11, max_tokens=20, **mode)
    assert again.reply == first
    assert again.tally.cached_tokens == len(prompt) - 1


def test_both_models_reuse_the_last_turn():
    bench, prompt = Bench(), [0, 1, 2] * 10
    reply = bench.one(prompt=prompt, max_tokens=6, draft_tokens=2).reply
    for model in (bench.target, bench.draft):
        model.batches.clear()
    bench.one(prompt=[*prompt, *reply, 1, 1], draft_tokens=2)
    assert all(row.position >= len(prompt) for model in (bench.target, bench.draft) for row in model.batches[0])


@pytest.mark.parametrize("prompt_length", [10, 30])
def test_an_unguarded_reply_goes_on_where_the_draft_cannot_follow(prompt_length):
    job = Bench(draft=ToyModel(2, window=16)).one(prompt=[1] * prompt_length, max_tokens=25, mode="paper")
    assert len(job.reply) == 25
    assert job.tally.outrun


@pytest.mark.parametrize("prompt_length", [10, 300])
@pytest.mark.parametrize("mode", MODES[:3])
def test_a_guarded_draft_slides_past_the_end_of_its_own_context(mode, prompt_length):
    bench = Bench(ToyModel(1, window=900), ToyModel(1, window=64))
    bench.guessers = lambda _: []
    prompt = np.random.default_rng(0).integers(0, 3, prompt_length).tolist()
    job = bench.one(prompt=prompt, max_tokens=300, temperature=0.0, seed=0, **mode | {"draft_tokens": 4})
    # The draft is the target, and both heed the last 8 tokens alone: with the right ones in view it is seldom wrong.
    assert job.tally.rounds <= (62 if job.state.method.particles is None else 90) and not job.tally.outrun
    assert job.reply == bench.one(prompt=prompt, max_tokens=300, temperature=0.0, mode="plain").reply


def test_the_draft_reads_only_the_ends_of_a_long_prompt_and_keeps_them_for_the_next_turn():
    bench = Bench(ToyModel(1, window=4000), ToyModel(2, window=4000))
    prompt = np.random.default_rng(0).integers(0, 3, 3000).tolist()
    reply = bench.one(prompt=prompt, max_tokens=20, draft_tokens=2).reply
    read = [row.token for batch in bench.draft.batches for row in batch if not row.wants_logits]
    assert read[:951] == prompt[:64] + prompt[2112:-1] and len(read) < 1000
    bench.draft.batches.clear()
    bench.one(prompt=[*prompt, *reply, 1, 1], draft_tokens=2)
    assert 0 < sum(map(len, bench.draft.batches)) < 30


def test_the_draft_sees_a_short_text_whole_and_a_bounded_part_of_a_long_one():
    seen = [length - len(draft_model.skipped(length)) for length in range(20_000)]
    assert seen[:1088] == list(range(1088))
    assert (min(seen[1088:]), max(seen)) == (576, 1087)


@pytest.mark.parametrize("mode", MODES)
def test_the_last_rounds_shrink_to_fit_the_window_and_the_pool(mode):
    bench = Bench(ToyModel(1, window=40, cells=70), ToyModel(2, window=40, cells=70))
    assert [len(bench.one(prompt=[1] * length, max_tokens=None, **mode).reply) for length in (34, 39, 2)] == [6, 1, 38]


def test_replies_share_batches_and_a_long_prompt_does_not_stall_them():
    bench = Bench(ToyModel(1, window=900), ToyModel(2, window=900), parallel=3)
    streams = [bench.submit(mode="plain", max_tokens=50) for _ in range(2)]
    for _ in range(4):
        bench.scheduler.step()
    bench.submit(prompt=[2] * 600, mode="plain")
    before, batches = [len(job.reply) for job in streams], len(bench.target.batches)
    for _ in range(5):
        bench.scheduler.step()
    assert [len(job.reply) for job in streams] == [length + 5 for length in before]
    assert [len(batch) for batch in bench.target.batches[batches:]] == [2 + 64] * 5


@pytest.mark.parametrize("profile", [FREE_ROWS, DEAR_ROWS, published("dgx-spark")])
@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_requests_finishes_rightly_and_leaks_nothing(seed, profile):
    rng = np.random.default_rng(seed)
    bench = Bench(ToyModel(1, window=150, cells=400), ToyModel(2, window=90, cells=340), profile=profile, parallel=8)
    jobs = []
    for _ in range(40):
        mode = {**MODES[rng.integers(4)], **[{}, {"particles": 40, "draft_tokens": 3}][int(rng.random() < 0.1)]}
        prompt = rng.integers(0, 3, rng.integers(1, 60)).tolist()
        jobs.append(
            bench.submit(prompt, temperature=float(rng.integers(2)), max_tokens=int(rng.integers(1, 90)), **mode)
        )
        for _ in range(rng.integers(4)):
            bench.scheduler.step()
        if rng.random() < 0.2:
            jobs[rng.integers(len(jobs))].cancelled.set()
    for job in bench.finish(jobs):
        assert job.cancelled.is_set() or len(job.reply) == job.state.settings["max_tokens"]
        assert job.state.method.budget is None or job.tip.error <= job.state.method.budget * len(job.reply) + 1e-9
        tokens = job.state.tokens
        if job.state.settings["temperature"] == 0:
            assert all(
                tokens[i] == bench.target.logits(tokens[:i]).argmax()
                for i in range(job.state.prompt_length, len(tokens))
            )
    for pool in (runner.pool for runner in bench.runners):
        while pool.evict():
            pass
        assert (pool.model.used, len(pool.free)) == (0, SLOTS)


def test_one_replys_failure_leaves_the_others_alone():
    class Broken:
        forced = None

        @property
        def allowed(self):
            raise RuntimeError("broken")

    bench = Bench(parallel=2)
    bad, good = bench.submit(constraint=Broken()), bench.submit(max_tokens=10)
    bench.finish([good])
    assert isinstance(bad.done.exception(), RuntimeError)
    assert len(good.reply) == 10
    assert math.isfinite(good.state.log_evidence)


@pytest.mark.parametrize("draft", [None, FREE_ROWS.target], ids=["no draft", "an idle draft"])
@pytest.mark.parametrize("given", [{}, {"error_budget": 1.0}, {"guard": 4.0}])
def test_guesses_are_lossless_whatever_the_guard(draft, given):
    bench = Bench(draft=None if draft else False, profile=Profile(FREE_ROWS.target, draft))
    job = bench.one(max_tokens=40, seed=0, **given)
    assert job.draft_steps == 0 < job.tally.rounds - job.tally.plain_rounds
    assert job.tip.error == 0


def draft_only_while(job, condition):
    draft, price = job.proposers[-1], job.proposers[-1].price
    draft.price = lambda: price() if condition() else None


def test_a_spell_without_the_draft_saves_up_no_error():
    bench = Bench(ToyModel(1, 6, 2.0, window=400), ToyModel(2, 6, 2.0, window=400))
    job = bench.submit(max_tokens=330, draft_tokens=3, seed=0)
    draft_only_while(job, lambda: len(job.reply) >= 300)
    bench.finish([job])
    assert 0 < job.tip.error <= job.state.method.budget * 30


def test_credit_from_the_draft_is_not_spent_on_the_context():
    bench = Bench(ToyModel(1, 6, 2.0, window=400), ToyModel(2, 6, 2.0, window=400))
    job = bench.submit(max_tokens=200, draft_tokens=3, error_budget=5.0, seed=0)
    draft_only_while(job, lambda: len(job.reply) < 20)
    last = bench.finish([job])[0].tip
    assert last.credit > 10
    assert last.error == last.ancestor(26 + 4 * PLANNED_ROUNDS).error > 0
