"""numba, with its compiled code cached even where the package folder is read-only."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
# Sums may be reordered so that they vectorise. Infinities keep their meaning: -inf marks a forbidden token.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "nogil": True, "error_model": "numpy"}


def jit(function: Function) -> Function:
    try:
        # numba tries the package's folder, then the user's cache folder.
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:
        return cast(Function, numba.njit(**_OPTIONS)(function))
