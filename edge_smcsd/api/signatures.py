"""Spell a function's `**settings` out at run time, for `help()` and for completion in a shell or a notebook."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from ..settings import ABOUT, TYPES

Function = TypeVar("Function", bound=Callable[..., Any])


def explained(function: Function) -> Function:
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    (group,) = get_args(rest.annotation)  # as in Unpack[Settings]
    lines = [inspect.getdoc(function) or ""]
    for name in group.__annotations__:
        about = ABOUT[name]
        named.append(inspect.Parameter(name, rest.KEYWORD_ONLY, default=about.default, annotation=TYPES[name]))
        lines.append(f"{name}: {about}")
    vars(function)["__signature__"] = signature.replace(parameters=named)
    function.__doc__ = "\n".join(lines)
    return function
