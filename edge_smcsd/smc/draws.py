"""Kernels that draw from a list of weights. Rounding never yields an index of weight 0."""

import numpy as np

from .jit import DOUBLES, FLOAT, INT, jit

OUTSIDE = -1


@jit()
def _locate(weights: np.ndarray, left: float) -> int:
    """The index at which the running sum passes `left`."""
    last = 0
    for i in range(len(weights)):
        if weights[i] > 0:
            if left < weights[i]:
                return i
            last = i
            left -= weights[i]
    return last


@jit((DOUBLES, FLOAT))
def draw(weights: np.ndarray, uniform: float) -> int:
    return _locate(weights, uniform * weights.sum())


@jit((DOUBLES, FLOAT, FLOAT))
def draw_or_outside(weights: np.ndarray, outside: float, uniform: float) -> int:
    """`outside` is the weight of all that is not listed."""
    listed = weights.sum()
    point = uniform * (listed + outside)
    return _locate(weights, point) if point < listed else OUTSIDE


@jit((DOUBLES, DOUBLES))
def draw_in_turn(weights: np.ndarray, uniforms: np.ndarray) -> list[tuple[int, float]]:
    """Without replacement, while any is left: each draw's index, and its share of what the earlier ones left."""
    left = weights.copy()
    drawn = []
    for uniform in uniforms:
        mass = left.sum()
        if mass <= 0:
            break
        index = _locate(left, uniform * mass)
        drawn.append((index, left[index] / mass))
        left[index] = 0
    return drawn


@jit((DOUBLES, INT))
def heaviest_in_turn(weights: np.ndarray, count: int) -> list[tuple[int, float]]:
    """The same, but by choice and not by chance."""
    left = weights.copy()
    chosen = []
    for _ in range(count):
        mass = left.sum()
        if mass <= 0:
            break
        index = int(left.argmax())
        chosen.append((index, left[index] / mass))
        left[index] = 0
    return chosen
