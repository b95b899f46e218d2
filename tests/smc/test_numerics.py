"""The numba kernels against plain NumPy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edge_smcsd
from edge_smcsd.smc import distribution, guard, weights


def reference(logits, temperature):
    probs = np.exp((logits.astype(float) - logits.max()) / temperature)
    return probs / probs.sum()


@pytest.mark.parametrize("seed", range(12))
def test_softmax_and_truncation(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(rng.choice([-50, 0, 50]), rng.choice([0.1, 3]), rng.choice([1, 7, 1000, 150_000])).astype(
        np.float32
    )
    logits[1::5] = -np.inf
    temperature = float(rng.choice([0.3, 1, 5]))
    expected = reference(logits, temperature)
    np.testing.assert_allclose(distribution.softmax(logits, temperature), expected, rtol=1e-4, atol=1e-25)
    for top_k, top_p, min_p in [
        (40, 1.0, 0.0),
        (0, 0.9, 0.0),
        (0, 1.0, 0.05),
        (20, 0.8, 0.1),
        (0, 0.0, 0.0),
        (1, 1.0, 1.0),
    ]:
        probs = distribution.softmax(logits, temperature)
        order = np.argsort(-probs, kind="stable")[: top_k or None]
        shares = probs[order].astype(float) / (probs[order].sum(dtype=float) if 0 < top_k < len(probs) else 1)
        order = order[: np.searchsorted(np.cumsum(shares), top_p) + 1] if top_p < 1 else order
        kept = {token for token in order.tolist() if probs[token] >= probs[order[0]] * min_p and probs[token]}
        distribution.truncate(probs, top_k, top_p, min_p)
        assert set(np.flatnonzero(probs).tolist()) == kept
        assert probs.sum(dtype=float) == pytest.approx(1, abs=1e-5)


def test_draws_follow_the_weights_and_never_hit_a_zero():
    probs = np.zeros(1000, np.float32)
    probs[[3, 300, 700]] = 0.25, 0.5, 0.25
    assert [distribution.draw(probs, u) for u in (0.0, 0.24, 0.26, 0.74, 0.76, 1.0)] == [3, 3, 300, 300, 700, 700]


def test_penalties():
    logits = np.array([2, -2, 1, 1], np.float32)
    distribution.penalise(logits, np.array([0, 0, 1]), np.array([2, 2, 0]), 2.0, 0.5, 0.25)
    assert logits.tolist() == [0.25, -4, 0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_the_guards_distribution_sums_to_one_and_stays_within_its_bounds(seed):
    rng = np.random.default_rng(seed)
    p, q, limit = rng.dirichlet(np.full(8, 0.5)), rng.dirichlet(np.full(5, 0.5)), float(rng.choice([1, 1.5, 4]))
    floor = float(rng.choice([0, 0.1]))
    taken, outside, error = guard.judge(p[:5].copy(), p[5:].sum(), q, floor, limit)
    taken = np.append(taken, outside * p[5:] / p[5:].sum())
    assert taken.sum() == pytest.approx(1)
    assert error == pytest.approx((taken * np.log(taken / p)).sum(), abs=guard.ROUNDING)
    assert (p / limit - 1e-12 <= taken).all() and (taken <= p * limit + 1e-12).all()
    assert (taken <= p)[p < floor].all()


@pytest.mark.parametrize("uniform", [0.0, 0.3, 1 - 1e-16])
def test_systematic_resampling_gives_each_particle_its_share(uniform):
    log_weights = np.array([-np.inf, np.log(0.55), np.log(0.2), np.log(0.25), -np.inf]) - 800
    counts = np.bincount(weights.systematic(log_weights, 8, uniform), minlength=5)
    assert (abs(counts - [0, 4.4, 1.6, 2, 0]) <= 1).all() and counts[0] == counts[4] == 0
    assert weights.effective_size(log_weights) == pytest.approx(1 / (0.55**2 + 0.2**2 + 0.25**2))


@pytest.mark.parametrize("has_cache", [True, False])
def test_kernels_compile_where_the_package_folder_cannot_be_written(tmp_path, has_cache):
    package = shutil.copytree(
        Path(edge_smcsd.__file__).parent, tmp_path / "edge_smcsd", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "smc/__pycache__").touch()  # a file in the way stops root too
    cache = tmp_path / "cache" if has_cache else package / "errors.py"
    code = "import numpy, edge_smcsd.smc.weights as w; print(w.effective_size(numpy.zeros(4)))"
    env = {**os.environ, "XDG_CACHE_HOME": str(cache), "HOME": str(cache)}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env).strip() == b"4.0"
    assert bool(list(tmp_path.rglob("*.nbi"))) == has_cache


def test_after_the_warm_up_no_reply_compiles_anything():
    code = """
from toy import Bench, ToyModel
from edge_smcsd.api.warm_up import warm_up
warm_up()
from numba.core.dispatcher import Dispatcher
Dispatcher._compile_for_args = lambda kernel, *given: print(kernel.py_func.__name__, flush=True) or exit(1)
sampling = {"top_k": 5, "top_p": 0.9, "repeat_penalty": 1.1, "logprobs": 2, "max_tokens": 20}
for mode in ({}, {"temperature": 0}, {"mode": "paper"}, {"power": 2}, {"particles": 3, "lag": 2, "guard": 2}):
    Bench(ToyModel(1, 9), ToyModel(2, 9)).one(seed=0, **sampling, **mode)"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1] / "support", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
