"""Get llama.cpp's account of a context's memory across to Python. It comes as a std::map."""

import ctypes
from ctypes import c_size_t, c_void_p
from typing import Any, NamedTuple

from ...errors import ModelError
from .. import runtime

MOST_BUFFER_TYPES = 256
_ENTRY_WORD = 4  # where a node's entry begins, after its links and its colour


class Usage(ctypes.Structure):
    """Bytes in one type of buffer. As in scripts/setup/accounting.cpp, and as an entry of the map."""

    _fields_ = (("buffer_type", c_void_p), ("weights", c_size_t), ("caches", c_size_t), ("scratch", c_size_t))


class Map(ctypes.Structure):
    _fields_ = (("words", c_size_t * 6),)


class _TreeLayout(NamedTuple):
    """In words: two of the map, and one of a node."""

    size: int
    root: int
    left_child: int  # the right one is next


# libc++'s comes first: it is shorter, so the word in which libstdc++ keeps the size then holds anything.
_LAYOUTS = (_TreeLayout(size=2, root=1, left_child=0), _TreeLayout(size=5, root=2, left_child=2))


def through_shim(context: Any) -> list[Usage] | None:
    """None unless scripts/run built the binding."""
    try:
        list_usages = runtime.function("edge_smcsd_memory_breakdown", c_size_t, c_void_p, c_void_p, c_size_t)
    except AttributeError:
        return None
    found = (Usage * MOST_BUFFER_TYPES)()
    return found[: list_usages(context, found, MOST_BUFFER_TYPES)]


def entries_of(tree: Map) -> list[Usage]:
    """A size is small and an address is not. That tells the layout before any address is followed."""
    layout = next((layout for layout in _LAYOUTS if 0 < tree.words[layout.size] <= MOST_BUFFER_TYPES), None)
    if layout is None:
        raise ModelError("this llama.cpp was built with a C++ library that we do not know; build it with scripts/run")
    entries = []
    waiting = [tree.words[layout.root]]
    while waiting:
        node = waiting.pop()
        if node:
            links = (c_size_t * _ENTRY_WORD).from_address(node)
            waiting += links[layout.left_child : layout.left_child + 2]
            entries.append(Usage.from_address(node + ctypes.sizeof(links)))
    return entries


def through_map(context: Any) -> list[Usage]:
    """For a binding that pip built."""
    return entries_of(runtime.function("_Z26llama_get_memory_breakdownPK13llama_context", Map, c_void_p)(context))


def usages(context: Any) -> list[Usage]:
    return through_shim(context) or through_map(context)
