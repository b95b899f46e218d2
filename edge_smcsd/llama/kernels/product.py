"""One matrix product on ggml's CPU backend, with the weights in a buffer type of the caller's choice."""

import ctypes
import time
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from ..runtime import function

# For each format: ggml's type, weights and bytes to a block, and the offsets of its half-precision scales.
FORMATS = {
    "Q4_0": (2, 32, 18, (0,)),
    "Q5_0": (6, 32, 22, (0,)),
    "Q8_0": (8, 32, 34, (0,)),
    "Q4_K": (12, 256, 144, (0, 2)),
    "Q5_K": (13, 256, 176, (0, 2)),
    "Q6_K": (14, 256, 210, (208,)),
}


class _ContextParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def install(library: Path) -> tuple[ctypes.CDLL, int]:
    """Plug a compiled library into llama.cpp; gives it and its buffer type."""
    kernels = ctypes.CDLL(str(library))
    kernels.few_rows_install.restype = c_void_p
    kernels.few_rows_accept.argtypes = (c_bool, c_bool)
    return kernels, kernels.few_rows_install()


def llama_buffer_types() -> list[int]:
    """llama.cpp's own buffer types for weights, in its order of preference."""
    registry = function("ggml_backend_cpu_reg", c_void_p)()
    look_up = function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    list_extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)
    extras = list_extras(look_up(registry, b"ggml_backend_dev_get_extra_bufts"))(None)
    found: list[int] = []
    while extras[len(found)]:
        found.append(extras[len(found)])
    name = function("ggml_backend_buft_name", c_char_p, c_void_p)
    return [*(t for t in found if name(t) != b"CPU_FEW_ROWS"), function("ggml_backend_cpu_buffer_type", c_void_p)()]


def random_weights(rng: np.random.Generator, kind: str, outputs: int, width: int) -> np.ndarray:
    """Stored blocks with every code equally likely and moderate scales, one row of bytes for each output."""
    _, weights, size, scales = FORMATS[kind]
    blocks = rng.integers(0, 256, (outputs * width // weights, size), dtype=np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(outputs, -1)


def multiply(
    kind: str, weights: np.ndarray, inputs: np.ndarray, buffer_type: int, threads: int = 1, repeats: int = 1
) -> tuple[np.ndarray, float] | None:
    """`inputs @ weights.T` and its best time in seconds, or None if the buffer type declines the product."""
    pointer = c_void_p
    with ExitStack() as stack:

        def owned(handle: int, free: str) -> int:
            stack.callback(function(free, None, pointer), handle)
            return handle

        def tensor(element_type: int, *shape: int) -> tuple[int, int]:
            start = function("ggml_init", pointer, _ContextParams)
            context = owned(start(_ContextParams(1 << 20, None, True)), "ggml_free")
            new = function("ggml_new_tensor", pointer, pointer, c_int, c_int, pointer)
            return context, new(context, element_type, len(shape), (c_int64 * len(shape))(*reversed(shape)))

        weight_context, w = tensor(FORMATS[kind][0], len(weights), inputs.shape[-1])
        context, x = tensor(0, *inputs.shape)
        y = function("ggml_mul_mat", pointer, pointer, pointer, pointer)(context, w, x)
        graph = function("ggml_new_graph", pointer, pointer)(context)
        function("ggml_build_forward_expand", None, pointer, pointer)(graph, y)
        allocate = function("ggml_backend_alloc_ctx_tensors_from_buft", pointer, pointer, pointer)
        owned(allocate(weight_context, buffer_type), "ggml_backend_buffer_free")
        owned(allocate(context, function("ggml_backend_cpu_buffer_type", pointer)()), "ggml_backend_buffer_free")
        backend = owned(function("ggml_backend_cpu_init", pointer)(), "ggml_backend_free")
        if not function("ggml_backend_supports_op", c_bool, pointer, pointer)(backend, y):
            return None
        function("ggml_backend_cpu_set_n_threads", None, pointer, c_int)(backend, threads)
        write = function("ggml_backend_tensor_set", None, pointer, pointer, c_size_t, c_size_t)
        for destination, array in ((w, np.ascontiguousarray(weights)), (x, np.ascontiguousarray(inputs, np.float32))):
            write(destination, array.ctypes.data, 0, array.nbytes)
        compute = function("ggml_backend_graph_compute", c_int, pointer, pointer)
        best = float("inf")
        for _ in range(repeats):
            started = time.perf_counter()
            compute(backend, graph)
            best = min(best, time.perf_counter() - started)
        result = np.empty((*inputs.shape[:-1], len(weights)), np.float32)
        read = function("ggml_backend_tensor_get", None, pointer, pointer, c_size_t, c_size_t)
        read(y, result.ctypes.data, 0, result.nbytes)
        return result, best
