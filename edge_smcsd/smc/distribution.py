"""Kernels over the whole vocabulary: from logits to probabilities, and draws. Nothing here sorts it."""

import numpy as np

from .jit import DOUBLES, FLOAT, INT, INTS, SINGLES, TOKENS, jit

_BLOCK = 256
_BUCKET_SHIFT = 20  # keeps a float32's exponent and three bits: eight buckets to a factor of two
_BUCKETS = 2 ** (31 - _BUCKET_SHIFT)
_NO_MASS_LIMIT = 2.0


@jit((SINGLES,))
def peak(values: np.ndarray) -> float:
    """The maximum. Compared as integers, because a float maximum does not vectorise."""
    bits = values.view(np.int32)
    highest = np.int32(-(2**31))
    lowest = np.int32(2**31 - 1)
    for i in range(len(bits)):
        highest = max(highest, bits[i])
        lowest = min(lowest, bits[i])
    # Negative floats are in reverse order.
    return np.array([highest if highest >= 0 else lowest], np.int32).view(np.float32)[0]


@jit((SINGLES, FLOAT))
def softmax(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Probabilities as float32. Those under 2^-100 of the largest are 0, and temperature 0 picks the first maximum."""
    top = np.float32(peak(logits))
    if temperature == 0:
        probs = np.zeros(len(logits), np.float32)
        probs[at_least(logits, float(top))[:1]] = 1
        return probs
    probs = np.empty(len(logits), np.float32)
    scale = np.float32(1 / (temperature * np.log(2)))
    total = 0.0
    for start in range(0, len(logits), _BLOCK):
        given = logits[start : start + _BLOCK]
        out = probs[start : start + _BLOCK]
        subtotal = np.float32(0)
        for i in range(len(given)):
            # 2^x as 2^whole times a series, since libm's exp does not vectorise.
            x = (given[i] - top) * scale
            x = x if x > np.float32(-100) else np.float32(-127)
            whole = np.rint(x)
            r = (x - whole) * np.float32(0.6931471805599453)
            series = np.float32(1 / 120) + r * np.float32(1 / 720)
            series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series)
            series = np.float32(1) + r * (np.float32(1) + r * (np.float32(1 / 2) + r * series))
            exponent_bits = np.int32((np.int32(whole) + np.int32(127)) << np.int32(23))
            out[i] = series * exponent_bits.view(np.float32)
            subtotal += out[i]
        total += float(subtotal)
    probs *= np.float32(1 / total)
    return probs


@jit((SINGLES, FLOAT))
def at_least(values: np.ndarray, floor: float) -> np.ndarray:
    """The indices of the values that reach `floor`; fast when they are few."""
    found = np.empty(len(values), np.int32)
    count = 0
    limit = np.float32(floor)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        hits = np.int32(0)  # counting vectorises, and collecting does not
        for i in range(len(block)):
            hits = np.int32(hits + np.int32(block[i] >= limit))
        if hits:
            for i in range(len(block)):
                if block[i] >= limit:
                    found[count] = start + i
                    count += 1
    return found[:count].copy()


@jit()
def total(probs: np.ndarray) -> float:
    result = 0.0
    for i in range(len(probs)):
        result += probs[i]
    return result


@jit()
def _likeliest(probs: np.ndarray, among: np.ndarray, count: int, mass: float) -> np.ndarray:
    """The fewest likeliest tokens that reach `count` or `mass`. A histogram leaves one bucket to sort."""
    buckets = probs[among].view(np.int32) >> _BUCKET_SHIFT
    counts = np.zeros(_BUCKETS, np.int64)
    masses = np.zeros(_BUCKETS)
    for i in range(len(among)):
        counts[buckets[i]] += 1
        masses[buckets[i]] += probs[among[i]]
    edge = _BUCKETS - 1  # the bucket in which a limit is reached
    while edge > 0 and counts[edge] < count and masses[edge] < mass:
        count -= counts[edge]
        mass -= masses[edge]
        edge -= 1
    kept = buckets > edge
    undecided = np.flatnonzero(buckets == edge)
    for i in undecided[np.argsort(-probs[among[undecided]], kind="mergesort")]:
        if count > 0 and mass > 0:
            kept[i] = True
            count -= 1
            mass -= probs[among[i]]
    return among[kept]


@jit((SINGLES, INT, FLOAT, FLOAT))
def truncate(probs: np.ndarray, top_k: int, top_p: float, min_p: float) -> None:
    """Apply top-k, then top-p to what is left, then min-p, in place."""
    top = peak(probs)
    size = len(probs)
    if 0 < top_k < size:
        floor = top * 1e-3
        kept = at_least(probs, floor)
        while len(kept) < top_k and floor > 1e-37:
            floor *= 1e-3
            kept = at_least(probs, floor)
        kept = _likeliest(probs, kept, top_k, _NO_MASS_LIMIT)
        mass = total(probs[kept])
    else:
        # All the tokens under this floor together weigh less than what top-p drops.
        floor = (1 - top_p) / size * 0.5 if top_p < 1 else top * min_p
        kept = at_least(probs, floor)
        mass = 1.0
    if top_p < 1:
        kept = _likeliest(probs, kept, size, max(top_p * mass, 1e-30))
    kept = kept[probs[kept] >= np.float32(top * min_p)]
    values = probs[kept]
    probs[:] = 0
    probs[kept] = values / total(values)


@jit((SINGLES, FLOAT), (DOUBLES, FLOAT))
def draw(weights: np.ndarray, uniform: float) -> int:
    """An index in proportion to `weights`. Rounding never yields one of weight 0."""
    sums = np.empty((len(weights) + _BLOCK - 1) // _BLOCK)
    for block in range(len(sums)):
        sums[block] = total(weights[block * _BLOCK : (block + 1) * _BLOCK])
    block, left = _locate(sums, uniform * sums.sum())
    start = block * _BLOCK
    offset, _ = _locate(weights[start : start + _BLOCK], left)
    return start + offset


@jit()
def _locate(weights: np.ndarray, left: float) -> tuple[int, float]:
    """The index at which the running sum passes `left`, and how far into its weight that is."""
    last = 0
    for i in range(len(weights)):
        if weights[i] > 0:
            if left < weights[i]:
                return i, left
            last = i
            left -= weights[i]
    return last, weights[last]


@jit((SINGLES, TOKENS, DOUBLES, FLOAT, FLOAT))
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
    place, _ = _locate(weights, min(point, listed))
    return int(tokens[place])


@jit((SINGLES, TOKENS))
def mass_outside(probs: np.ndarray, tokens: np.ndarray) -> float:
    outside = 1 - total(probs[tokens])
    if outside > 1e-4:
        return outside
    # The subtraction has lost its digits, and an exact zero matters.
    others = probs.copy()
    others[tokens] = 0
    return total(others)


@jit((SINGLES, FLOAT, FLOAT))
def propose(logits: np.ndarray, temperature: float, span: float) -> tuple[np.ndarray, np.ndarray]:
    """The tokens within `span` nats of the likeliest, and their probabilities."""
    tokens = at_least(logits, max(peak(logits) - span * temperature, -3e38))
    probs = softmax(logits[tokens], temperature).astype(np.float64)
    return tokens, probs / probs.sum()


@jit((SINGLES, INTS, INTS, FLOAT, FLOAT, FLOAT))
def penalise(
    logits: np.ndarray, recent: np.ndarray, own: np.ndarray, repeat: float, presence: float, frequency: float
) -> None:
    """The repeat penalty looks at `recent` tokens, the other two at the reply's `own`."""
    repeated = np.zeros(len(logits), np.bool_)
    for token in recent:
        if token < len(logits) and not repeated[token]:
            repeated[token] = True
            logits[token] *= 1 / repeat if logits[token] > 0 else repeat
    present = np.zeros(len(logits), np.bool_)
    for token in own:
        if token < len(logits):
            logits[token] -= frequency + (0 if present[token] else presence)
            present[token] = True


def entropy(probs: np.ndarray) -> float:
    likely = probs[at_least(probs, 1e-12)].astype(np.float64)
    return float(-(likely * np.log(likely)).sum())
