"""The proposers that need no model."""

import numpy as np
import pytest
from toy import DEAR_ROWS, Bench, ToyModel

from edge_smcsd.proposers import recycling, suffix_store
from edge_smcsd.proposers.tables import Tables

NOTHING = np.empty(0, np.int32)


def guesses(text, earlier=NOTHING):
    return dict(suffix_store.continuations(np.array(text, np.int32), earlier))


def test_the_suffix_store_prefers_long_matches_and_frequent_ones():
    assert list(guesses([1, 2, 3, 7, 9, 3, 8, 9, 3, 8, 1, 2, 3])) == [7, 8]
    assert list(guesses([3, 7, 5, 3, 8, 6, 3, 8, 9, 3])) == [8, 7]
    odds = [guesses([*range(length), 99, *range(length)])[99] for length in (1, 4, 16, 64)]
    assert odds == sorted(odds) and odds[0] < 1 < 50 < odds[-1]
    assert guesses([1, 2, 3]) == {}


def test_earlier_replies_are_bounded_and_never_run_into_each_other():
    earlier = suffix_store.EarlierReplies()
    for reply in ([9] * suffix_store.KEPT_TOKENS, [1, 2, 3], [4, 5]):
        earlier.add(reply)
    assert len(earlier.tokens) == suffix_store.KEPT_TOKENS
    assert [list(guesses(text, earlier.tokens)) for text in ([0, 1, 2], [2, 3], [5])] == [[3], [], []]


def test_recycling_keeps_the_likeliest_on_average_and_trusts_two_tokens_more_than_one():
    table = recycling.empty_table()
    for probs in ([0.5, 0.2, 0.15, 0.1, 0.05], [0.1, 0.8, 0.05, 0.04, 0.01]):
        recycling.remember(table, 7, 8, np.arange(5, dtype=np.int32), np.array(probs))
    after_one, after_two = (dict(recycling.recall(table, before, 8)) for before in (6, 7))
    assert sorted(after_one, key=after_one.get, reverse=True) == [1, 0, 2, 3]
    assert after_two[1] > after_one[1] and recycling.recall(table, 8, 7) == []


def sharp_bench():
    return Bench(ToyModel(1, 400, 30.0, window=400, memory=2), draft=False, profile=DEAR_ROWS)


@pytest.mark.parametrize("kind", [0, 1], ids=["suffix store", "recycling"])
def test_each_alone_speeds_up_a_reply_that_an_earlier_one_resembles(kind):
    bench, proposers = sharp_bench(), Tables().proposers[kind : kind + 1]
    bench.guessers = lambda _: proposers
    first, second = (bench.one(temperature=0.0, max_tokens=60) for _ in range(2))
    assert first.reply == second.reply and second.tally.rounds < 25 < 55 < first.tally.rounds


def test_recycling_learns_from_rows_that_were_refused():
    bench, table = sharp_bench(), recycling.empty_table()
    bench.guessers = lambda _: [Tables().proposers[0], lambda state: recycling.Recycling(table, state)]
    assert 7 not in bench.one(prompt=[5, 6, 7, 5, 6], temperature=0.0).reply
    assert recycling.recall(table, 6, 7)[-1][0] in np.argsort(-bench.target.logits([6, 7]))[:2]


@pytest.mark.parametrize("private", [{"seed": 0}, {"cache": False}])
def test_a_seeded_or_uncached_reply_neither_reads_the_tables_nor_writes_them(private):
    bench = sharp_bench()
    rounds = [bench.one(temperature=0.0, max_tokens=60, **given).tally.rounds for given in (private, {}, private, {})]
    assert rounds[0] == rounds[1] == rounds[2] > 2 * rounds[3]


def test_guesses_and_the_drafts_draws_share_a_trie():
    def run(draft, guessers):
        target = ToyModel(1, 30, 4.0, window=400, memory=1)
        bench = Bench(target, draft and ToyModel(2, 30, 3.0, window=400, memory=1, like=target), profile=DEAR_ROWS)
        bench.guessers = bench.guessers if guessers else lambda _: []
        jobs = bench.many(5, mode="exact", max_tokens=200, draft_tokens=3, particles=2)
        return sum(job.tally.rounds for job in jobs)

    assert run(True, True) < 0.97 * min(run(True, False), run(False, True))
