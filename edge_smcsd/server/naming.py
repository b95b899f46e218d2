"""Settings as a suffix on a model's name, as in `smollm2+vote+particles=8`, for clients that cannot add a field."""

import re
from typing import Any, NamedTuple

from ..errors import InputError
from ..settings import LISTS, Settings, parse

_BARE = {"vote": "number"}  # what a setting without a value means
_OF_THE_DIALECT = ("logprobs", "logit_bias")
_NAMES = "|".join(name.replace("_", "[-_]") for name in Settings.__annotations__ if name not in _OF_THE_DIALECT)
# A plus parts the name only before a setting, so a file's name or a regular expression may hold others.
_SEPARATOR = re.compile(rf"\+(?=(?:{_NAMES})(?:[=+]|$))")


class Named(NamedTuple):
    model: str
    parts: list[str]

    @property
    def settings(self) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for part in self.parts:
            spelled, has_value, text = part.partition("=")
            name = spelled.replace("-", "_")
            if not has_value and name not in _BARE:
                raise InputError(f"model: +{spelled} needs a value, as in +{spelled}=…", "model")
            value = parse(Settings, {name: text if has_value else _BARE[name]})[name]
            given[name] = [*given.get(name, ()), *value] if name in LISTS else value
        return given


def named(text: str | None) -> Named:
    # Ollama's clients add the tag to any name.
    model, *parts = _SEPARATOR.split((text or "").removesuffix(":latest"))
    return Named(model if parts else text or "", parts)
