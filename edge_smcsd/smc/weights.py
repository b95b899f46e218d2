"""Kernels over the particles' log weights."""

import numpy as np

from .jit import DOUBLES, FLOAT, INT, jit


@jit((DOUBLES,))
def normalised(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


@jit((DOUBLES,))
def log_mean(log_weights: np.ndarray) -> float:
    top = log_weights.max()
    return top + np.log(np.exp(log_weights - top).mean())


@jit((DOUBLES,))
def effective_size(log_weights: np.ndarray) -> float:
    return 1 / (normalised(log_weights) ** 2).sum()


@jit((DOUBLES, INT, FLOAT))
def systematic(log_weights: np.ndarray, count: int, uniform: float) -> np.ndarray:
    """The ancestors of `count` new particles, in order. One of weight 0 is never among them."""
    weights = normalised(log_weights)
    last = np.flatnonzero(weights)[-1]
    ancestors = np.empty(count, np.int64)
    ancestor = 0
    covered = weights[0]  # the weight of the particles up to `ancestor`
    for i in range(count):
        while ancestor < last and covered <= (i + uniform) / count:
            ancestor += 1
            covered += weights[ancestor]
        ancestors[i] = ancestor
    return ancestors
