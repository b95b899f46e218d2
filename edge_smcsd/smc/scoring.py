"""What the target thinks of each token of a reply."""

import math
from typing import NamedTuple

import numpy as np

from .distribution import Distribution, Softmax

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
TAIL = 0.01


class TokenScore(NamedTuple):
    token: int
    logprob: float  # by the target itself, before any sampling setting
    top: list[tuple[int, float]]  # the likeliest tokens there, with their logprobs
    excess: float  # -log p(token) - H(p), under the sampling settings
    in_tail: bool  # under 1% as likely as the likeliest token


def score_token(logits: np.ndarray, probs: Distribution, token: int, top: int) -> TokenScore:
    own = Softmax(logits, temperature=1.0)
    normaliser = own.top + math.log(own.total)  # log Σ exp(logits)
    probability = probs.of(token)

    def logprob(of: int) -> float:
        return max(LOWEST_LOGPROB, min(0.0, float(logits[of]) - normaliser))

    likeliest = np.argpartition(-logits, min(top, len(logits) - 1))[:top].tolist() if top else []
    alternatives = sorted(((other, logprob(other)) for other in likeliest), key=lambda pair: -pair[1])
    return TokenScore(
        token=token,
        logprob=logprob(token),
        top=alternatives,
        excess=-math.log(max(probability, 1e-30)) - probs.entropy(),
        in_tail=probability < TAIL * probs.peak,
    )
