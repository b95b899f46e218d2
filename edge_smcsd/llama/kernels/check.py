"""Compare a compiled library with llama.cpp's results and speed. Runs as a child process, since it may crash."""

import json
import math
import sys
from pathlib import Path

import numpy as np

from .product import FORMATS, install, llama_buffer_types, multiply, random_weights

# Both sides round the inputs to 8 bits, each in its own way.
TOLERANCE = 0.03


def check(library: Path) -> dict[str, object]:
    _, ours = install(library)
    rng = np.random.default_rng(0)
    gains = []
    for kind in FORMATS:
        weights = random_weights(rng, kind, 512, 2048)
        for rows in (1, 8, 29):
            inputs = rng.standard_normal((rows, 2048), np.float32)
            found = multiply(kind, weights, inputs, ours, threads=2)
            timed = multiply(kind, weights, inputs, ours, repeats=20)
            tries = (multiply(kind, weights, inputs, theirs, repeats=20) for theirs in llama_buffer_types())
            expected, their_seconds = next(result for result in tries if result)
            if not (found and timed and np.linalg.norm(found[0] - expected) <= TOLERANCE * np.linalg.norm(expected)):
                return {"problem": f"their {kind} results differ from llama.cpp's"}
            gains.append(their_seconds / timed[1])
    return {"gain": math.prod(gains) ** (1 / len(gains))}


if __name__ == "__main__":
    print(json.dumps(check(Path(sys.argv[1]))))
