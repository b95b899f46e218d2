"""Kernels over the whole vocabulary: from logits to probabilities, and draws. Nothing here sorts it."""

import numpy as np

from .jit import jit

_BLOCK = 256
_BUCKET_SHIFT = 20  # keeps a float32's exponent and three bits: eight buckets to a factor of two


@jit
def peak(values: np.ndarray) -> float:
    """The maximum. Compared as integers, because a float maximum does not vectorise."""
    bits = values.view(np.int32)
    highest, lowest = np.int32(-(2**31)), np.int32(2**31 - 1)
    for i in range(len(bits)):
        highest, lowest = max(highest, bits[i]), min(lowest, bits[i])
    # Negative floats are in reverse order.
    return np.array([highest if highest >= 0 else lowest], np.int32).view(np.float32)[0]


@jit
def softmax(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Probabilities as float32. Those under 2^-100 of the largest are 0, and temperature 0 picks the first maximum."""
    top = np.float32(peak(logits))
    if temperature == 0:
        probs = np.zeros(len(logits), np.float32)
        probs[at_least(logits, float(top))[:1]] = 1
        return probs
    probs, scale, total = np.empty(len(logits), np.float32), np.float32(1 / (temperature * np.log(2))), 0.0
    for start in range(0, len(logits), _BLOCK):
        given, out, subtotal = logits[start : start + _BLOCK], probs[start : start + _BLOCK], np.float32(0)
        for i in range(len(given)):
            # 2^x as 2^whole times a series, since libm's exp does not vectorise.
            x = (given[i] - top) * scale
            x = x if x > np.float32(-100) else np.float32(-127)
            whole = np.rint(x)
            r = (x - whole) * np.float32(0.6931471805599453)
            series = np.float32(1 / 120) + r * np.float32(1 / 720)
            series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series)
            series = np.float32(1) + r * (np.float32(1) + r * (np.float32(1 / 2) + r * series))
            out[i] = series * np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)).view(np.float32)
            subtotal += out[i]
        total += float(subtotal)
    probs *= np.float32(1 / total)
    return probs


@jit
def at_least(values: np.ndarray, floor: float) -> np.ndarray:
    """The indices of the values that reach `floor`; fast when they are few."""
    found, count, limit = np.empty(len(values), np.int32), 0, np.float32(floor)
    for start in range(0, len(values), _BLOCK):
        block, hits = values[start : start + _BLOCK], np.int32(0)
        for i in range(len(block)):
            hits = np.int32(hits + np.int32(block[i] >= limit))
        if hits:
            for i in range(len(block)):
                if block[i] >= limit:
                    found[count] = start + i
                    count += 1
    return found[:count].copy()


@jit
def total(probs: np.ndarray) -> float:
    result = 0.0
    for i in range(len(probs)):
        result += probs[i]
    return result


@jit
def _likeliest(probs: np.ndarray, among: np.ndarray, count: int, mass: float) -> np.ndarray:
    """The fewest likeliest tokens that reach `count` or `mass`. A histogram leaves one bucket to sort."""
    buckets = probs[among].view(np.int32) >> _BUCKET_SHIFT
    counts, masses = np.zeros(2048, np.int64), np.zeros(2048)
    for i in range(len(among)):
        counts[buckets[i]] += 1
        masses[buckets[i]] += probs[among[i]]
    edge = 2047
    while edge > 0 and counts[edge] < count and masses[edge] < mass:
        count, mass, edge = count - counts[edge], mass - masses[edge], edge - 1
    kept, undecided = buckets > edge, np.flatnonzero(buckets == edge)
    for i in undecided[np.argsort(-probs[among[undecided]], kind="mergesort")]:
        if count > 0 and mass > 0:
            kept[i] = True
            count, mass = count - 1, mass - probs[among[i]]
    return among[kept]


@jit
def truncate(probs: np.ndarray, top_k: int, top_p: float, min_p: float) -> None:
    """Apply top-k, then top-p to what is left, then min-p, in place."""
    top, size = peak(probs), len(probs)
    if 0 < top_k < size:
        floor = top * 1e-3
        kept = at_least(probs, floor)
        while len(kept) < top_k and floor > 1e-37:
            floor *= 1e-3
            kept = at_least(probs, floor)
        kept = _likeliest(probs, kept, top_k, 2.0)
        mass = total(probs[kept])
    else:
        # All the tokens under this floor together weigh less than what top-p drops.
        kept, mass = at_least(probs, (1 - top_p) / size * 0.5 if top_p < 1 else top * min_p), 1.0
    if top_p < 1:
        kept = _likeliest(probs, kept, size, max(top_p * mass, 1e-30))
    kept = kept[probs[kept] >= np.float32(top * min_p)]
    values = probs[kept]
    probs[:] = 0
    probs[kept] = values / total(values)


@jit
def draw(weights: np.ndarray, uniform: float) -> int:
    """An index in proportion to `weights`. Rounding never yields one of weight 0."""
    sums = np.empty((len(weights) + _BLOCK - 1) // _BLOCK)
    for block in range(len(sums)):
        sums[block] = total(weights[block * _BLOCK : (block + 1) * _BLOCK])
    block, left = _locate(sums, uniform * sums.sum())
    return block * _BLOCK + _locate(weights[block * _BLOCK : (block + 1) * _BLOCK], left)[0]


@jit
def _locate(weights: np.ndarray, left: float) -> tuple[int, float]:
    last = 0
    for i in range(len(weights)):
        if weights[i] > 0:
            if left < weights[i]:
                return i, left
            last, left = i, left - weights[i]
    return last, weights[last]


@jit
def draw_reshaped(probs: np.ndarray, tokens: np.ndarray, weights: np.ndarray, elsewhere: float, uniform: float) -> int:
    """Draw with `weights` on `tokens`, and `elsewhere` on all the others, shared among them as in `probs`."""
    listed = total(weights)
    point = uniform * (listed + elsewhere)
    if point >= listed:
        others = probs.copy()
        others[tokens] = 0
        if peak(others) > 0:
            return draw(others, (point - listed) / elsewhere)
        if listed <= 0:
            return draw(probs, uniform)
    return int(tokens[_locate(weights, min(point, listed))[0]])


@jit
def mass_outside(probs: np.ndarray, tokens: np.ndarray) -> float:
    outside = 1 - total(probs[tokens])
    if outside > 1e-4:
        return outside
    # The subtraction has lost its digits, and an exact zero matters.
    others = probs.copy()
    others[tokens] = 0
    return total(others)


@jit
def propose(logits: np.ndarray, temperature: float, span: float) -> tuple[np.ndarray, np.ndarray]:
    """The tokens within `span` nats of the likeliest, and their probabilities."""
    tokens = at_least(logits, max(peak(logits) - span * temperature, -3e38))
    probs = softmax(logits[tokens], temperature).astype(np.float64)
    return tokens, probs / probs.sum()


@jit
def penalise(
    logits: np.ndarray, recent: np.ndarray, own: np.ndarray, repeat: float, presence: float, frequency: float
) -> None:
    """The repeat penalty looks at `recent` tokens, the other two at the reply's `own`."""
    seen = np.zeros(len(logits), np.uint8)
    for token in recent:
        if token < len(logits) and not seen[token]:
            seen[token] = 1
            logits[token] *= 1 / repeat if logits[token] > 0 else repeat
    for token in own:
        if token < len(logits):
            logits[token] -= frequency + (presence if seen[token] < 2 else 0)
            seen[token] = 2


def entropy(probs: np.ndarray) -> float:
    likely = probs[at_least(probs, 1e-12)].astype(np.float64)
    return float(-(likely * np.log(likely)).sum())
