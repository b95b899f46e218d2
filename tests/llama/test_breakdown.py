"""llama.cpp's account of memory, with our shim and without it."""

import ctypes
from contextlib import closing

import pytest

from edge_smcsd import ModelError
from edge_smcsd.llama.devices import breakdown
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.weights import Placement


def plain(usages):
    return sorted((usage.buffer_type, usage.weights, usage.caches, usage.scratch) for usage in usages)


def test_the_shim_and_the_walk_of_the_map_agree(gguf):
    with closing(open_model(read_header(gguf()), Placement(256, 1))) as model:
        by_shim = breakdown.through_shim(model.context)
        assert by_shim, "the binding was not built by scripts/test"
        assert plain(by_shim) == plain(breakdown.through_map(model.context))
        assert all(map(sum, list(zip(*plain(by_shim)))[1:]))


@pytest.mark.parametrize("library", ["libstdc++", "libc++"])
def test_either_layout_of_a_map_is_recognised(library):
    def node(entry, left=0, right=0):
        links = (1, 0, left, right) if library == "libstdc++" else (left, right, 0, 1)
        return (ctypes.c_size_t * 8)(*links, *entry)

    entries = [(1, 10, 11, 12), (2, 20, 21, 22), (3, 30, 31, 32)]
    left, right = node(entries[0]), node(entries[2])
    root = node(entries[1], ctypes.addressof(left), ctypes.addressof(right))
    first, top, last = map(ctypes.addressof, (left, root, right))
    # libc++ writes only three words, so the others may hold anything.
    words = (0, 0, top, first, last, 3) if library == "libstdc++" else (first, top, 3, 7, 7, 7)
    assert plain(breakdown.entries_of(breakdown.Map(words))) == entries


def test_an_unknown_layout_is_refused_and_not_followed():
    with pytest.raises(ModelError, match="scripts/run"):
        breakdown.entries_of(breakdown.Map((0xDEAD0000, 3, 0, 0, 0, 0)))
