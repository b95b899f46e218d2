"""Compile or load every numba kernel, so that no reply pays for it."""

import functools

import numpy as np

from ..proposers import recycling, suffix_store
from ..smc import distribution, guard, verify, weights


@functools.cache
def warm_up() -> None:
    logits, counts = np.zeros(4, np.float32), np.zeros(1, np.int64)
    distribution.penalise(logits, counts, counts, 1.0, 0.0, 0.0)
    tokens, draft = distribution.propose(logits, 1.0, 1.0)
    probs = distribution.softmax(logits, 1.0)
    distribution.truncate(probs, 0, 1.0, 0.0)
    distribution.peak(logits), distribution.entropy(probs), distribution.draw(probs, 0.5), distribution.draw(draft, 0.5)
    distribution.draw_reshaped(probs, tokens, draft, distribution.mass_outside(probs, tokens), 0.5)
    guard.judge(draft, 0.0, draft, 0.0, 1.0), verify.support(tokens, draft, counts)
    verify.tries(draft, 0.0, draft, counts, 0, 1, 1.0)
    weights.effective_size(draft), weights.log_mean(draft), weights.systematic(draft, 1, 0.5)
    suffix_store.continuations(tokens, tokens)
    recycling.remember(table := recycling.empty_table(), 0, 0, tokens, draft), recycling.recall(table, 0, 0)
