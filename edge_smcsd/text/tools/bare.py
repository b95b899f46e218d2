"""In some formats a string has no quotes, so only the tool's schema tells "3" from 3."""

from collections.abc import Iterator, Mapping
from typing import Any

from .notation import JSON, skip_space

DEEPEST_PART = 4  # of references and choices that are followed
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def types_of(parameters: Any, key: str) -> set[str]:
    """Those that the schema names for one argument."""
    return set(_types(parameters.get("properties", {}).get(key), parameters, DEEPEST_PART))


def _types(schema: Any, document: Any, depth: int) -> Iterator[str]:
    if not isinstance(schema, Mapping) or depth == 0:
        return
    named = schema.get("type", "string" if "pattern" in schema else [])
    yield from [named] if isinstance(named, str) else named
    if "enum" in schema:
        yield from map(_type_of, schema["enum"])
    elif "const" in schema:
        yield _type_of(schema["const"])
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in schema.get(keyword, ())]
    if "$ref" in schema:
        referred = document
        for step in schema["$ref"].split("/")[1:]:
            referred = referred.get(step, {})
        parts.append(referred)
    for part in parts:
        yield from _types(part, document, depth - 1)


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
