"""A caller's own check, in the one shape that rules have too."""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...errors import EdgeError, InputError
from ...smc.choice import Judgement

Judge = Callable[[str], Judgement]


class Steering(Protocol):
    """Each gives a bool or a log weight."""

    def prefix(self, text: str, /) -> bool | float: ...

    def complete(self, text: str, /) -> bool | float: ...


OwnCheck = Callable[[str], Any] | Steering


class Check(NamedTuple):
    complete: Judge
    prefix: Judge | None = None  # it fails only a text that nothing could follow to pass


def failure(fault: str) -> Judgement:
    return Judgement(log_weight=-math.inf, faults=(fault,))


def together(judgements: Iterable[Judgement]) -> Judgement:
    """Their weights multiply."""
    parts = list(judgements)
    return Judgement(
        log_weight=sum(part.log_weight for part in parts),
        graded=any(part.graded for part in parts),
        faults=tuple(fault for part in parts for fault in part.faults),
    )


def called(function: Callable[[str], Any], text: str, field: str) -> Any:
    """Whatever the caller's function does, only its own reply fails."""
    try:
        return function(text)
    except EdgeError:
        raise
    except BaseException as error:  # even sys.exit, which would only end our thread
        raise InputError(f"the {field} raised {error!r:.200}", field) from error


def _judged(function: Callable[[str], Any], text: str) -> Judgement:
    value = called(function, text, "check")
    if isinstance(value, Judgement):
        return value
    if value is None or isinstance(value, bool | np.bool_ | re.Match):  # so that a pattern's `search` is a check
        return Judgement() if value else failure("the check fails")
    if not isinstance(value, Real) or not float(value) < math.inf:
        raise InputError(f"the check must give a bool or a log weight, not {value!r:.80}", "check")
    log_weight = float(value)
    return Judgement(log_weight, graded=True) if log_weight > -math.inf else failure("the check fails")


def own_check(check: Any) -> Check:
    prefix = getattr(check, "prefix", None)
    complete = getattr(check, "complete", check if callable(check) else prefix)
    if not callable(complete):
        raise InputError("check must be a function of the text, or have the methods prefix and complete", "check")
    return Check(complete=partial(_judged, complete), prefix=partial(_judged, prefix) if callable(prefix) else None)
