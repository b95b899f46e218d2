"""The rules for tries, summed exactly over every draw and every coin, with no sampling."""

import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from edge_smcsd.smc import guard, verify

SIZE, DEPTH = 3, 2


def tables(seed):
    rng, paths = np.random.default_rng(seed), [(), *((token,) for token in range(SIZE))]
    return [{path: rng.dirichlet(np.full(SIZE, 0.8)) for path in paths} for _ in "pq"]


def grown(q, rule, trie):
    """Every trie that a rule can grow, with its probability. A trie maps a path to its (token, was drawn) children."""
    if not (move := rule(trie)):
        yield trie, 1.0
        return
    path, guess = move
    left = q[path] * [token not in dict(trie.get(path, ())) for token in range(SIZE)]
    for token, chance in enumerate(left / left.sum()) if guess is None else [(guess, 1.0)]:
        if chance:
            for whole, rest in grown(q, rule, trie | {path: (*trie.get(path, ()), (token, guess is None))}):
                yield whole, chance * rest


def outcomes(pi, q, trie, rank, path=(), accepted=1.0):
    """The chance of each pair of tokens. A walk that ends early goes on by π."""
    if len(path) == DEPTH:
        return Counter({path: accepted})
    found, reached, owed = Counter(), 1.0, accepted * pi[path]
    if children := trie.get(path):
        places, draws = np.array([token for token, _ in children]), sum(drawn for _, drawn in children)
        chances, owed, _, refusal = verify.tries(pi[path], 0.0, q[path], places, rank, draws, accepted)
        for token, chance in zip(places.tolist(), chances):
            below = outcomes(pi, q, trie, rank, (*path, token), chance)
            found.update({pair: reached * share for pair, share in below.items()})
            reached *= 1 - below.total()
        assert reached < 1e-12 or owed.sum() == pytest.approx(1 - refusal)
    for token in range(SIZE):
        found.update(outcomes(pi, q, {}, rank, (*path, token), reached * owed[token]))
    return found


def chain(trie):
    return ((), None) if not trie else ((trie[()][0][0],), None) if len(trie) == 1 else None


def full(trie):
    paths = [(), *((token,) for token, _ in trie.get((), ()))]
    return next(((path, None) for path in paths if len(trie.get(path, ())) < 2), None)


def likeliest(trie):
    return next(((path, len(trie.get(path, ()))) for path in [(), (0,)] if len(trie.get(path, ())) < 2), None)


def adaptive(trie):
    """Each move depends on all that was drawn so far, in any branch, and guesses follow the draws."""
    seen = [token for children in trie.values() for token, _ in children]
    paths = [(), *((token,) for token, _ in trie.get((), ()))]
    path = paths[(sum(seen) + len(seen)) % len(paths)]
    children = dict(trie.get(path, ()))
    if len(seen) >= 4 + sum(seen) % 2 or len(children) == SIZE:
        return None
    return path, min({*range(SIZE)} - {*children}) if sum(seen) % 3 == 2 or not all(children.values()) else None


def mean_outcome(pi, q, rule, rank=0, keep=lambda trie: trie):
    found = Counter()
    for trie, chance in grown(q, rule, {}):
        found.update({pair: chance * share for pair, share in outcomes(pi, q, keep(trie), rank).items()})
    return np.array([found[pair] for pair in itertools.product(range(SIZE), repeat=2)])


def pairs(table):
    return np.array([table[()][x] * table[x,][y] for x, y in itertools.product(range(SIZE), repeat=2)])


@pytest.mark.parametrize("rule", [chain, full, likeliest, adaptive])
@pytest.mark.parametrize("rank", [0, 1, 3])
@pytest.mark.parametrize("limit", [1.0, 2.5])
def test_a_walk_follows_pi_and_its_mean_weight_is_one(rule, rank, limit):
    for p, q in map(tables, range(5)):
        pi = {path: guard.judge(p[path], 0.0, q[path], 0.0, limit).taken for path in p}
        found = mean_outcome(pi, q, rule, rank)
        np.testing.assert_allclose(found, pairs(pi), atol=1e-12)
        assert found @ (pairs(p) / pairs(pi)) == pytest.approx(1)
        assert np.allclose(found, pairs(p)) == (limit == 1)


def test_taking_a_draw_back_would_show():
    p, q = tables(0)
    found = mean_outcome(p, q, chain, keep=lambda trie: trie if q[()][trie[()][0][0]] == q[()].max() else {})
    assert abs(found - pairs(p)).max() > 0.01


def test_the_worked_round_of_the_manual():
    page = (Path(__file__).parents[2] / "docs/algorithm.md").read_text("utf-8")
    rows = re.findall(r"^\| The \w+'s `[pq]` \|(.*)\|$", page, re.M)
    q, p, q_after, p_after = (np.array(row.split("|"), float) for row in rows)
    sofa_then_mat, full_stop = np.array([1, 0]), np.array([0])
    sofa, mat = verify.tries(p, 0.0, q, sofa_then_mat, 0, 2, 1.0).chances
    below = verify.tries(p_after, 0.0, q_after, full_stop, 0, 1, sofa)
    refused = 1 - below.chances[0]
    outcomes = [below.chances[0], refused * below.owed[1], refused * below.refusal * mat]
    assert outcomes == pytest.approx([float(chance) for chance in re.findall(r"\*\*(0\.\d)\*\*", page)])
    leaning = guard.judge(p, 0.0, q, 0.1 * p.max(), 2.0)
    assert "({:.1f}, {:.1f}, {:.1f})".format(*leaning.taken) in page and f"= {leaning.error:.3f} nats" in page
