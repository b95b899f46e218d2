"""Measure a model's cost table."""

import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from ..caches.model import Model, Recurrent, Row
from .costs import Costs

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)
GPU_SIZES = (*SIZES, 64, 128)
PROMPT_ROWS = 128
CONTEXT = 2048  # enough to stand out from the noise, and to outgrow the CPU's caches
ATTENTION_ROWS = 8
MOST_SHARED = 0.75  # of what a context costs ATTENTION_ROWS rows
LEAST_ROW = 0.2  # the share of a row's arithmetic that the wait for the weights is taken never to hide
LEAST_STEPS = 2 * (len(SIZES) + 4) + 5  # about, in two passes
Turn = Callable[[Callable[[], Any]], Any]  # runs one batch of ours between the rounds of other models


class Measurable(Model, Protocol):
    def replicate(self, sequence: int, copies: int, spare: int) -> int:
        """Add up to this many copies of a sequence's cells to it: a long context, without the wait of reading one."""


def _seconds(model: Model, sequence: int, start: int, tokens: list[int], logits: bool = True) -> float:
    model.trim(sequence, start)
    batch = [Row(token, start + i, [sequence], logits) for i, token in enumerate(tokens)]
    started = time.perf_counter()
    model.run(batch)
    return time.perf_counter() - started


def _short_share(model: Model) -> float:
    best = {False: float("inf"), True: float("inf")}
    for short in (False, True) * 5:
        model.trim(0, 0)
        started = time.perf_counter()
        model.run([Row(0, 0, [0], True, short=short)])
        best[short] = min(best[short], time.perf_counter() - started)
    return min(1.0, best[True] / best[False])


def _checkpoint_seconds(model: Recurrent, sequence: int, length: int) -> float:
    started = time.perf_counter()
    model.restore(sequence, model.save(sequence), length)
    return time.perf_counter() - started


def _never_free(best: dict[int, float]) -> tuple[float, ...]:
    """The first rows cost less than the noise. If they looked free, hopeless guesses would get them in every round."""
    most = max(best)
    arithmetic = (best[most] - best[1]) / max(1, most - 1)
    return tuple(max(seconds, best[1] + LEAST_ROW * arithmetic * (rows - 1)) for rows, seconds in best.items())


def measure(model: Measurable, vocabulary_size: int, seconds: float, static_shapes: bool, turn: Turn) -> Costs:
    """Takes about `seconds`, or two passes over the sizes if that is longer. The model's cache must be empty.

    Noise only ever adds time, so each figure is the least of its tries, which are spread over the whole run.
    """
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        # Equal tokens would all choose the same experts.
        return rng.choices(range(vocabulary_size), k=count)

    def once(sequence: int, start: int, rows: int, logits: bool) -> float:
        if start and isinstance(model, Recurrent):
            model.restore(sequence, saved, start)
        return _seconds(model, sequence, start, tokens(rows), logits)

    def timed(sequence: int, start: int, rows: int, logits: bool = True) -> float:
        # A GPU records its graph on the second pass of a shape.
        tries = range(3 if static_shapes else 1)
        return float(turn(lambda: min(once(sequence, start, rows, logits) for _ in tries)))

    deadline = time.perf_counter() + seconds
    prompt = min(PROMPT_ROWS, model.cells // 4)
    prompt_row = min(timed(1, 0, prompt, logits=False) for _ in range(2)) / prompt
    rollback, checkpoint = 0, 0.0
    if isinstance(model, Recurrent):
        rollback, saved = model.rollback, turn(partial(model.save, 1))
        checkpoint = min(turn(partial(_checkpoint_seconds, model, 1, prompt)) for _ in range(3))
    context = prompt * (1 + turn(lambda: model.replicate(1, min(CONTEXT, model.cells // 2) // prompt - 1, spare=0)))
    sizes = (size for size in (GPU_SIZES if static_shapes else SIZES) if context + size + ATTENTION_ROWS <= model.cells)
    best, deep = dict.fromkeys(sizes, float("inf")), dict.fromkeys((1, ATTENTION_ROWS), float("inf"))
    passes = 0
    while passes < 2 or (passes < 9 and time.perf_counter() < deadline):
        for size in best:
            best[size] = min(best[size], timed(0, 0, size))
            if size in (ATTENTION_ROWS - 1, ATTENTION_ROWS):
                for rows in deep:
                    deep[rows] = min(deep[rows], timed(1, prompt, rows))
        passes += 1
    short = turn(partial(_short_share, model)) if model.short_list else 1.0
    for sequence in (0, 1):
        turn(partial(model.trim, sequence, 0))
    one, several = (max(0.0, deep[rows] - best[rows]) / context for rows in deep)
    # Capped, because noise that made further rows look free would buy deep tries in long contexts.
    fetch = max(0.0, min((ATTENTION_ROWS * one - several) / (ATTENTION_ROWS - 1), MOST_SHARED * several))
    attention = (several - fetch) / ATTENTION_ROWS
    return Costs(tuple(best), _never_free(best), attention, prompt_row, fetch, rollback, checkpoint, short)
