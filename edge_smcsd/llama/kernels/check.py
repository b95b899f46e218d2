"""Compare a compiled library with llama.cpp's results and speed. Runs as a child process, since it may crash."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from .attention import random_chain
from .graph import Result, llama_buffer_types
from .plugin import Plugin
from .product import FORMATS, multiply, random_weights

# Each side rounds the inputs in its own way, often to 8 bits.
TOLERANCE = 0.03
REPEATS = 10

# What was tried; our result on two threads; ours and llama.cpp's on one, for the time.
Trial = tuple[str, Result | None, Result | None, Result]


def _products(plugin: Plugin, rng: np.random.Generator) -> Iterator[Trial]:
    for kind in FORMATS:
        matrix = random_weights(rng, kind, 512, 2048)
        cases = [(matrix, (rows,), None) for rows in (1, 8, 29)]
        chosen = np.argsort(rng.random((9, 4)))[:, :2]
        for weights, rows, experts in [*cases, (matrix.reshape(4, 128, -1), (9, 1), chosen)]:
            product = (kind, weights, rng.standard_normal((*rows, 2048), np.float32))
            tries = (multiply(*product, theirs, 1, REPEATS, experts) for theirs in llama_buffer_types())
            found, timed = (multiply(*product, plugin.buffer_type, *how, experts) for how in ((2, 1), (1, REPEATS)))
            yield kind, found, timed, next(filter(None, tries))


def _attentions(plugin: Plugin, rng: np.random.Generator) -> Iterator[Trial]:
    for kind in ("F16", "Q8_0", "Q4_0"):
        for rows, kv_heads, size in ((1, 8, 64), (4, 2, 128), (64, 4, 64)):
            attention = replace(random_chain(rng, rows, 500, 8, kv_heads, size), cache_types=(kind, kind))
            with plugin.accepting():
                found, timed = attention.run(threads=2), attention.run(repeats=REPEATS // 2)
            yield f"{kind} attention", found, timed, attention.run(repeats=REPEATS // 2)


def check(library: Path) -> dict[str, object]:
    """The gain is that of the products or of attention, whichever is less."""
    plugin, rng, gains = Plugin(library), np.random.default_rng(0), list[float]()
    for trials in (_products, _attentions):
        ratios = []
        for name, found, timed, (expected, their_seconds) in trials(plugin, rng):
            if not (
                found and timed and np.linalg.norm(found.values - expected) <= TOLERANCE * np.linalg.norm(expected)
            ):
                return {"problem": f"their {name} results differ from llama.cpp's"}
            ratios.append(their_seconds / timed.seconds)
        gains.append(geometric_mean(ratios))
    return {"gain": min(gains)}


if __name__ == "__main__":
    print(json.dumps(check(Path(sys.argv[1]))))
