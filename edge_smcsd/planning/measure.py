"""Measure a model's cost table."""

import math
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..caches.model import Checkpoint, Model, Recurrent, Row
from .costs import Costs

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)
GPU_SIZES = (*SIZES, 64, 128)
PROMPT_ROWS = 128
CONTEXT = 2048  # enough to stand out from the noise, and to outgrow the CPU's caches
ATTENTION_ROWS = 8
MOST_SHARED = 0.75  # of what a context costs ATTENTION_ROWS rows
LEAST_ROW = 0.2  # the share of a row's arithmetic that the wait for the weights is taken never to hide
LEAST_PASSES = 2
MOST_PASSES = 9
LEAST_STEPS = LEAST_PASSES * (len(SIZES) + 4) + 5  # about
Turn = Callable[[Callable[[], Any]], Any]  # runs one batch of ours between the rounds of other models

# The two sequences that are used.
_EMPTY = 0
_LONG = 1


class Measurable(Model, Protocol):
    def replicate(self, sequence: int, copies: int, spare: int) -> int:
        """Add up to this many copies of a sequence's cells to it: a long context, without the wait of reading one."""


class _ContextCost(NamedTuple):
    fetch: float
    attention: float


def _seconds(model: Model, sequence: int, start: int, tokens: list[int], logits: bool = True) -> float:
    model.trim(sequence, start)
    batch = [Row(token, start + i, [sequence], wants_logits=logits) for i, token in enumerate(tokens)]
    started = time.perf_counter()
    model.run(batch)
    return time.perf_counter() - started


def _short_share(model: Model) -> float:
    """What is left of a row's time if only the short list is scored."""
    best = {False: math.inf, True: math.inf}
    for short in (False, True) * 5:
        model.trim(_EMPTY, 0)
        started = time.perf_counter()
        model.run([Row(0, 0, [_EMPTY], wants_logits=True, short=short)])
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


def _context_cost(empty: dict[int, float], long: dict[int, float], context: int) -> _ContextCost:
    """Solve (long − empty) / context = fetch + rows · attention, from one row and from several."""
    one = max(0.0, long[1] - empty[1]) / context
    several = max(0.0, long[ATTENTION_ROWS] - empty[ATTENTION_ROWS]) / context
    fetch = (ATTENTION_ROWS * one - several) / (ATTENTION_ROWS - 1)
    # Capped, because noise that made further rows look free would buy deep tries in long contexts.
    fetch = max(0.0, min(fetch, MOST_SHARED * several))
    return _ContextCost(fetch=fetch, attention=(several - fetch) / ATTENTION_ROWS)


class _Timer:
    """Times batches of random tokens. Equal tokens would all choose the same experts."""

    def __init__(self, model: Model, vocabulary_size: int, static_shapes: bool, turn: Turn) -> None:
        self._model = model
        self._vocabulary = range(vocabulary_size)
        self._tries = 3 if static_shapes else 1  # a GPU records its graph on the second pass of a shape
        self._turn = turn
        self._rng = random.Random(0)

    def batch(
        self, sequence: int, rows: int, start: int = 0, saved: Checkpoint | None = None, logits: bool = True
    ) -> float:
        """A recurrent model needs the checkpoint that was `saved` at `start`."""

        def once() -> float:
            if saved is not None and isinstance(self._model, Recurrent):
                self._model.restore(sequence, saved, start)
            return _seconds(self._model, sequence, start, self._rng.choices(self._vocabulary, k=rows), logits)

        return float(self._turn(lambda: min(once() for _ in range(self._tries))))

    def passes(
        self, sizes: Sequence[int], prompt: int, saved: Checkpoint | None, deadline: float
    ) -> tuple[dict[int, float], dict[int, float]]:
        """The least seconds by rows: in an empty context, and in the long one."""
        empty = dict.fromkeys(sizes, math.inf)
        long = dict.fromkeys((1, ATTENTION_ROWS), math.inf)
        for done in range(MOST_PASSES):
            if done >= LEAST_PASSES and time.perf_counter() >= deadline:
                break
            for size in sizes:
                empty[size] = min(empty[size], self.batch(_EMPTY, size))
                # Twice a pass, and close in time to the figure that is subtracted from these.
                if size in (ATTENTION_ROWS - 1, ATTENTION_ROWS):
                    for rows in long:
                        long[rows] = min(long[rows], self.batch(_LONG, rows, start=prompt, saved=saved))
        return empty, long


def measure(model: Measurable, vocabulary_size: int, seconds: float, static_shapes: bool, turn: Turn) -> Costs:
    """Takes about `seconds`, or two passes over the sizes if that is longer. The model's cache must be empty.

    Noise only ever adds time, so each figure is the least of its tries, which are spread over the whole run.
    """
    deadline = time.perf_counter() + seconds
    timer = _Timer(model, vocabulary_size, static_shapes, turn)
    prompt = min(PROMPT_ROWS, model.cells // 4)
    prompt_seconds = min(timer.batch(_LONG, prompt, logits=False) for _ in range(2))

    rollback = 0
    checkpoint = 0.0
    saved = None
    if isinstance(model, Recurrent):
        rollback = model.rollback
        saved = turn(partial(model.save, _LONG))
        checkpoint = min(turn(partial(_checkpoint_seconds, model, _LONG, prompt)) for _ in range(3))

    wanted_copies = min(CONTEXT, model.cells // 2) // prompt - 1
    copies = turn(partial(model.replicate, _LONG, wanted_copies, spare=_EMPTY))
    context = prompt * (1 + copies)
    most_rows = model.cells - context - ATTENTION_ROWS
    wanted_sizes = GPU_SIZES if static_shapes else SIZES
    sizes = [size for size in wanted_sizes if size <= most_rows]
    empty, long = timer.passes(sizes, prompt, saved, deadline)
    short = turn(partial(_short_share, model)) if model.short_list else 1.0
    for sequence in (_EMPTY, _LONG):
        turn(partial(model.trim, sequence, 0))

    context_cost = _context_cost(empty, long, context)
    return Costs(
        rows=tuple(sizes),
        seconds=_never_free(empty),
        attention=context_cost.attention,
        prompt_row=prompt_seconds / prompt,
        fetch=context_cost.fetch,
        rollback=rollback,
        checkpoint=checkpoint,
        short=short,
    )
