"""The numba kernels against plain NumPy."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher
from systems import only_on_linux

import edge_smcsd
from edge_smcsd.api.warm_up import warm_up
from edge_smcsd.settings import DEFAULTS
from edge_smcsd.smc import draws, guard, sampler, scan, weights


def reference(logits, temperature):
    probs = np.exp((logits.astype(float) - logits.max()) / temperature)
    return probs / probs.sum()


def sampled(logits, temperature, **truncation):
    return sampler.sampled(logits, {**DEFAULTS, "temperature": temperature, **truncation})


def written_out(distribution):
    probs, outside = distribution.split(np.arange(len(distribution.logits), dtype=np.int32))
    assert outside == 0
    return probs


@pytest.mark.parametrize("seed", range(12))
def test_softmax_and_truncation(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(rng.choice([-50, 0, 50]), rng.choice([0.1, 3]), rng.choice([1, 7, 1000, 150_000])).astype(
        np.float32
    )
    logits[1::5] = -np.inf
    temperature = float(rng.choice([0.3, 1, 5]))
    expected = reference(logits, temperature)
    whole = sampled(logits, temperature)
    probs = written_out(whole)
    np.testing.assert_allclose(probs, expected, rtol=1e-4, atol=1e-25)
    some = rng.integers(len(logits), size=20)
    np.testing.assert_allclose([whole.of(token) for token in some], expected[some], rtol=1e-4, atol=1e-25)
    possible = expected[expected > 0]
    assert whole.entropy() == pytest.approx(-(possible * np.log(possible)).sum(), abs=1e-4)
    np.testing.assert_allclose(written_out(whole.raised(2)), expected**2 / (expected**2).sum(), rtol=1e-3, atol=1e-25)
    for top_k, top_p, min_p in [
        (40, 1.0, 0.0),
        (0, 0.9, 0.0),
        (0, 1.0, 0.05),
        (20, 0.8, 0.1),
        (0, 0.0, 0.0),
        (1, 1.0, 1.0),
        (1000, 1.0, 0.0),
    ]:
        order = np.argsort(-probs, kind="stable")[: top_k or None]
        shares = probs[order].astype(float) / (probs[order].sum(dtype=float) if 0 < top_k < len(probs) else 1)
        order = order[: np.searchsorted(np.cumsum(shares), top_p) + 1] if top_p < 1 else order
        kept = {token for token in order.tolist() if probs[token] >= probs[order[0]] * min_p and probs[token]}
        truncated = written_out(sampled(logits, temperature, top_k=top_k, top_p=top_p, min_p=min_p))
        assert set(np.flatnonzero(truncated).tolist()) == kept
        assert truncated.sum() == pytest.approx(1, abs=1e-5)


def test_draws_follow_the_weights_and_never_hit_a_zero():
    probs = np.zeros(1000)
    probs[[3, 300, 700]] = 0.25, 0.5, 0.25
    assert [draws.draw(probs, u) for u in (0.0, 0.24, 0.26, 0.74, 0.76, 1.0)] == [3, 3, 300, 300, 700, 700]
    assert draws.draw_in_turn(probs, np.full(5, 0.4)) == [(300, 0.5), (3, 0.5), (700, 1.0)]


@pytest.mark.parametrize("truncation", [{}, {"top_k": 5}], ids=["whole", "truncated"])
def test_what_lies_outside_a_fork_keeps_its_digits_and_is_drawn_in_proportion(truncation):
    logits = np.full(1000, -np.inf, np.float32)
    logits[[5, 600]] = 20
    logits[[6, 300, 999]] = np.log([1, 2, 5])
    p = sampled(logits, 1.0, **truncation)
    listed = np.array([600, 5], np.int32)
    assert p.split(listed)[1] == pytest.approx(8 / (2 * np.exp(20)), rel=1e-4)
    rng = np.random.default_rng(0)
    counts = Counter(p.draw(rng, without=listed) for _ in range(4000))
    assert {token: count / 500 for token, count in counts.items()} == pytest.approx({6: 1, 300: 2, 999: 5}, abs=0.25)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
@pytest.mark.parametrize("logit", [np.nan, -np.nan, np.inf, -np.inf])
def test_logits_that_are_no_numbers_give_no_distribution(logit, settings):
    assert sampled(np.full(600, logit, np.float32), **settings) is None


def test_no_kernel_calls_one_of_another_file():
    """numba's cache would go on running the old one after an upgrade."""
    warm_up()
    ours = [module for name, module in sys.modules.items() if name.startswith("edge_smcsd.")]
    kernels = [found.py_func for module in ours for found in vars(module).values() if isinstance(found, Dispatcher)]
    assert len(kernels) > 20
    for kernel in kernels:
        for used in map(kernel.__globals__.get, kernel.__code__.co_names):
            assert used not in ours
            assert not isinstance(used, Dispatcher) or used.py_func.__module__ == kernel.__module__


def test_penalties():
    logits = np.array([2, -2, 1, 1], np.float32)
    scan.penalise(logits, np.array([0, 0, 1]), np.array([2, 2, 0]), 2.0, 0.5, 0.25)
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


@only_on_linux  # elsewhere the variables do not move the user's cache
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
    for cut in ({}, {"top_k": 0}, {"top_k": 0, "top_p": 1}):
        Bench(ToyModel(1, 9), ToyModel(2, 9)).one(seed=0, **sampling | cut, **mode)"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1] / "support", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
