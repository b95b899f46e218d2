"""The guard L, which decides how far a proposed token may be trusted. docs/algorithm.md derives it.

Vectors span the S tokens of q. Outside them every distribution here is a multiple of p, so one number, its mass
there, stands for the rest of the vocabulary.
"""

from typing import NamedTuple

import numpy as np

from .jit import jit

ROUNDING = 1e-6  # nats: p is in float32, so a divergence under this is noise


class Verdict(NamedTuple):
    chances: np.ndarray  # (n, n): that try j accepts draw i
    residual: np.ndarray  # (S,): p_n+1, to draw from if all are refused
    residual_outside: float
    taken: np.ndarray  # (S,): π
    taken_outside: float
    error: float  # KL(π‖p)


class Owed(NamedTuple):
    weights: np.ndarray  # (S,)
    outside: float
    total: float


@jit
def judge(p: np.ndarray, p_outside: float, q: np.ndarray, draws: np.ndarray, guard: float) -> Verdict:
    """Work out the n tries at one node; `draws` index q's tokens. L = 1 gives π = p, and L = ∞ gives π = q."""
    size, tries = len(q), len(draws)
    chances = np.ones((tries, tries))
    residual, residual_outside = p.copy(), p_outside  # p_j, which is still to be matched at try j
    taken, taken_outside = q.copy(), 0.0
    if guard < np.inf:
        taken[:], left, accepted = 0, 1.0, np.empty(size)  # left_j: the chance that try j takes place
        for j in range(tries):
            accepted_sum, surplus = 0.0, residual_outside
            for i in range(size):
                accepted[i] = min(q[i], guard * residual[i])  # m_j: no token gets over L times its due
                accepted_sum += accepted[i]
                surplus += max(residual[i] - q[i], 0.0)  # Σ r_j
            # Σ m_j ≤ 1 − Σ r_j / L: enough is refused that the tokens which q neglects get 1/L of their due.
            scale = min(1.0, max(0.0, 1 - surplus / guard) / accepted_sum) if accepted_sum > 0 else 0.0
            for i in range(tries):
                chances[j, i] = scale * accepted[draws[i]] / q[draws[i]]  # m_j(x) / q(x)
            for i in range(size):
                taken[i] += left * scale * accepted[i]  # π = Σ_j left_j·m_j + left_n+1·p_n+1
            left *= max(0.0, 1 - scale * accepted_sum)
            if surplus > 0:
                for i in range(size):
                    residual[i] = max(residual[i] - q[i], 0.0) / surplus  # p_j+1 = r_j / Σ r_j
                residual_outside /= surplus
        taken += left * residual
        taken_outside = left * residual_outside
    error = divergence(taken, taken_outside, p, p_outside)
    return Verdict(chances, residual, residual_outside, taken, taken_outside, error if error > ROUNDING else 0.0)


@jit
def divergence(taken: np.ndarray, taken_outside: float, p: np.ndarray, p_outside: float) -> float:
    """Σ π log(π/p) with π normalised over p's support, so that it stays finite where an unguarded q leaves that."""
    result = mass = 0.0
    if taken_outside > 0 and p_outside > 0:
        result, mass = taken_outside * np.log(taken_outside / p_outside), taken_outside
    for i in range(len(taken)):
        if taken[i] > 1e-10 and p[i] > 0:
            result += taken[i] * np.log(taken[i] / p[i])
            mass += taken[i]
    return result / mass - np.log(mass) if mass > 0 else 0.0


@jit
def owed(taken: np.ndarray, taken_outside: float, q: np.ndarray, prefix: float) -> Owed:
    """max(a·π − q, 0): what the draw after a prefix that is accepted with chance a cannot supply."""
    weights = np.maximum(prefix * taken - q, 0.0)
    return Owed(weights, prefix * taken_outside, weights.sum() + prefix * taken_outside)
