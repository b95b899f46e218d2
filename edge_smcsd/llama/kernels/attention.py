"""One attention operation on ggml's CPU backend, laid out as llama.cpp lays it out, and the same in float64."""

import math
from ctypes import c_float, c_int, c_void_p
from dataclasses import dataclass

import gguf
import numpy as np

from ..runtime import function
from .graph import F16, F32, I32, Graph, Result


@dataclass(frozen=True)
class Attention:
    queries: np.ndarray  # [slices, rows, heads, size]
    keys: np.ndarray  # [cells, KV heads, size], before they are stored
    values: np.ndarray
    mask: np.ndarray | None  # [slices, rows, columns]: 0 or -inf. An encoder has none
    lists: np.ndarray | None = None  # [slices, columns]: each column's cell, or -1
    cache_types: tuple[str, str] = ("F16", "F16")
    sinks: np.ndarray | None = None  # [heads]
    cap: float = 0.0
    alibi: float = 0.0

    def _stored(self) -> list[tuple[gguf.GGMLQuantizationType, np.ndarray]]:
        kinds = [gguf.GGMLQuantizationType[name] for name in self.cache_types]
        return [(kind, gguf.quantize(cache, kind)) for kind, cache in zip(kinds, (self.keys, self.values))]

    def run(self, threads: int = 1, repeats: int = 1) -> Result:
        """On our kernels if they are accepting, and otherwise on llama.cpp's."""
        size = self.keys.shape[-1]
        value_size = self.values.shape[-1]
        keys, values = self._stored()
        with Graph() as graph:
            inputs = [graph.input(F32, self.queries), graph.input(*keys, size), graph.input(*values, value_size)]
            heads_first = [c_int(axis) for axis in (0, 2, 1, 3)]
            sources: list[int | None] = [graph.apply("permute", tensor, *heads_first) for tensor in inputs]
            sources.append(None if self.mask is None else graph.input(F16, self.mask[:, None].astype(np.float16)))
            numbers = map(c_float, (size**-0.5, self.alibi, self.cap))
            if self.lists is None:
                output = graph.apply("flash_attn_ext", *sources, *numbers)
            else:
                output = graph.apply("flash_attn_ext_rows", *sources, graph.input(I32, self.lists), *numbers)
            if self.sinks is not None:
                add_sinks = function("ggml_flash_attn_ext_add_sinks", None, c_void_p, c_void_p)
                add_sinks(output, graph.input(F32, self.sinks))
            result = graph.run(output, (*self.queries.shape[:-1], value_size), threads, repeats)
        assert result
        return result

    def exact(self) -> np.ndarray:
        """From the numbers that the cache really holds, and without ALiBi."""
        keys, values = (gguf.dequantize(stored, kind).astype(float) for kind, stored in self._stored())
        slices, rows, heads, size = self.queries.shape
        mask = np.zeros((slices, rows, len(keys))) if self.mask is None else self.mask
        lists = np.arange(mask.shape[-1])[None] if self.lists is None else self.lists
        queries = self.queries.reshape(slices, rows, keys.shape[1], -1, size) / np.float64(size**0.5)
        # Slice, row, KV head, query head within its group, dimension, column.
        scores = np.einsum("srkgd,sckd->srkgc", queries, keys[lists], optimize=True)
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        scores += np.where(lists[:, None] < 0, -np.inf, mask)[:, :, None, None]
        sinks = (np.full(heads, -1e300) if self.sinks is None else self.sinks).reshape(keys.shape[1], -1, 1)
        peak = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
        weights = np.exp(scores - peak)
        weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peak)
        return np.einsum("srkgc,sckd->srkgd", weights, values[lists], optimize=True).reshape(slices, rows, heads, -1)


def random_chain(
    rng: np.random.Generator, rows: int, cells: int, heads: int, kv_heads: int, size: int, *, value_size: int = 0
) -> Attention:
    """The last `rows` tokens of one sequence of `cells`."""
    columns = np.arange(math.ceil(cells / 256) * 256, dtype=np.int32)
    positions = np.arange(cells - rows, cells)
    return Attention(
        queries=2 * rng.standard_normal((1, rows, heads, size), np.float32),
        keys=rng.standard_normal((len(columns), kv_heads, size), np.float32),
        values=rng.standard_normal((len(columns), kv_heads, value_size or size), np.float32),
        mask=np.where(columns <= positions[None, :, None], 0.0, -np.inf),
        lists=np.where(columns < cells, columns, -1)[None],
    )


def random_patches(rng: np.random.Generator, patches: int, heads: int, size: int) -> Attention:
    """Of a picture, which all attend to each other."""
    queries, keys, values = rng.standard_normal((3, patches, heads, size), np.float32)
    return Attention(queries=2 * queries[None], keys=keys, values=values, mask=None)
