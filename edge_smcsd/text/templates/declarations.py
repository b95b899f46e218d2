"""Tools' schemas for templates that write them in a notation of their own, and know little of JSON Schema."""

import json
from collections.abc import Mapping
from typing import Any

from ..constraints.parts import resolved
from ..messages import Message

MOST_INLINED = 200  # references of one tool. Any further ones, and those that lead in a circle, show as objects
DEEPEST_PART = 16
_CHOICES = ("anyOf", "oneOf", "allOf")


def _with_one_type(part: dict[str, Any]) -> None:
    """Hermes's template never ends on null, or on a list of types."""
    named = part.get("type")
    if named != "null" and not isinstance(named, list):
        return
    del part["type"]
    kinds = [kind for kind in named if kind != "null"] if isinstance(named, list) else []
    if len(kinds) == 1:
        part["type"] = kinds[0]
    elif kinds:
        part["oneOf"] = [{"type": kind} for kind in kinds]
    if "null" in named:
        part["nullable"] = True


class _Simplifier:
    def __init__(self, document: Mapping[str, Any]) -> None:
        self._document = document
        self._inlined = 0

    def part(self, given: Any, within: tuple[str, ...] = (), depth: int = 0) -> dict[str, Any]:
        """`within`: the references that led here."""
        if not isinstance(given, Mapping) or depth > DEEPEST_PART:
            return {}
        part = {key: value for key, value in given.items() if key not in ("$defs", "definitions")}
        if isinstance(reference := part.pop("$ref", None), str):
            return self.part(self._referred(reference, within) | part, (*within, reference), depth + 1)
        for keyword in part.keys() & _CHOICES:
            options = [one for one in part[keyword] or () if one not in ({"type": "null"}, {"not": {}})]
            if len(options) == 1:  # an optional value
                del part[keyword]
                return self.part(part, within, depth + 1) | self.part(options[0], within, depth + 1)
            part[keyword] = [self.part(one, within, depth + 1) for one in options]
        _with_one_type(part)
        if isinstance(part.get("properties"), Mapping):
            part["properties"] = {name: self.part(one, within, depth + 1) for name, one in part["properties"].items()}
        if "items" in part:
            part["items"] = self.part(part["items"], within, depth + 1)
        if "default" in part and part.keys() & {"enum", "oneOf"} and not isinstance(part["default"], str):
            part["default"] = json.dumps(part["default"])  # gpt-oss adds it to a text
        return part

    def _referred(self, reference: str, within: tuple[str, ...]) -> dict[str, Any]:
        self._inlined += 1
        if reference in within or self._inlined > MOST_INLINED:
            return {"type": "object"}
        referred = resolved(reference, self._document)
        return dict(referred) if isinstance(referred, Mapping) else {}


def simplified(tool: Message) -> Message:
    """Only to be shown. A schema that is no proper one is left to the template."""
    parameters = tool["function"]["parameters"]
    try:
        simple = _Simplifier(parameters).part(parameters)
    except (ValueError, TypeError):
        return tool
    return {**tool, "function": {**tool["function"], "parameters": simple}}
