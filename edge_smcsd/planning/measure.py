"""Measure a model's cost table."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..caches.model import Checkpoint, Model, Recurrent, Row
from .costs import PADDING_MARGIN, Costs

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)
GPU_SIZES = (*SIZES, 64, 128)
PROMPT_ROWS = 128
CONTEXT = 2048  # enough to stand out from the noise, and to outgrow the CPU's caches
ATTENTION_ROWS = 8
MOST_SHARED = 0.75  # of what a context costs ATTENTION_ROWS rows
LEAST_ROW = 0.2  # the share of a row's arithmetic that the wait for the weights is taken never to hide
LEAST_PASSES = 2
MOST_PASSES = 9
REPEATED_SIZES = 3  # on a CPU only the first few are timed again in the same shape: a rebuild stands out most there
LEAST_STEPS = LEAST_PASSES * (len(SIZES) + 4) + 5  # about
Turn = Callable[[Callable[[], Any]], Any]  # runs one batch of ours between the rounds of other models

# The two sequences that are used.
_EMPTY = 0
_LONG = 1


class Measurable(Model, Protocol):
    sliding_window: int  # 0 if all its layers see all the context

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


def _never_free(best: dict[int, float], on_gpu: bool) -> tuple[float, ...]:
    """The first rows cost less than the noise. If they looked free, hopeless guesses would get them in every round."""
    # A GPU has other kernels for one row, and on some boards they are the slower ones.
    first = 2 if on_gpu and best[2] < PADDING_MARGIN * best[1] else 1
    most = max(best)
    arithmetic = (best[most] - best[first]) / max(1, most - first)
    return tuple(max(seconds, best[first] + LEAST_ROW * arithmetic * (rows - first)) for rows, seconds in best.items())


def _context_cost(empty: dict[int, float], long: dict[int, float], context: int) -> _ContextCost:
    """Solve (long − empty) / context = fetch + rows · attention, from one row and from several."""
    one = max(0.0, long[1] - empty[1]) / context
    several = max(0.0, long[ATTENTION_ROWS] - empty[ATTENTION_ROWS]) / context
    fetch = (ATTENTION_ROWS * one - several) / (ATTENTION_ROWS - 1)
    # Capped, because noise that made further rows look free would buy deep tries in long contexts.
    fetch = max(0.0, min(fetch, MOST_SHARED * several))
    return _ContextCost(fetch=fetch, attention=(several - fetch) / ATTENTION_ROWS)


class _Passes(NamedTuple):
    """The least seconds by rows, each with its graph at hand."""

    empty: dict[int, float]
    long: dict[int, float]  # in the long context
    rebuild: float


class _Timer:
    """Times batches of random tokens. Equal tokens would all choose the same experts."""

    def __init__(self, model: Model, vocabulary_size: int, on_gpu: bool, turn: Turn) -> None:
        self._model = model
        self._vocabulary = range(vocabulary_size)
        self._on_gpu = on_gpu
        self._tries = 3 if on_gpu else 1  # a GPU records its graph on the second pass of a shape
        self._turn = turn
        self._rng = random.Random(0)

    def batch(
        self, sequence: int, rows: int, start: int = 0, saved: Checkpoint | None = None, logits: bool = True
    ) -> float:
        """A recurrent model needs the checkpoint that was `saved` at `start`."""

        def once() -> float:
            if saved is not None and isinstance(self._model, Recurrent):
                self._model.restore(sequence, saved, start)
            return self._once(sequence, rows, start, logits)

        return float(self._turn(lambda: min(once() for _ in range(self._tries))))

    def _once(self, sequence: int, rows: int, start: int = 0, logits: bool = True) -> float:
        return _seconds(self._model, sequence, start, self._rng.choices(self._vocabulary, k=rows), logits)

    def _in_one_shape(self, rows: int) -> list[float]:
        """The first of these follows a batch of another size."""
        tries = max(self._tries, 2) if rows <= REPEATED_SIZES else self._tries
        return list(self._turn(lambda: [self._once(_EMPTY, rows) for _ in range(tries)]))

    def passes(self, sizes: Sequence[int], prompt: int, saved: Checkpoint | None, deadline: float) -> _Passes:
        changed = dict.fromkeys(sizes, math.inf)
        repeated: dict[int, float] = {}
        long = dict.fromkeys((1, ATTENTION_ROWS), math.inf)
        for done in range(MOST_PASSES):
            if done >= LEAST_PASSES and time.perf_counter() >= deadline:
                break
            for size in sizes:
                first, *later = self._in_one_shape(size)
                changed[size] = min(changed[size], first)
                if later:
                    repeated[size] = min(repeated.get(size, math.inf), *later)
                # Twice a pass, and close in time to the figure that is subtracted from these.
                if size in (ATTENTION_ROWS - 1, ATTENTION_ROWS):
                    for rows in long:
                        long[rows] = min(long[rows], self.batch(_LONG, rows, start=prompt, saved=saved))
        rebuild = max(0.0, statistics.median(changed[size] - repeated[size] for size in repeated))
        if self._on_gpu:
            return _Passes(empty=repeated, long=long, rebuild=rebuild)
        # Here every figure but the repeated ones has a rebuild in it. They are kept alike, noise and all.
        rebuild = min(rebuild, min(changed.values()) / 2)
        return _Passes(
            empty={size: seconds - rebuild for size, seconds in changed.items()},
            long={rows: seconds - rebuild for rows, seconds in long.items()},
            rebuild=rebuild,
        )

    def sliding_share(self, start: int, window: int, empty: float) -> float:
        """Of what the long context costs: the part that is gone for rows so far on that no window shows it."""
        model = self._model
        far = start + window

        def least(position: int) -> float:
            return min(self.batch(_LONG, ATTENTION_ROWS, position) for _ in range(MOST_PASSES // 2))

        def leap() -> None:
            """Only an empty sequence may begin anywhere."""
            model.trim(_EMPTY, 0)
            model.trim(_LONG, start)
            model.run([Row(0, far - 1, [_EMPTY], wants_logits=False)])
            model.share(_EMPTY, _LONG, far - 1, far)

        near_seconds = least(start)
        self._turn(leap)
        saved = near_seconds - least(far)
        return min(1.0, saved / (near_seconds - empty)) if saved > 0 and near_seconds > empty else 0.0


def measure(model: Measurable, vocabulary_size: int, seconds: float, on_gpu: bool, turn: Turn) -> Costs:
    """Takes about `seconds`, or two passes over the sizes if that is longer. The model's cache must be empty.

    Noise only ever adds time, so each figure is the least of its tries, which are spread over the whole run.
    """
    deadline = time.perf_counter() + seconds
    timer = _Timer(model, vocabulary_size, on_gpu, turn)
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
    wanted_sizes = GPU_SIZES if on_gpu else SIZES
    sizes = [size for size in wanted_sizes if size <= most_rows]
    passes = timer.passes(sizes, prompt, saved, deadline)
    slides = 0 < model.sliding_window < model.window and copies > 0 and saved is None
    sliding_share = timer.sliding_share(prompt, model.sliding_window, passes.empty[ATTENTION_ROWS]) if slides else 0.0
    short = turn(partial(_short_share, model)) if model.short_list else 1.0
    for sequence in (_EMPTY, _LONG):
        turn(partial(model.trim, sequence, 0))

    context_cost = _context_cost(passes.empty, passes.long, context)
    return Costs(
        rows=tuple(sizes),
        seconds=_never_free(passes.empty, on_gpu),
        attention=context_cost.attention,
        prompt_row=prompt_seconds / prompt,
        fetch=context_cost.fetch,
        rollback=rollback,
        checkpoint=checkpoint,
        short=short,
        rebuild=passes.rebuild,
        sliding_window=model.sliding_window,
        sliding_share=sliding_share,
    )
