"""A proposer's acceptance rate, learnt during a reply. The constants are guesses that served on SmolLM2."""

import math
from collections.abc import Callable

PRIOR_MEAN = 0.75
OFFSET_STEP, MEAN_STEP, FORGETTING = 0.2, 0.04, 0.001
DISTINCT_DRAWS = 0.15  # n draws from a sharp q are often equal, and count as n^this independent ones


def with_draws(rate: float, draws: float) -> float:
    """The chance that any of several draws is accepted."""
    return 1 - (1 - rate) ** draws**DISTINCT_DRAWS


class Acceptance:
    def __init__(self, log_odds: Callable[[float], float]) -> None:
        self.mean, self._log_odds, self._offset = PRIOR_MEAN, log_odds, 0.0

    def of(self, confidence: float) -> float:
        return 1 / (1 + math.exp(-self._log_odds(confidence) - self._offset))

    def observe(self, predicted: float, chance: float, weight: float) -> None:
        """A gradient step of logistic regression, on the intercept alone."""
        self._offset += OFFSET_STEP * weight * (chance - predicted)
        self.mean += MEAN_STEP * weight * (chance - self.mean)

    def forget_a_little(self) -> None:
        """Called in rounds without a draft: hope returns slowly, until it is worth another probe."""
        self.mean += FORGETTING * (PRIOR_MEAN - self.mean)
        self._offset *= 1 - FORGETTING
