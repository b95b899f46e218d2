"""In some formats a string has no quotes, so only the tool's schema tells "3" from 3."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ..constraints.notation import JSON, skip_space
from ..constraints.parts import resolved

DEEPEST_PART = 6  # of references and choices that are followed
MOST_TYPES = 100  # that are looked at
MOST_DESCRIPTIONS = 300  # of one value. References that lead in circles would multiply them at every level
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def types_of(parameters: Any, key: str) -> set[str]:
    """Those that the schema names for one argument."""

    def descriptions(schema: Any) -> Iterator[Mapping[str, Any]]:
        return itertools.islice(_descriptions(schema, parameters, DEEPEST_PART), MOST_DESCRIPTIONS)

    parts = (part for shape in descriptions(parameters) for part in descriptions(_part_for(key, shape)))
    named = (kind for part in parts for kind in _own_types(part))
    return set(itertools.islice(named, MOST_TYPES))


def _part_for(key: str, shape: Mapping[str, Any]) -> Any:
    return (shape.get("properties") or {}).get(key, shape.get("additionalProperties"))


def _descriptions(schema: Any, document: Any, depth: int) -> Iterator[Mapping[str, Any]]:
    """The schema, and the parts that speak of the same value."""
    if not isinstance(schema, Mapping) or depth == 0:
        return
    yield schema
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in schema.get(keyword) or ()]
    if "$ref" in schema:
        with contextlib.suppress(ValueError):
            parts.append(resolved(schema["$ref"], document))
    for part in parts:
        yield from _descriptions(part, document, depth - 1)


def _own_types(schema: Mapping[str, Any]) -> set[str]:
    named = schema.get("type") or ("string" if "pattern" in schema else [])
    values = [schema["const"]] if "const" in schema else schema.get("enum") or []
    kinds = {named} if isinstance(named, str) else set(named)
    if schema.get("nullable"):
        kinds.add("null")
    return kinds | set(map(_type_of, values))


def typed(text: str, allowed: set[str]) -> Any:
    """A bare value is text, unless it spells a value of another type that the schema allows."""
    try:
        value, end = JSON.read(text, 0)
    except (ValueError, TypeError, RecursionError, SyntaxError):
        return text
    kind = _type_of(value)
    if kind == "string" or skip_space(text, end) < len(text):
        return text
    fits = kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits or "string" not in allowed else text
