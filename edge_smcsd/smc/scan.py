"""Kernels over the whole vocabulary. One pass sums each block of it up; later questions open only a block or two."""

import numpy as np

from .jit import DOUBLES, FLOAT, INT, INTS, SINGLES, TOKENS, jit

BLOCK = 256  # tokens
LEAST_EXPONENT = -100  # a token under 2 to this power of the likeliest has probability 0
LOWEST_LOGIT = -3e38  # only a forbidden token's is lower
SURE_REMAINDER = 1e-4  # under this, 1 − Σ p has lost its digits


@jit()
def _highest_bits(values: np.ndarray) -> np.int32:
    """The maximum's. They are compared as integers, because a float maximum does not vectorise."""
    bits = values.view(np.int32)
    highest = np.int32(-(2**31))
    lowest = np.int32(2**31 - 1)
    for i in range(len(bits)):
        highest = max(highest, bits[i])
        lowest = min(lowest, bits[i])
    return highest if highest >= 0 else lowest  # negative floats are in reverse order


@jit((SINGLES,))
def peak(values: np.ndarray) -> float:
    return np.int32(_highest_bits(values)).view(np.float32)  # type: ignore[return-value]


@jit((SINGLES,))
def block_peaks(logits: np.ndarray) -> np.ndarray:
    peaks = np.empty((len(logits) + BLOCK - 1) // BLOCK, np.float32)
    for block in range(len(peaks)):
        peaks[block] = peak(logits[block * BLOCK : (block + 1) * BLOCK])
    return peaks


@jit()
def exponentials(logits: np.ndarray, top: float, temperature: float, out: np.ndarray) -> float:
    """Write exp((logit − top) / temperature), and give the sum of that. Rounding adds up beyond a few blocks."""
    scale = np.float32(1 / (temperature * np.log(2)))
    summed = np.float32(0)
    for i in range(len(logits)):
        # 2^x as 2^whole times a series, since libm's exp does not vectorise.
        x = (logits[i] - np.float32(top)) * scale
        x = x if x > np.float32(LEAST_EXPONENT) else np.float32(-127)
        whole = np.rint(x)
        r = (x - whole) * np.float32(0.6931471805599453)
        series = np.float32(1 / 120) + r * np.float32(1 / 720)
        series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series)
        series = np.float32(1) + r * (np.float32(1) + r * (np.float32(1 / 2) + r * series))
        exponent_bits = np.int32((np.int32(whole) + np.int32(127)) << np.int32(23))
        out[i] = series * exponent_bits.view(np.float32)
        summed += out[i]
    return float(summed)


@jit((SINGLES, FLOAT))
def block_masses(logits: np.ndarray, temperature: float) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Each block's peak and its Σ exp((logit − top) / temperature); then the top logit, and the sum over all."""
    peaks = np.empty((len(logits) + BLOCK - 1) // BLOCK, np.float32)
    masses = np.zeros(len(peaks))
    scratch = np.empty(BLOCK, np.float32)
    for block in range(len(peaks)):
        values = logits[block * BLOCK : (block + 1) * BLOCK]
        peaks[block] = peak(values)
        # Against its own peak, since the top is not known yet, and a second pass would wait for memory again.
        if peaks[block] > LOWEST_LOGIT:
            masses[block] = exponentials(values, peaks[block], temperature, scratch)
    top = peak(peaks)
    factors = np.empty(len(peaks), np.float32)
    exponentials(peaks, top, temperature, factors)
    for block in range(len(peaks)):
        masses[block] *= factors[block]
    return peaks, masses, top, masses.sum()


@jit((SINGLES, SINGLES, FLOAT))
def at_least(logits: np.ndarray, peaks: np.ndarray, floor: float) -> np.ndarray:
    """The tokens whose logits reach `floor`, in order. A forbidden one never does."""
    limit = np.float32(max(floor, LOWEST_LOGIT))
    blocks = [block for block in range(len(peaks)) if peaks[block] >= limit]
    found = np.empty(len(blocks) * BLOCK, np.int32)
    count = 0
    for block in blocks:
        for token in range(block * BLOCK, min(len(logits), (block + 1) * BLOCK)):
            if logits[token] >= limit:
                found[count] = token
                count += 1
    return found[:count].copy()


@jit((SINGLES, TOKENS, FLOAT, FLOAT))
def weights_at(logits: np.ndarray, tokens: np.ndarray, top: float, temperature: float) -> np.ndarray:
    """exp((logit − top) / temperature) of these tokens."""
    weights = np.empty(len(tokens), np.float32)
    exponentials(logits[tokens], top, temperature, weights)
    return weights.astype(np.float64)


@jit((SINGLES, INT, TOKENS, FLOAT, FLOAT))
def block_without(logits: np.ndarray, block: int, tokens: np.ndarray, top: float, temperature: float) -> np.ndarray:
    """The weights of a block's tokens, with 0 for those that are listed."""
    values = logits[block * BLOCK : (block + 1) * BLOCK]
    weights = np.empty(len(values), np.float32)
    exponentials(values, top, temperature, weights)
    for token in tokens:
        if token // BLOCK == block:
            weights[token % BLOCK] = 0
    return weights.astype(np.float64)


@jit((SINGLES, DOUBLES, TOKENS, FLOAT, FLOAT))
def masses_without(
    logits: np.ndarray, masses: np.ndarray, tokens: np.ndarray, top: float, temperature: float
) -> np.ndarray:
    """The blocks that hold these tokens are summed again, since an exact zero matters."""
    left = masses.copy()
    row_of_block = np.full(len(masses), -1)
    opened = np.zeros((min(len(tokens), len(masses)), BLOCK), np.float32)
    rows = 0
    for token in tokens:
        block = token // BLOCK
        if row_of_block[block] < 0:
            row_of_block[block] = rows
            exponentials(logits[block * BLOCK : (block + 1) * BLOCK], top, temperature, opened[rows])
            rows += 1
        opened[row_of_block[block], token % BLOCK] = 0
    for block, row in enumerate(row_of_block):
        if row >= 0:
            left[block] = opened[row].sum()
    return left


@jit((SINGLES, DOUBLES, TOKENS, FLOAT, FLOAT))
def split(
    logits: np.ndarray, masses: np.ndarray, tokens: np.ndarray, top: float, temperature: float
) -> tuple[np.ndarray, float]:
    """The probabilities of these tokens, and that of all others together."""
    total = masses.sum()
    listed = weights_at(logits, tokens, top, temperature) / total
    outside = 1 - listed.sum()
    if outside < SURE_REMAINDER:
        outside = masses_without(logits, masses, tokens, top, temperature).sum() / total
    return listed, outside


@jit((SINGLES, SINGLES, FLOAT, FLOAT))
def near_peak(logits: np.ndarray, peaks: np.ndarray, temperature: float, span: float) -> tuple[np.ndarray, np.ndarray]:
    """The tokens within `span` nats of the likeliest, and their shares. There are none if its logit is not finite."""
    top = peak(peaks)
    if not np.isfinite(top):
        return np.empty(0, np.int32), np.empty(0)
    if temperature == 0:
        return at_least(logits, peaks, top)[:1], np.ones(1)
    tokens = at_least(logits, peaks, top - span * temperature)
    weights = weights_at(logits, tokens, top, temperature)
    return tokens, weights / weights.sum()


@jit((SINGLES, FLOAT, FLOAT))
def likeliest(logits: np.ndarray, temperature: float, span: float) -> tuple[np.ndarray, np.ndarray]:
    """`near_peak`, for a row that has not been scanned."""
    return near_peak(logits, block_peaks(logits), temperature, span)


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
