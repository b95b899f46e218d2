"""What a simulated run is compared with. Neither baseline pays anything for its host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...api.llm import LLM, reread
from ...api.reply import Reply
from ...planning.costs import Profile
from ...smc.distribution import Distribution

DEPTHS = range(1, 17)


class Ordinary(NamedTuple):
    """Speculation on one chain (arXiv 2211.17192), at its best fixed depth."""

    depth: int
    tokens_per_round: float
    tokens_per_second: float


def _probability(logits: np.ndarray, probs: Distribution, token: int) -> float:
    return probs.of(token) if token < len(probs.logits) else 0.0


def acceptances(llm: LLM, reply: Reply) -> list[float]:
    """For each token x of the target's own, the chance that a draft would have supplied it: min(1, q(x) / p(x))."""
    by_target = reread(llm, reply, _probability)
    by_draft = reread(llm, reply, _probability, by_draft=True)
    return [min(1.0, q / p) if p else 1.0 for p, q in zip(by_target, by_draft)]


def expected_rounds(accepted: Sequence[float], depth: int) -> float:
    """To write a text whose tokens are accepted with these chances. A round ends at a refusal, or with a bonus."""
    by_run = np.zeros(depth + 1)  # the chance that so many drafted tokens of the open round precede the next token
    by_run[0] = 1
    rounds = 0.0
    for chance in accepted:
        rounds += by_run[0]
        by_run[1:] = chance * by_run[:-1]
        by_run[0] = 1 - by_run[1:].sum()
    return float(rounds)


def ordinary(texts: Sequence[Sequence[float]], profile: Profile, context: int) -> Ordinary:
    """From the `acceptances` of plain replies, so all depths meet the same text."""
    assert profile.draft
    tokens = sum(map(len, texts))
    step = profile.draft.unpadded(1, context)
    tried = []
    for depth in DEPTHS:
        tokens_per_round = tokens / sum(expected_rounds(text, depth) for text in texts)
        seconds = depth * step + profile.target.unpadded(depth + 1, context)
        tried.append(Ordinary(depth, tokens_per_round, tokens_per_second=tokens_per_round / seconds))
    return max(tried, key=lambda one: one.tokens_per_second)
