"""What this machine's memory and arithmetic allow, and so the least that a batch can take."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ... import machine
from ..gguf.header import Header, tensor_place
from .plugin import Plugin

MOST_BYTES = 1 << 30  # well beyond any cache
MULTIPLY_ADDS = 4 * 10**9  # for each thread
TRIES = 5
_PAGE = 4096
_EMBEDDINGS = "token_embd.weight"


@dataclass(frozen=True)
class Limits:
    """A second's worth, on all the threads."""

    bytes: float
    multiply_adds: float

    def least_seconds(self, header: Header, batches: Sequence[int]) -> list[float] | None:
        """For batches of so many rows, and the weights alone. None if a batch meets only some of those."""
        if header.has_experts or header.has_mtp or header.sidecar or "per_layer_token_embd.weight" in header.tensors:
            return None
        size = header.size
        weights = header.parameters
        if {_EMBEDDINGS, "output.weight"} <= header.tensors:  # otherwise the table is the output layer too
            size -= tensor_place(header, _EMBEDDINGS).size
            weights -= header.vocabulary_size * header.setting("embedding_length")
        return [max(size / self.bytes, rows * weights / self.multiply_adds) for rows in batches]


def _least_time(work: Callable[[int], None], threads: int) -> float:
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIES):
            started = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - started)
    return min(times)


def measure_limits(plugin: Plugin, threads: int) -> Limits:
    pages = min(MOST_BYTES, machine.available_memory() // 4) // threads // _PAGE
    shares = np.ones((threads, max(1, pages) * _PAGE), np.uint8)  # untouched pages would all be one page of zeros
    reading = _least_time(lambda thread: plugin.read(shares[thread]), threads)
    multiplying = _least_time(lambda _: plugin.multiply(MULTIPLY_ADDS), threads)
    return Limits(bytes=shares.size / reading, multiply_adds=threads * MULTIPLY_ADDS / multiplying)
