"""Top-k, top-p and min-p. Nothing here sorts the vocabulary."""

import math

import numpy as np

from . import scan
from .distribution import Listed, Softmax
from .jit import DOUBLES, FLOAT, INT, jit

_BUCKET_SHIFT = 20  # keeps a float32's exponent and three bits: eight buckets to a factor of two
_BUCKETS = 2 ** (31 - _BUCKET_SHIFT)


@jit((DOUBLES, INT, FLOAT))
def _heaviest(weights: np.ndarray, count: int, mass: float) -> np.ndarray:
    """A mask of the fewest heaviest that reach `count` or `mass`. A histogram leaves one bucket to sort."""
    buckets = weights.astype(np.float32).view(np.int32) >> _BUCKET_SHIFT
    counts = np.zeros(_BUCKETS, np.int64)
    masses = np.zeros(_BUCKETS)
    for i in range(len(weights)):
        counts[buckets[i]] += 1
        masses[buckets[i]] += weights[i]
    edge = _BUCKETS - 1  # the bucket in which a limit is reached
    while edge > 0 and counts[edge] < count and masses[edge] < mass:
        count -= counts[edge]
        mass -= masses[edge]
        edge -= 1
    kept = buckets > edge
    undecided = np.flatnonzero(buckets == edge)
    for i in undecided[np.argsort(-weights[undecided], kind="mergesort")]:
        if count > 0 and mass > 0:
            kept[i] = True
            count -= 1
            mass -= weights[i]
    return kept


def _holding_top(logits: np.ndarray, peaks: np.ndarray, count: int) -> np.ndarray:
    """Some tokens, among which are the `count` likeliest: the peaks of that many blocks are that many tokens."""
    floor = float(np.partition(peaks, -count)[-count]) if count <= len(peaks) else -math.inf
    return scan.at_least(logits, peaks, floor)


def truncated(logits: np.ndarray, temperature: float, top_k: int, top_p: float, min_p: float) -> Listed | None:
    """What top-k, then top-p and then min-p leave; None if no logit is a number. The likeliest token has weight 1."""
    whole = Softmax(logits, temperature) if top_p < 1 and top_k == 0 else None
    peaks = whole.peaks if whole else scan.block_peaks(logits)
    top = scan.peak(peaks)
    if not math.isfinite(top):
        return None
    if top_k:
        tokens = _holding_top(logits, peaks, top_k)
    else:
        # All the tokens under top-p's floor together weigh less than what it drops.
        floor = max(min_p, (1 - top_p) / len(logits)) / 2
        tokens = scan.at_least(logits, peaks, top + temperature * math.log(floor))
    weights = scan.weights_at(logits, tokens, top, temperature)
    if top_k:
        weights *= _heaviest(weights, top_k, math.inf)
    if top_p < 1:
        total = whole.total if whole else weights.sum()
        weights *= _heaviest(weights, len(weights), max(top_p * total, 1e-30))
    kept = weights >= max(min_p, 2.0**scan.LEAST_EXPONENT)
    return Listed(logits, peaks, tokens[kept], weights[kept] / weights[kept].sum())
