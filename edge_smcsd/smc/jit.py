"""numba, with its compiled code cached even where the package folder is read-only."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
# Sums may be reordered so that they vectorise. Infinities keep their meaning: -inf marks a forbidden token.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "nogil": True, "error_model": "numpy"}

INT = numba.int64
FLOAT = numba.float64
TOKENS = numba.int32[::1]
INTS = numba.int64[::1]
SINGLES = numba.float32[::1]
DOUBLES = numba.float64[::1]
TABLE = numba.float64[:, ::1]

_compilations: list[Callable[[], object]] = []


def jit(*signatures: tuple[Any, ...]) -> Callable[[Function], Function]:
    """Give the types of the arguments with which Python calls it; none if only other kernels do.

    A kernel may call only those of its own file, since numba's cache would miss a change to any other.
    """

    def decorate(function: Function) -> Function:
        if numba.config.DISABLE_JIT:  # as for a debugger
            return function
        try:
            # numba tries the package's folder, then the user's cache folder.
            kernel = numba.njit(cache=True, **_OPTIONS)(function)
        except RuntimeError:
            kernel = numba.njit(**_OPTIONS)(function)
        _compilations.extend(partial(kernel.compile, signature) for signature in signatures)
        return cast(Function, kernel)

    return decorate


def compile_declared() -> None:
    """Compile or load the kernels of all modules that have been imported."""
    for compilation in _compilations:
        compilation()
