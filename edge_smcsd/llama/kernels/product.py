"""One matrix product on ggml's CPU backend, with the weights in a buffer type of the caller's choice."""

from typing import NamedTuple

import numpy as np

from .graph import F32, I32, Graph, Result


class Format(NamedTuple):
    type: int  # ggml's
    weights: int  # to a block
    size: int  # bytes of a block
    scales: tuple[int, ...]  # the offsets of its half-precision ones


FORMATS = {
    "Q4_0": Format(type=2, weights=32, size=18, scales=(0,)),
    "Q4_1": Format(type=3, weights=32, size=20, scales=(0, 2)),
    "Q5_0": Format(type=6, weights=32, size=22, scales=(0,)),
    "Q8_0": Format(type=8, weights=32, size=34, scales=(0,)),
    "Q2_K": Format(type=10, weights=256, size=84, scales=(80, 82)),
    "Q3_K": Format(type=11, weights=256, size=110, scales=(108,)),
    "Q4_K": Format(type=12, weights=256, size=144, scales=(0, 2)),
    "Q5_K": Format(type=13, weights=256, size=176, scales=(0, 2)),
    "Q6_K": Format(type=14, weights=256, size=210, scales=(208,)),
    "IQ4_NL": Format(type=20, weights=32, size=18, scales=(0,)),
    "IQ4_XS": Format(type=23, weights=256, size=136, scales=(0,)),
    "MXFP4": Format(type=39, weights=32, size=17, scales=()),
    "F16": Format(type=1, weights=32, size=64, scales=tuple(range(0, 64, 2))),  # as our kernels group it
}
X86_ONLY = ("F16",)


def random_weights(rng: np.random.Generator, kind: str, outputs: int, width: int) -> np.ndarray:
    """Stored blocks with every code equally likely and moderate scales, one row of bytes for each output."""
    form = FORMATS[kind]
    blocks = rng.integers(0, 256, (outputs * width // form.weights, form.size), dtype=np.uint8)
    for at in form.scales:
        scales = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = scales.view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = rng.integers(117, 122, len(blocks))  # its scale is 2^(byte - 128)
    return blocks.reshape(outputs, -1)


def multiply(
    kind: str,
    weights: np.ndarray,
    inputs: np.ndarray,
    buffer_type: int,
    threads: int = 1,
    repeats: int = 1,
    *,
    experts: np.ndarray | None = None,
) -> Result | None:
    """`inputs @ weights.T`, or None if the buffer type declines the product.

    With `experts` [tokens, used], the weights are [expert, output, bytes] and the inputs [tokens, 1 or used, width].
    """
    with Graph() as graph:
        w = graph.input(FORMATS[kind].type, weights, inputs.shape[-1], buffer_type)
        x = graph.input(F32, inputs.astype(np.float32))
        if experts is None:
            return graph.run(graph.apply("mul_mat", w, x), (*inputs.shape[:-1], len(weights)), threads, repeats)
        y = graph.apply("mul_mat_id", w, x, graph.input(I32, experts.astype(np.int32)))
        return graph.run(y, (*experts.shape, weights.shape[1]), threads, repeats)
