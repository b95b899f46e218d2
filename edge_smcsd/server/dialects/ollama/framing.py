"""How all of Ollama's routes spell lines, errors and times."""

import math
import re
from datetime import datetime, timezone
from typing import Any

from fastapi import APIRouter

from ....errors import InputError
from ...wire import Dialect, encode, failed_text

LONGEST_DURATION = 40  # characters
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"\d+(?:\.\d+)?"
_SPAN = rf"({_NUMBER})({'|'.join(_UNITS)})"


def frame(event: Any) -> str:
    return encode(event) + "\n"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _seconds_in(text: str) -> float:
    if len(text) > LONGEST_DURATION or not re.fullmatch(rf"-?(?:(?:{_SPAN})+|{_NUMBER})", text):
        raise InputError('keep_alive must be seconds, or a duration such as "10m"', "keep_alive")
    spans = re.findall(_SPAN, text)
    if not spans:
        return float(text)
    seconds = sum(float(number) * _UNITS[unit] for number, unit in spans)
    return -seconds if text.startswith("-") else seconds


def duration(value: float | str | None) -> float | None:
    """Seconds, from a number or from text such as "1h30m". Negative means for ever."""
    if value is None:
        return None
    seconds = _seconds_in(value) if isinstance(value, str) else value
    return seconds if seconds >= 0 else math.inf


# The dialect without its routes, which themselves need it.
FRAMING = Dialect(
    router=APIRouter(),
    paths=("/api/",),
    fields={"schema": "format", "max_tokens": "num_predict"},
    error=lambda refusal: {"error": str(refusal), **failed_text(refusal)},
    stream_type="application/x-ndjson",
    frame=frame,
)
