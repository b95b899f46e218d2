"""A proposer's acceptance rate, learnt during a reply."""

import math

PRIOR_MEAN = 0.72
FITTED_MEAN = 0.55  # about that of prose, the hardest text in the fit of `later_odds`
SCALE_STEP, MEAN_STEP, FORGETTING = 0.08, 0.04, 0.0015


def odds_of(probability: float) -> float:
    clipped = min(max(probability, 1e-4), 1 - 1e-4)
    return clipped / (1 - clipped)


def later_odds(rank: int, share: float = 0.6) -> float:
    """Of a draw's being accepted once `rank` others are refused, by its share of the rest of q. Fitted on SmolLM2."""
    return float(0.4 * rank**-0.6 * odds_of(share) ** 0.25)


def typical_later_odds(rank: int, acceptance: float) -> float:
    """Before any draw is seen. A draft whose first draws miss has no better second ones."""
    return later_odds(rank) * min(1.0, odds_of(acceptance) / odds_of(FITTED_MEAN))


class Acceptance:
    def __init__(self, evidence: float) -> None:
        """`evidence` is how many draws the priors are worth. Until many more are seen, the steps are longer."""
        self._draws, self._prior = evidence, evidence / 4
        self._information = self._hits = 0.0
        self.mean = PRIOR_MEAN  # of a node's first draw
        self.scale = 1.0  # corrects the odds that the proposer states

    def correct(self, predicted: float, outcome: float) -> None:
        """A step of logistic regression, on the intercept alone: Newton's, until that would be too short to keep up."""
        # At the best scale Σ p is the hits, so Σ p(1 - p) beyond them is left over from odds that were too high.
        information = self._prior + min(self._information, self._hits)
        self.scale *= math.exp(max(SCALE_STEP, 1 / information) * (outcome - predicted))
        self._hits += outcome
        self._information += predicted * (1 - predicted)

    def observe(self, predicted: float, accepted: bool) -> None:
        self.correct(predicted, accepted)
        self._draws += 1
        self.mean += max(MEAN_STEP, 1 / self._draws) * (accepted - self.mean)

    def forget_a_little(self) -> None:
        """Hope returns slowly, until an idle draft is worth another probe."""
        self.mean += FORGETTING * (PRIOR_MEAN - self.mean)
        self.scale **= 1 - FORGETTING
