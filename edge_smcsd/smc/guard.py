"""The guard L, which decides how far the target p may lean toward a draft q. docs/algorithm.md derives it.

Vectors span the S tokens of a fork. Outside them every distribution here is a multiple of p, so one number, its mass
there, stands for the rest of the vocabulary.
"""

from typing import NamedTuple

import numpy as np

from .jit import DOUBLES, FLOAT, jit

ROUNDING = 1e-6  # nats: p is in float32, so a divergence under this is noise
TIGHTEST_TRIED = 1.01  # a guard under this gains too little to be worth judging


class Verdict(NamedTuple):
    taken: np.ndarray  # (S,): π, the distribution of the token taken
    taken_outside: float
    error: float  # KL(π‖p)


@jit((DOUBLES, FLOAT, DOUBLES, FLOAT, FLOAT, FLOAT))
def judge_within(p: np.ndarray, p_outside: float, q: np.ndarray, floor: float, guard: float, credit: float) -> Verdict:
    """The guard tightens until the error fits the credit."""
    while guard > TIGHTEST_TRIED:
        verdict = judge(p, p_outside, q, floor, guard)
        if verdict.error <= credit:
            return verdict
        guard = np.sqrt(guard)
    return judge(p, p_outside, q, floor, 1.0)


@jit((DOUBLES, FLOAT, DOUBLES, FLOAT, FLOAT))
def judge(p: np.ndarray, p_outside: float, q: np.ndarray, floor: float, guard: float) -> Verdict:
    """L = 1 gives π = p, and L = ∞ gives π = q. At a finite L, a token with p under `floor` gains nothing."""
    taken = q.copy()
    outside = 0.0
    if guard < np.inf:
        gained = 0.0  # Σ g
        surplus = p_outside  # Σ r, with r = max(p − q, 0)
        for i in range(len(q)):
            # g: no token gets over L times its due
            taken[i] = max(min(q[i], guard * p[i]) - p[i], 0.0) if p[i] >= floor else 0.0
            gained += taken[i]
            surplus += max(p[i] - q[i], 0.0)
        # Σ g ≤ (1 − 1/L)·Σ r: the tokens which q neglects keep 1/L of their due.
        moved = min(gained, (1 - 1 / guard) * surplus)
        scale = moved / gained if moved > 0 else 0.0
        share = moved / surplus if moved > 0 else 0.0
        for i in range(len(q)):
            taken[i] = p[i] + scale * taken[i] - share * max(p[i] - q[i], 0.0)  # π = p + g − Σ g·r / Σ r
        outside = (1 - share) * p_outside
    error = divergence(taken, outside, p, p_outside)
    return Verdict(taken, outside, error if error > ROUNDING else 0.0)


@jit()
def divergence(taken: np.ndarray, taken_outside: float, p: np.ndarray, p_outside: float) -> float:
    """Σ π log(π/p) with π normalised over p's support, so that it stays finite where an unguarded q leaves that."""
    result = 0.0
    mass = 0.0
    if taken_outside > 0 and p_outside > 0:
        result = taken_outside * np.log(taken_outside / p_outside)
        mass = taken_outside
    for i in range(len(taken)):
        if taken[i] > 1e-10 and p[i] > 0:
            result += taken[i] * np.log(taken[i] / p[i])
            mass += taken[i]
    return result / mass - np.log(mass) if mass > 0 else 0.0
