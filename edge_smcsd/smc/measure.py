"""Measure a model's cost table."""

import time

from .costs import Costs
from .protocol import Model, Row

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)
GPU_SIZES = (*SIZES, 64, 128)
CONTEXT = 384
ATTENTION_ROWS = 8


def _seconds(model: Model, sequence: int, start: int, rows: int, logits: bool = True) -> float:
    batch = [Row(0, start + i, [sequence], logits) for i in range(rows)]
    started = time.perf_counter()
    model.run(batch)
    return time.perf_counter() - started


def measure(model: Model, seconds: float, steady: bool) -> Costs:
    """Takes about `seconds`, or two passes over the sizes if that is longer. The model's cache must be empty.

    Noise only ever adds time, so each figure is the least of its tries, which are spread over the whole run.
    """

    def timed(sequence: int, start: int, rows: int) -> float:
        # A GPU records its graph on the second pass of a shape.
        tries = []
        for _ in range(3 if steady else 1):
            tries.append(_seconds(model, sequence, start, rows))
            model.trim(sequence, start)
        return min(tries)

    deadline = time.perf_counter() + seconds
    context = min(CONTEXT, model.cells // 2)
    reading = [_seconds(model, 1, start, context // 3, logits=False) for start in range(0, context - 2, context // 3)]
    context = context // 3 * len(reading)
    best = dict.fromkeys(
        (size for size in (GPU_SIZES if steady else SIZES) if context + size <= model.cells), float("inf")
    )
    deep, passes = dict.fromkeys((1, ATTENTION_ROWS), float("inf")), 0
    while passes < 2 or (passes < 9 and time.perf_counter() < deadline):
        for size in best:
            best[size] = min(best[size], timed(0, 0, size))
            if size in (ATTENTION_ROWS - 1, ATTENTION_ROWS):
                for rows in deep:
                    deep[rows] = min(deep[rows], timed(1, context, rows))
        passes += 1
    model.trim(1, 0)
    one, several = (max(0.0, deep[rows] - best[rows]) / context for rows in deep)
    # Capped, because noise that made further rows look free would buy deep tries in long contexts.
    fetch = max(0.0, min((ATTENTION_ROWS * one - several) / (ATTENTION_ROWS - 1), several / 2))
    attention = (several - fetch) / ATTENTION_ROWS
    return Costs(tuple(best), tuple(best.values()), attention, min(reading) * len(reading) / context, fetch)
