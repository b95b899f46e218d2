"""Small problems for each operation that our kernels know, with the answers that NumPy gives."""

from collections.abc import Callable, Iterator
from ctypes import c_int64
from dataclasses import dataclass, replace
from functools import partial

import gguf
import numpy as np

from ...system.hardware import architecture
from ..runtime import plain_buffer_type
from .attention import Attention, random_chain, random_patches
from .graph import F32, I32, Graph, Result
from .plugin import Operation
from .product import FORMATS, X86_ONLY, multiply, random_weights

OUTPUTS = 512
WIDTH = 2048
ENCODER_FORMATS = ("Q8_0", "F16")  # the usual ones


@dataclass(frozen=True)
class Exercise:
    # From a buffer type for the weights, the threads and the repeats. None if that type declines.
    run: Callable[[int, int, int], Result | None]
    answer: Callable[[], np.ndarray]


def _product(kind: str, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return inputs @ gguf.dequantize(weights, gguf.GGMLQuantizationType[kind]).T


def _products(kind: str, rng: np.random.Generator) -> Iterator[Exercise]:
    weights = random_weights(rng, kind, OUTPUTS, WIDTH)
    for rows in (1, 8, 37):
        inputs = rng.standard_normal((rows, WIDTH), np.float32)
        yield Exercise(partial(multiply, kind, weights, inputs), partial(_product, kind, weights, inputs))
    if kind in ENCODER_FORMATS:
        patches = rng.standard_normal((64, WIDTH), np.float32)
        yield Exercise(partial(_as_stored, kind, weights, patches), partial(_product, kind, weights, patches))


def _as_stored(kind: str, weights: np.ndarray, inputs: np.ndarray, _buffer_type: int, *timing: int) -> Result | None:
    """An encoder's weights always lie in the plain buffer."""
    return multiply(kind, weights, inputs, plain_buffer_type(), *timing)


def _expert_products(kind: str, rng: np.random.Generator) -> Iterator[Exercise]:
    tokens = 9
    experts = 4
    used = 2
    weights = random_weights(rng, kind, OUTPUTS, WIDTH)
    inputs = rng.standard_normal((tokens, 1, WIDTH), np.float32)
    chosen = np.argsort(rng.random((tokens, experts)))[:, :used]

    def answer() -> np.ndarray:
        by_expert = _product(kind, weights, inputs).reshape(tokens, experts, -1)
        return np.take_along_axis(by_expert, chosen[:, :, None], axis=1)

    stacked = weights.reshape(experts, OUTPUTS // experts, -1)
    yield Exercise(partial(multiply, kind, stacked, inputs, experts=chosen), answer)


def _attend(attention: Attention, _buffer_type: int, threads: int, repeats: int) -> Result:
    return attention.run(threads, repeats)


def _attentions(kind: str, rng: np.random.Generator) -> Iterator[Exercise]:
    for rows, kv_heads, size in ((1, 8, 64), (4, 2, 128), (64, 4, 64)):
        chain = random_chain(rng, rows, cells=500, heads=8, kv_heads=kv_heads, size=size)
        attention = replace(chain, cache_types=(kind, kind))
        yield Exercise(partial(_attend, attention), attention.exact)
    if kind == "F16":
        attention = random_patches(rng, patches=100, heads=2, size=72)
        yield Exercise(partial(_attend, attention), attention.exact)


def _recurrences(_kind: str, rng: np.random.Generator) -> Iterator[Exercise]:
    """The gated delta rule, on a state that is read from a cache. Only its outputs are compared."""
    tokens = 3
    heads = 2
    size = 64

    def random(*shape: int) -> np.ndarray:
        return rng.uniform(-0.3, 0.3, shape).astype(np.float32)

    queries, keys, values = random(3, tokens, heads, size)
    gates, betas = random(2, tokens, heads, 1)
    state = random(heads, size, size)

    def run(_buffer_type: int, threads: int, repeats: int) -> Result | None:
        with Graph() as graph:
            sources = [graph.input(F32, one[None]) for one in (queries, keys, values, gates, betas)]
            cache = graph.input(F32, state.reshape(1, -1))
            row = graph.apply("get_rows", cache, graph.input(I32, np.zeros(1, np.int32)))
            read = graph.apply("reshape_4d", row, *map(c_int64, (size, size, heads, 1)))
            output = graph.apply("gated_delta_net", *sources, read, c_int64(1))
            return graph.run(output, (tokens, heads, size), threads, repeats)

    def answer() -> np.ndarray:
        memory = state
        outputs = []
        for query, key, value, gate, beta in zip(queries, keys, values, gates, betas):
            memory = np.exp(gate)[:, :, None] * memory
            delta = beta * (value - np.einsum("hij,hj->hi", memory, key))
            memory = memory + delta[:, :, None] * key[:, None]
            outputs.append(np.einsum("hij,hj->hi", memory, query) / size**0.5)
        return np.array(outputs)

    yield Exercise(run, answer)


_IS_ARM = architecture() == "aarch64"
_WEIGHTS = tuple(kind for kind in FORMATS if not (_IS_ARM and kind in X86_ONLY))
FORMATS_OF = {
    Operation.PRODUCTS: _WEIGHTS,
    Operation.EXPERT_PRODUCTS: _WEIGHTS,
    Operation.ATTENTION: ("F16", "Q8_0", "Q4_0"),
    Operation.RECURRENCE: ("F32",),
}
_MAKERS = {
    Operation.PRODUCTS: _products,
    Operation.EXPERT_PRODUCTS: _expert_products,
    Operation.ATTENTION: _attentions,
    Operation.RECURRENCE: _recurrences,
}


def exercises(operation: Operation, kind: str) -> Iterator[Exercise]:
    """For weights or a cache of this format. They are the same at every call."""
    return _MAKERS[operation](kind, np.random.default_rng(0))
