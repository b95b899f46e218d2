"""Beside a GPU, a round's chores are done while the next batch runs."""

import numpy as np
import pytest
from toy import DEAR_ROWS, Bench, ToyModel, published

from edge_smcsd.planning.proposer import Proposer

GPU = published("dgx-spark")


def bench_of(profile, draft=True, parallel=1):
    target = ToyModel(1, 8, 2.0)
    return Bench(target, draft and ToyModel(2, 8, 0.5, like=target), profile=profile, parallel=parallel)


@pytest.mark.parametrize("draft", [True, False])
@pytest.mark.parametrize("profile", [GPU, DEAR_ROWS], ids=["GPU", "CPU"])
def test_every_round_is_delivered_in_order_and_only_a_gpu_has_begun_its_next_batch(profile, draft):
    bench = bench_of(profile, draft)
    delivered = []
    during_a_batch = []

    def deliver(verified):
        delivered.extend(node.token for node in verified.committed)
        during_a_batch.append(any(runner.pool.model.busy for runner in bench.runners))
        return True

    job = bench.one(max_tokens=40, seed=0, deliver=deliver)
    assert tuple(delivered) == job.reply and job.tally.rounds == len(during_a_batch) > 3
    assert set(during_a_batch[:-1]) == {profile is GPU}


@pytest.mark.parametrize("draft", [True, False])
def test_a_proposer_learns_from_every_round_before_its_logits_are_overwritten(draft):
    seen = []

    class Learner(Proposer):
        def __init__(self, state):
            pass

        def learn(self, verified):
            seen.append(all(np.isfinite(logits).all() for logits in verified.rows.values()))

    bench = bench_of(GPU, draft, parallel=3)
    bench.guessers = lambda _: [Learner]
    jobs = bench.many(5, max_tokens=30)
    assert seen == [True] * sum(job.tally.rounds for job in jobs)


def test_nothing_is_delivered_after_a_stop_that_shows_only_during_the_next_round():
    delivered = []
    job = bench_of(GPU).one(max_tokens=50, seed=0, deliver=lambda verified: delivered.append(verified) or False)
    assert len(delivered) == job.tally.rounds == 1 and len(job.reply) < 50


def test_a_cancelled_reply_still_delivers_its_last_round():
    bench = bench_of(GPU)
    delivered = []
    job = bench.submit(max_tokens=50, seed=0, deliver=lambda verified: delivered.extend(verified.committed) or True)
    while not job.reply:
        bench.scheduler.step()
    assert not delivered
    job.cancelled.set()
    bench.finish([job])
    assert tuple(node.token for node in delivered) == job.reply


def test_a_chore_that_fails_ends_its_own_reply_alone():
    bench = bench_of(GPU, parallel=2)
    bad = bench.submit(max_tokens=50, deliver=lambda _: 1 / 0)
    good = bench.submit(max_tokens=50)
    bench.finish([good])
    assert isinstance(bad.done.exception(), ZeroDivisionError) and len(bad.reply) < len(good.reply) == 50
