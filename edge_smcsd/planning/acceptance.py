"""A proposer's acceptance rate, learnt during a reply."""

import functools
import math

PRIOR_MEAN = 0.72
FITTED_MEAN = 0.55  # about that of prose, the hardest text in the fit of `later_odds`
# The shortest steps, which let an estimate follow a text that changes.
SCALE_STEP = 0.08
MEAN_STEP = 0.04
FORGETTING = 0.0015  # a round
MOST_INFORMATION = 0.25  # p(1 − p) of one draw
# A later draw has the odds LATER_ODDS · rank^RANK_POWER · odds(its share of q)^SHARE_POWER. fit_odds.py fits these.
LATER_ODDS = 0.4
RANK_POWER = -0.6
SHARE_POWER = 0.25
TYPICAL_SHARE = 0.6


def odds_of(probability: float) -> float:
    clipped = min(max(probability, 1e-4), 1 - 1e-4)
    return clipped / (1 - clipped)


def later_odds(rank: int, share: float) -> float:
    """Of a draw's being accepted once `rank` others are refused, by its share of the rest of q."""
    return float(LATER_ODDS * rank**RANK_POWER * odds_of(share) ** SHARE_POWER)


@functools.cache
def usual_later_odds(rank: int) -> float:
    """While its share is not known."""
    return later_odds(rank, TYPICAL_SHARE)


def typical_later_odds(rank: int, acceptance: float) -> float:
    """Before any draw is seen. A draft whose first draws miss has no better second ones."""
    return usual_later_odds(rank) * min(1.0, odds_of(acceptance) / odds_of(FITTED_MEAN))


class Acceptance:
    def __init__(self, prior_draws: float) -> None:
        """The priors are worth `prior_draws`. Until many more are seen, the steps are longer."""
        self._draws = prior_draws
        self._prior_information = prior_draws * MOST_INFORMATION
        self._information = 0.0
        self._hits = 0.0
        self.mean = PRIOR_MEAN  # of a node's first draw
        self.scale = 1.0  # corrects the odds that the proposer states

    def start_from(self, earlier: "Acceptance") -> None:
        """Another reply's estimates replace the priors. They count for no more, since this text may differ."""
        self.mean = earlier.mean
        self.scale = earlier.scale

    def correct(self, predicted: float, outcome: float) -> None:
        """A step of logistic regression, on the intercept alone: Newton's, until that would be too short to keep up."""
        # At the best scale Σ p is the hits, so Σ p(1 - p) beyond them is left over from odds that were too high.
        information = self._prior_information + min(self._information, self._hits)
        self.scale *= math.exp(max(SCALE_STEP, 1 / information) * (outcome - predicted))
        self._hits += outcome
        self._information += predicted * (1 - predicted)

    def observe(self, predicted: float, accepted: bool) -> None:
        """What became of a node's first draw."""
        outcome = float(accepted)
        self.correct(predicted, outcome)
        self._draws += 1
        self.mean += max(MEAN_STEP, 1 / self._draws) * (outcome - self.mean)

    def forget_a_little(self) -> None:
        """Hope returns slowly, until an idle draft is worth another probe."""
        self.mean += FORGETTING * (PRIOR_MEAN - self.mean)
        self.scale **= 1 - FORGETTING
