"""Spell a function's `**settings` out at run time, for `help()` and for completion in a shell or a notebook."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from ..settings import ABOUT, TYPES

Function = TypeVar("Function", bound=Callable[..., Any])


def explained(function: Function) -> Function:
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    names = get_args(rest.annotation)[0].__annotations__
    spelled = [inspect.Parameter(n, rest.KEYWORD_ONLY, default=ABOUT[n].default, annotation=TYPES[n]) for n in names]
    vars(function)["__signature__"] = signature.replace(parameters=named + spelled)
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", *(f"{name}: {ABOUT[name]}" for name in names)])
    return function
