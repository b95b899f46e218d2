"""Make and free contexts, each with a team of threads if llama.cpp keeps none itself.

With OpenMP it does. Without, as on macOS and in our builds for Windows, it would start new threads for every batch.
"""

import ctypes
import functools
from ctypes import byref, c_bool, c_int, c_uint32, c_void_p
from typing import Any

from . import build, runtime
from .runtime import api

_MOST_THREADS = 512  # GGML_MAX_N_THREADS
_teams: dict[int, int] = {}  # by their context


class _TeamParams(ctypes.Structure):
    _fields_ = (
        ("cpu_mask", c_bool * _MOST_THREADS),
        ("threads", c_int),
        ("priority", c_int),
        ("polling", c_uint32),  # left at 0, or the target's team would spin while the draft's works
        ("strict", c_bool),
        ("paused", c_bool),
    )


@functools.cache
def needs_teams() -> bool:
    return "OPENMP" not in build.features_in(runtime.system_info())


def new_context(weights: Any, params: Any) -> Any:
    """Null if llama.cpp refuses."""
    context = api.llama_init_from_model(weights, params)
    if context and needs_teams() and 1 < params.n_threads <= _MOST_THREADS:
        new_team = ctypes.CFUNCTYPE(c_void_p, c_void_p)(runtime.offered("CPU", "ggml_threadpool_new"))
        team = new_team(byref(_TeamParams(threads=params.n_threads)))
        runtime.function("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)(context, team, team)
        _teams[context] = team
    return context


def free_context(context: Any) -> None:
    team = _teams.pop(context, None)
    api.llama_free(context)
    if team:
        ctypes.CFUNCTYPE(None, c_void_p)(runtime.offered("CPU", "ggml_threadpool_free"))(team)
