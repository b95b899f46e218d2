"""What a search samples, against the enumerated p × ψ of a toy target."""

import itertools
import math
from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
from toy import DEAR_ROWS, FREE_ROWS, PROMPT, Bench, ToyModel, distance, fits, frequencies

from edge_smcsd.engine import job as jobs
from edge_smcsd.smc import choice
from edge_smcsd.smc.choice import Judgement

FAILED = Judgement(-math.inf, faults=("no",))


def judgement_of(value):
    return Judgement(value, graded=True) if isinstance(value, float) else Judgement() if value else FAILED


class Potential:
    """Of tuples of tokens."""

    end_tokens = ()

    def __init__(self, complete=lambda _: True, prefix=None, vote=None):
        self.complete, self.prefix, self.vote = complete, prefix, vote
        self.steers, self.votes = prefix is not None, vote is not None

    def of(self, node):
        reply = tuple(step.token for step in node.since(len(PROMPT)))
        if node.final:
            return judgement_of(self.complete(reply))._replace(ballot=self.vote and self.vote(reply))
        judgement = judgement_of(self.prefix(reply))
        return judgement._replace(doomed=not judgement.passed)

    def judge(self, nodes):
        yield from ()
        return list(map(self.of, nodes))


def tilted(distribution, complete):
    weights = {reply: p * math.exp(judgement_of(complete(reply)).log_weight) for reply, p in distribution.items()}
    return {reply: weight / sum(weights.values()) for reply, weight in weights.items() if weight}


def candidates(job):
    return [tuple(node.token for node in one.tip.since(len(PROMPT))) for one in job.search.outcome.particles]


@pytest.mark.parametrize(
    ("profile", "method"), [(FREE_ROWS, {}), (DEAR_ROWS, {"draft_tokens": 2}), (DEAR_ROWS, {"mode": "plain"})]
)
def test_the_first_to_pass_follows_the_target_exactly_although_short_ones_end_first(profile, method):
    bench, passes = Bench(ends=(2,), profile=profile), lambda reply: reply[0] != 1
    done = bench.many(900, potential=Potential(passes), particles=4, max_tokens=4, **method)
    passed = [job for job in done if job.search.winner.judgement.passed]
    distribution = bench.distribution(max_tokens=4)
    all_fail = sum(p for reply, p in distribution.items() if not passes(reply)) ** 4
    assert fits(passed, tilted(distribution, passes))
    assert abs(1 - len(passed) / len(done) - all_fail) < 4 * math.sqrt(all_fail / len(done))
    assert any(job.draft_steps for job in done) == ("mode" not in method)


def test_candidates_that_share_a_drafts_draws_are_still_independent():
    bench = Bench(ToyModel(1), ToyModel(2, spread=0.1, like=ToyModel(1)))
    done = bench.many(900, potential=Potential(lambda _: 0.0), particles=3, draft_tokens=2)
    equal = sum(p * p for p in bench.distribution().values())
    for first, second in ((0, 1), (1, 2)):
        seen = np.mean([candidates(job)[first] == candidates(job)[second] for job in done])
        assert abs(seen - equal) < 4 * math.sqrt(equal / len(done))


def no_repeat(reply):
    return all(a != b for a, b in itertools.pairwise(reply))


def few_zeros(reply):
    return -2.0 * reply.count(0)


@pytest.mark.parametrize(
    ("complete", "prefix"),
    [(few_zeros, None), (few_zeros, few_zeros), (few_zeros, lambda reply: 0.5 * len(reply)), (no_repeat, no_repeat)],
)
def test_more_particles_come_nearer_to_the_weighted_target(complete, prefix):
    bench = Bench(ToyModel(3), ends=(2,))
    expected = tilted(bench.distribution(max_tokens=4), complete)
    one, many = (
        bench.many(runs, potential=Potential(complete, prefix), particles=particles, max_tokens=4, draft_tokens=1)
        for particles, runs in ((1, 300), (48, 500))
    )
    assert fits(many, expected)
    assert distance(frequencies(one), expected) > 2 * distance(frequencies(many), expected)


@pytest.mark.parametrize("particles", [1, 4, None])
def test_steering_keeps_a_rule_that_no_independent_sample_does_and_streams_on_the_way(particles):
    bench, rounds = Bench(ToyModel(1, size=4, window=128), ToyModel(2, size=4, window=128)), []
    settings = {"particles": particles, "max_tokens": 100, "seed": 0}
    afterwards = bench.one(potential=Potential(no_repeat), **settings)
    steered = bench.one(
        potential=Potential(no_repeat, no_repeat), deliver=lambda one: not rounds.append(one), **settings
    )
    assert len(afterwards.reply) == len(steered.reply) == 100
    assert no_repeat(steered.reply) and not no_repeat(afterwards.reply)
    assert sum(bool(one.committed) for one in rounds) > 3


@pytest.mark.parametrize("prefix", [None, lambda _: True, lambda _: False, lambda reply: len(reply) < 9])
@pytest.mark.parametrize("particles", [1, 5, None])
def test_if_none_passes_a_whole_reply_comes_back_and_no_cell_is_lost(prefix, particles):
    bench = Bench(ToyModel(1, size=40), ToyModel(2, size=40), profile=DEAR_ROWS)
    job = bench.one(potential=Potential(lambda _: False, prefix), particles=particles, max_tokens=12, cache=False)
    assert len(job.reply) == 12 and not job.search.winner.judgement.passed
    assert len(candidates(job)) <= (particles or 8) and bench.target.used == bench.draft.used == 0


def test_one_unlikely_way_on_among_hundreds_of_tokens_is_found_in_a_few_rounds():
    bench = Bench(ToyModel(1, size=300), draft=False)
    rare = int(np.argsort(-bench.target.logits(PROMPT))[200])
    job = bench.one(
        potential=Potential(prefix=lambda reply: reply[0] == rare), particles=1, temperature=0, mode="plain"
    )
    assert job.reply[0] == rare and job.tally.rounds < 10


def test_a_reply_that_would_never_be_short_enough_stops_where_the_model_thought_of_stopping():
    bench, potential = (
        Bench(ToyModel(1, size=999), draft=False, ends=(0,)),
        Potential(*[lambda reply: len(reply) < 6] * 2),
    )
    potential.end_tokens, usual = (0,), bench.target.logits
    bench.target.logits = lambda seen: np.float32([-8 if len(seen) == len(PROMPT) + 3 else -30, *usual(seen)[1:]])
    job = bench.one(potential=potential, particles=1, max_tokens=20, mode="plain", temperature=0)
    assert job.search.winner.judgement.passed and len(job.reply) == 4 and job.reply[-1] == 0


def test_only_what_is_needed_is_spent_and_cheap_rows_are_used():
    def rows(profile, potential, **settings):
        bench = Bench(ToyModel(1, size=40), draft=False, profile=profile)
        job = bench.one(potential=potential, max_tokens=20, mode="plain", seed=0, particles=32, **settings)
        return len(candidates(job)), job.tally.target_rows

    assert rows(FREE_ROWS, Potential())[0] == 32 and rows(DEAR_ROWS, Potential())[0] == 10
    assert rows(DEAR_ROWS, Potential(vote=lambda _: 7))[0] == 10
    assert rows(DEAR_ROWS, Potential(vote=hash))[0] == 32
    assert rows(FREE_ROWS, Potential(), temperature=0) == (1, 20)


def test_particles_that_agree_share_their_rows():
    bench = Bench(ToyModel(1, spread=100), draft=False)
    job = bench.one(potential=Potential(lambda _: 0.0), max_tokens=20, mode="plain", particles=8, seed=0)
    assert len(candidates(job)) == 8 and job.tally.target_rows == 20


@pytest.mark.parametrize("prefix", [None, lambda _: 0.0])
def test_particles_without_room_take_turns_and_none_is_dropped(prefix):
    bench = Bench(ToyModel(1, size=9, cells=70), ToyModel(2, size=9, cells=70))
    job = bench.one(potential=Potential(lambda _: 0.0, prefix), max_tokens=40, particles=6, seed=0)
    assert len(set(candidates(job))) == 6 and {len(reply) for reply in candidates(job)} == {40}


def test_a_prompt_of_one_token_can_be_begun_again():
    job = Bench(profile=DEAR_ROWS).one(prompt=[0], potential=Potential(lambda _: False), particles=30, max_tokens=5)
    assert len(candidates(job)) == 30


def test_the_commonest_answer_wins_more_often_than_one_sample_gives_it():
    bench = Bench(ToyModel(3))
    first = Counter()
    for reply, p in bench.distribution().items():
        first[reply[0]] += p
    ((likeliest, p),) = first.most_common(1)
    done = bench.many(200, potential=Potential(vote=lambda reply: reply[0]), particles=15)
    assert all(Counter(one[0] for one in candidates(job)).most_common(1)[0][0] == job.reply[0] for job in done)
    assert np.mean([job.reply[0] == likeliest for job in done]) > p + (1 - p) / 3


@pytest.mark.parametrize(
    ("ballots", "settled"),
    [
        ("aaa.....", True),
        ("aa.a....", False),
        ("aaab....", False),
        ("abacad..", False),
        ("a.aaaa..", True),
        ("aaxa..", True),
    ],
)
def test_a_vote_is_settled_by_a_lead_in_order_or_once_nobody_can_catch_up(ballots, settled):
    known = [None if one == "." else FAILED if one == "x" else Judgement(ballot=ord(one)) for one in ballots]
    assert choice.is_settled(known, votes=True) == settled


class Hanging(Potential):
    def __init__(self):
        super().__init__(prefix=lambda _: True)
        self.released = Future()

    def judge(self, nodes):
        while nodes[0].position > 20 and not self.released.done():
            yield self.released
        return list(map(self.of, nodes))


@pytest.mark.parametrize("cells", [4096, 70])
def test_a_check_that_hangs_gives_up_its_turn_and_its_cells_and_can_still_go_on(monkeypatch, cells):
    monkeypatch.setattr(jobs, "PATIENCE_SECONDS", 0)
    bench, hanging = Bench(ToyModel(1, size=9, cells=cells), ToyModel(2, size=9), parallel=1), Hanging()
    stuck = bench.submit(potential=hanging, particles=2, max_tokens=30)
    other = bench.submit(max_tokens=50)
    while not other.done.done():
        bench.scheduler.step()
    assert len(other.reply) == 50 and not stuck.done.done() and bench.scheduler.only_waits
    hanging.released.set_result(None)
    assert len(bench.finish([stuck])[0].reply) == 30
