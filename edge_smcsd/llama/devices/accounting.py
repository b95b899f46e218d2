"""A model's memory by llama.cpp's own account. It is the same for a simulated model, which takes none."""

import ctypes
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .. import runtime
from ..model import LlamaModel

# llama.cpp answers with a std::map, which is a tree. In words: where its root is, and a node's left child.
LIBSTDCXX, LIBCXX = (2, 2), (1, 0)
_ENTRY = slice(4, 8)  # of a node: the buffer type, and the bytes of weights, caches and scratch


class Memory(NamedTuple):
    host: int
    gpu: int
    held: int  # of the two, the weights and the caches


class Map(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 6),)


def entries(tree: Map, layout: tuple[int, int]) -> Iterator[list[int]]:
    root, left = layout
    nodes = [tree.words[root]]
    while nodes:
        if node := nodes.pop():
            words = (ctypes.c_size_t * _ENTRY.stop).from_address(node)
            nodes += words[left : left + 2]
            yield words[_ENTRY]


def memory_of(model: LlamaModel, with_weights: bool = True) -> Memory:
    tree = runtime.function("_Z26llama_get_memory_breakdownPK13llama_context", Map, ctypes.c_void_p)(model.context)
    # The account leaves out the logits, of which there is at least a row for each sequence id.
    host, gpu, held = 4 * runtime.api.llama_n_seq_max(model.context) * model.vocabulary.stored_size, 0, 0
    for buffer_type, weights, caches, scratch in entries(tree, LIBCXX if sys.platform == "darwin" else LIBSTDCXX):
        held += (kept := weights * with_weights + caches)
        host, gpu = (host, gpu + kept + scratch) if runtime.on_gpu(buffer_type) else (host + kept + scratch, gpu)
    return Memory(host, gpu, held)
