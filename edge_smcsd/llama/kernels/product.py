"""One matrix product on ggml's CPU backend, with the weights in a buffer type of the caller's choice."""

import numpy as np

from .graph import F32, I32, Graph, Result

# For each format: ggml's type, weights and bytes to a block, and the offsets of its half-precision scales.
FORMATS = {
    "Q4_0": (2, 32, 18, (0,)),
    "Q5_0": (6, 32, 22, (0,)),
    "Q8_0": (8, 32, 34, (0,)),
    "Q4_K": (12, 256, 144, (0, 2)),
    "Q5_K": (13, 256, 176, (0, 2)),
    "Q6_K": (14, 256, 210, (208,)),
    "IQ4_NL": (20, 32, 18, (0,)),
    "IQ4_XS": (23, 256, 136, (0,)),
    "MXFP4": (39, 32, 17, ()),
}


def random_weights(rng: np.random.Generator, kind: str, outputs: int, width: int) -> np.ndarray:
    """Stored blocks with every code equally likely and moderate scales, one row of bytes for each output."""
    _, weights, size, scales = FORMATS[kind]
    blocks = rng.integers(0, 256, (outputs * width // weights, size), dtype=np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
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
    experts: np.ndarray | None = None,
) -> Result | None:
    """`inputs @ weights.T`, or None if the buffer type declines the product.

    With `experts` [tokens, used], the weights are [expert, output, bytes] and the inputs [tokens, 1 or used, width].
    """
    with Graph() as graph:
        w = graph.input(FORMATS[kind][0], weights, inputs.shape[-1], buffer_type)
        x = graph.input(F32, inputs.astype(np.float32))
        if experts is None:
            return graph.run(graph.apply("mul_mat", w, x), (*inputs.shape[:-1], len(weights)), threads, repeats)
        y = graph.apply("mul_mat_id", w, x, graph.input(I32, experts.astype(np.int32)))
        return graph.run(y, (*experts.shape, weights.shape[1]), threads, repeats)
