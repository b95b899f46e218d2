"""How likely a drafted token is to be accepted, learnt during a reply."""

import math

# Log odds of survival: a line in the log odds of the token's own probability, or in the log of the match's length.
# Fitted on SmolLM2; a reply's own draws then move each line up or down.
DRAFT_LINE = (0.2, 0.42)
CONTEXT_LINE = (-1.25, 1.35)
PRIOR_MEAN = 0.75
LEARNING_RATE = 0.2


def with_draws(survival: float, draws: float) -> float:
    """The chance that any of several draws is accepted. They are often equal, so it rises slowly."""
    return 1 - (1 - survival) ** draws**0.15


def _sigmoid(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))


class Survival:
    def __init__(self) -> None:
        self.mean = PRIOR_MEAN  # of the draft's tokens
        self._draft_offset = self._context_offset = 0.0

    def of_draft(self, probability: float) -> float:
        probability = min(max(probability, 1e-3), 1 - 1e-3)
        return _sigmoid(DRAFT_LINE[0] + self._draft_offset + DRAFT_LINE[1] * math.log(probability / (1 - probability)))

    def of_context(self, matched: int) -> float:
        return _sigmoid(CONTEXT_LINE[0] + self._context_offset + CONTEXT_LINE[1] * math.log(matched))

    def observe(self, from_context: bool, predicted: float, chance: float, weight: float) -> None:
        step = LEARNING_RATE * weight * (chance - predicted)
        if from_context:
            self._context_offset += step
        else:
            self._draft_offset += step
            self.mean += 0.04 * weight * (chance - self.mean)

    def forget_a_little(self) -> None:
        """Called in rounds without the draft: hope returns slowly, until it is worth another probe."""
        self.mean += 0.001 * (PRIOR_MEAN - self.mean)
        self._draft_offset *= 0.999
        self._context_offset *= 0.999
