"""The sampling settings that a model's makers put in its file."""

import contextlib
from typing import Any

from ..errors import InputError
from ..llama.gguf.header import Header
from ..settings import Sampling, parse

_PREFIX = "general.sampling."
_NAMES = {"temp": "temperature", "penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"}


def sampling_defaults(header: Header) -> dict[str, Any]:
    """Those that we lack, or that are out of range, are left out."""
    defaults: dict[str, Any] = {}
    for key, value in header.metadata.items():
        if key.startswith(_PREFIX) and isinstance(value, int | float):
            name = key.removeprefix(_PREFIX)
            with contextlib.suppress(InputError):
                defaults |= parse(Sampling, {_NAMES.get(name, name): round(value, 6)})  # they are stored as float32
    return defaults
