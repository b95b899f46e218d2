"""The guard, which decides how far a draft's token may be trusted. docs/algorithm.md derives it.

Vectors span the draft's support only. Outside it every law here is a multiple of the target's, so one number,
its mass there, stands for the rest of the vocabulary.
"""

import numpy as np

from .jit import jit


@jit
def judge(
    target: np.ndarray, outside: float, draft: np.ndarray, draws: np.ndarray, guard: float
) -> tuple[np.ndarray, np.ndarray, float, np.ndarray, float, float]:
    """Work out the tries at one node; `draws` index the support.

    Gives the chance that try j accepts draw i; the law to fall back on if all are refused, and its mass outside;
    the law of the token really taken, and its mass outside; and that law's divergence from the target.
    """
    size, tries = len(draft), len(draws)
    chances = np.ones((tries, tries))
    residual, residual_outside = target.copy(), outside
    law, law_outside = draft.copy(), 0.0
    if guard < np.inf:
        law[:], left, accepted = 0, 1.0, np.empty(size)
        for j in range(tries):
            accepted_sum, surplus = 0.0, residual_outside
            for i in range(size):
                accepted[i] = min(draft[i], guard * residual[i])
                accepted_sum += accepted[i]
                surplus += max(residual[i] - draft[i], 0.0)
            # Enough is refused that tokens which the draft neglects keep 1/guard of their chance.
            scale = min(1.0, max(0.0, 1 - surplus / guard) / accepted_sum) if accepted_sum > 0 else 0.0
            for i in range(tries):
                chances[j, i] = scale * accepted[draws[i]] / draft[draws[i]]
            for i in range(size):
                law[i] += left * scale * accepted[i]
            left *= max(0.0, 1 - scale * accepted_sum)
            if surplus > 0:
                for i in range(size):
                    residual[i] = max(residual[i] - draft[i], 0.0) / surplus
                residual_outside /= surplus
        law += left * residual
        law_outside = left * residual_outside
    return chances, residual, residual_outside, law, law_outside, divergence(law, law_outside, target, outside)


@jit
def divergence(law: np.ndarray, law_outside: float, target: np.ndarray, outside: float) -> float:
    """KL(law ‖ target) over the target's support, so that it stays finite where an unguarded draft leaves it."""
    result = mass = 0.0
    if law_outside > 0 and outside > 0:
        result, mass = law_outside * np.log(law_outside / outside), law_outside
    for i in range(len(law)):
        if law[i] > 1e-10 and target[i] > 0:
            result += law[i] * np.log(law[i] / target[i])
            mass += law[i]
    return max(0.0, result / mass - np.log(mass)) if mass > 0 else 0.0


@jit
def surplus_over(
    law: np.ndarray, law_outside: float, draft: np.ndarray, reach: float
) -> tuple[np.ndarray, float, float]:
    """What a chain that survives with chance `reach` still owes to `law`: on the support, outside, and in all."""
    owed = np.maximum(reach * law - draft, 0.0)
    return owed, reach * law_outside, owed.sum() + reach * law_outside
