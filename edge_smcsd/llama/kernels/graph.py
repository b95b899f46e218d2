"""One operation on ggml's CPU backend, apart from any model."""

import ctypes
import time
from contextlib import ExitStack
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np

from ..runtime import function, plain_buffer_type

# ggml's types.
F32 = 0
F16 = 1
I32 = 26


class _ContextParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Result(NamedTuple):
    values: np.ndarray
    seconds: float  # the best of the repeats


class Graph(ExitStack):
    """Owns what it makes in ggml. Shapes are in NumPy's order."""

    def __init__(self) -> None:
        super().__init__()
        self._contexts: dict[int, int] = {}  # by buffer type
        self._inputs: list[tuple[int, np.ndarray]] = []

    def _owned(self, handle: int, free: str) -> int:
        self.callback(function(free, None, c_void_p), handle)
        return handle

    def _context(self, buffer_type: int | None = None) -> int:
        buffer_type = buffer_type or plain_buffer_type()
        if buffer_type not in self._contexts:
            start = function("ggml_init", c_void_p, _ContextParams)
            context = start(_ContextParams(size=1 << 20, no_alloc=True))
            self._contexts[buffer_type] = self._owned(context, "ggml_free")
        return self._contexts[buffer_type]

    def input(self, kind: int, stored: np.ndarray, width: int = 0, buffer_type: int | None = None) -> int:
        """A tensor of ggml's type `kind`. Where `stored` holds blocks, `width` counts the numbers in a row of them."""
        shape = (width or stored.shape[-1], *stored.shape[-2::-1])
        new = function("ggml_new_tensor", c_void_p, c_void_p, c_int, c_int, c_void_p)
        tensor = new(self._context(buffer_type), kind, len(shape), (c_int64 * len(shape))(*shape))
        self._inputs.append((tensor, np.ascontiguousarray(stored)))
        return int(tensor)

    def apply(self, name: str, *arguments: int | c_int | c_int64 | ctypes.c_float | None) -> int:
        """Add `ggml_<name>`. A plain int stands for a tensor."""
        types = (c_void_p if isinstance(argument, int | None) else type(argument) for argument in arguments)
        return int(function(f"ggml_{name}", c_void_p, c_void_p, *types)(self._context(), *arguments))

    def run(self, output: int, shape: tuple[int, ...], threads: int, repeats: int) -> Result | None:
        """None if a buffer type declines the operation."""
        graph = self.apply("new_graph")
        function("ggml_build_forward_expand", None, c_void_p, c_void_p)(graph, output)
        allocate = function("ggml_backend_alloc_ctx_tensors_from_buft", c_void_p, c_void_p, c_void_p)
        for buffer_type, context in self._contexts.items():
            self._owned(allocate(context, buffer_type), "ggml_backend_buffer_free")
        backend = self._owned(function("ggml_backend_cpu_init", c_void_p)(), "ggml_backend_free")
        if not function("ggml_backend_supports_op", c_bool, c_void_p, c_void_p)(backend, output):
            return None
        function("ggml_backend_cpu_set_n_threads", None, c_void_p, c_int)(backend, threads)
        copy_types = (c_void_p, c_void_p, c_size_t, c_size_t)
        for tensor, stored in self._inputs:
            function("ggml_backend_tensor_set", None, *copy_types)(tensor, stored.ctypes.data, 0, stored.nbytes)
        best = float("inf")
        for _ in range(repeats):
            started = time.perf_counter()
            function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)(backend, graph)
            best = min(best, time.perf_counter() - started)
        values = np.empty(shape, np.float32)
        function("ggml_backend_tensor_get", None, *copy_types)(output, values.ctypes.data, 0, values.nbytes)
        return Result(values, best)
