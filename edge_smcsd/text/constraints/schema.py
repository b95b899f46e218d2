"""Prepare a JSON Schema for llguidance: refuse what it would ignore, and leave out what nobody means to allow."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...errors import InputError
from ...files import parse_json
from ..messages import check_json

MOST_PARTS = 5000
MOST_PROPERTIES = 1000
LONGEST_MINIMUM = 1000
LONGEST_PATTERN = 1000
LARGEST_COUNT = 2**20
LARGEST_NUMBER = 2**53 - 1
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
Schema = dict[str, Any]

_LEAST_COUNTS = ("minLength", "minItems", "minProperties")
_COUNTS = (*_LEAST_COUNTS, "maxLength", "maxItems", "maxProperties")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
LOWER_LIMITS = (*_LEAST_COUNTS, *_LOWER_BOUNDS)
LIMITS = (*_COUNTS, *_LOWER_BOUNDS, *_UPPER_BOUNDS)
# Keywords that hold further parts: a list of them, a map of them, or one.
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties")
_SINGLES = ("items", "additionalProperties")
_IN_PLACE = {"allOf", "anyOf", "oneOf", "$ref", "enum", "const"}
_REFUSED = ("not", "if", "contains", "dependentSchemas", "dependentRequired", "$dynamicRef")
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}
# llguidance's dates may have the year 0, and a 29th of February in any year. This leaves the rest to it.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_IN_THE_CALENDAR = f"^({_YEAR}-(1|0[^2]|02-([01]|2[0-8]))|(..{_FOURTH}|{_FOURTH}00)-02-29).*$"


class _Kind(NamedTuple):
    """What a keyword's value must be."""

    types: tuple[type, ...]
    described: str


_KINDS = {
    **dict.fromkeys(_COUNTS, _Kind((int, float), "a whole number of at least 0")),
    **dict.fromkeys((*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"), _Kind((int, float), "a number")),
    **dict.fromkeys((*_LISTS, "enum", "required"), _Kind((list,), "a list")),
    **dict.fromkeys(_MAPS, _Kind((dict,), "an object")),
    **dict.fromkeys(("$ref", "pattern", "format"), _Kind((str,), "a string")),
    "type": _Kind((str, list), f"one of {', '.join(TYPES)}, or a list of them"),
}
_NOTES = ("$schema", "$id", "$defs", "$comment", "definitions", "title", "description", "default", "examples")
_KNOWN = {*_KINDS, *_SINGLES, *_REFUSED, *_NOTES, "const", "uniqueItems", "propertyNames"}
# An escape, a class, a count or a lone brace.
_PATTERN_PART = re.compile(r"\\[pPxu]\{\w+\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{\d*,?\d*(?<!\{)\}|\{", re.S)
_CLASS_PART = re.compile(r"\\.|[\[&~]")  # an escape, or what only Rust gives a meaning within a class
_IN_RUST = {"{": r"\{", r"\Z": r"\z", r"\<": "<", r"\>": ">"}


def unusable(cause: object, field: str) -> InputError:
    return InputError(f"the schema cannot be used: {cause!s:.300}", field)


def resolved(reference: str, document: Schema) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise ValueError("only references within the schema are followed")
    found: Any = document
    try:
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"{reference:.80} refers to nothing") from None
    return found


def _fits(keyword: str, value: Any) -> bool:
    if type(value) not in _KINDS[keyword].types:
        return False
    if keyword == "type":
        kinds = value if isinstance(value, list) else [value]
        return all(kind in TYPES for kind in kinds)
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    if keyword in _COUNTS:
        return bool(0 <= value < math.inf and value % 1 == 0)
    return True


def _check(part: Schema, place: str) -> None:
    for keyword, value in part.items():
        if keyword in _REFUSED:
            raise ValueError(f"{keyword} at {place} is not supported")
        if keyword in _KINDS and not _fits(keyword, value):
            raise ValueError(f"{keyword} at {place} must be {_KINDS[keyword].described}, not {json.dumps(value):.40}")

    def check_size(keyword: str, size: float, most: int) -> None:
        if size > most:
            raise ValueError(f"{keyword} at {place} is over the limit of {most}")

    for keyword in _LEAST_COUNTS:
        check_size(keyword, part.get(keyword, 0), LONGEST_MINIMUM)
    check_size("pattern", len(part.get("pattern", "")), LONGEST_PATTERN)
    check_size("properties", len({*part.get("properties", ()), *part.get("required", ())}), MOST_PROPERTIES)


def _as_2020(part: Schema) -> None:
    """Earlier drafts' spellings, and the nulls that some clients write for absent keywords."""
    for keyword, value in list(part.items()):
        absent = value is None and keyword != "const"
        if absent or keyword in ("$schema", "$id", "x-guidance"):
            del part[keyword]
    additional_items = part.pop("additionalItems", None)
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items")
        if additional_items:
            part["items"] = additional_items
    if isinstance(part.get("required"), bool) and "properties" not in part:
        del part["required"]


def _inner_parts(part: Schema, place: str, document: Schema) -> Iterator[tuple[str, Any]]:
    """Each with its place."""
    for keyword in _SINGLES:
        if keyword in part:
            yield f"{place}/{keyword}", part[keyword]
    for keyword in _LISTS:
        for index, inner in enumerate(part.get(keyword, ())):
            yield f"{place}/{keyword}/{index}", inner
    for keyword in _MAPS:
        for name, inner in part.get(keyword, {}).items():
            yield f"{place}/{keyword}/{name}", inner
    if "$ref" in part:
        yield part["$ref"], resolved(part["$ref"], document)


def _parts(document: Schema) -> Iterator[Schema]:
    """Each part that can be reached, once, and checked."""
    waiting: list[tuple[str, Any]] = [("#", document)]
    seen: set[int] = set()
    while waiting:
        place, part = waiting.pop()
        if isinstance(part, bool) or id(part) in seen:
            continue
        if not isinstance(part, dict):
            raise ValueError(f"the part at {place} must be an object")
        seen.add(id(part))
        if len(seen) > MOST_PARTS:
            raise ValueError(f"it is too large (over {MOST_PARTS} parts)")
        _as_2020(part)
        _check(part, f"{place:.120}")
        waiting += _inner_parts(part, place, document)
        yield part


def _respelled(found: re.Match[str]) -> str:
    """Python's and JavaScript's patterns allow a few things that Rust's do not."""
    text = found[0]
    if text.startswith("["):
        return "[" + _CLASS_PART.sub(_respelled_in_class, text[1:])
    return _IN_RUST.get(text, text.replace("{,", "{0,"))


def _respelled_in_class(found: re.Match[str]) -> str:
    return _respelled(found) if found[0].startswith("\\") else "\\" + found[0]


def _within_reach(part: Schema) -> None:
    """Stopping short of a vast maximum still fits the schema."""
    for keyword, value in part.items():
        if keyword in _COUNTS:
            part[keyword] = int(min(value, LARGEST_COUNT))
        elif keyword in _UPPER_BOUNDS:
            part[keyword] = min(value, LARGEST_NUMBER)
        elif keyword in _LOWER_BOUNDS:
            part[keyword] = max(value, -LARGEST_NUMBER)
    if "pattern" in part:
        part["pattern"] = _PATTERN_PART.sub(_respelled, part["pattern"])
    patterns = part.get("patternProperties", {})
    if len(patterns) > 1:  # llguidance refuses any that overlap
        first = next(iter(patterns))
        part["patternProperties"] = {first: patterns[first]}
        part["additionalProperties"] = False


def _narrow(part: Schema) -> None:
    """Whoever lists properties or a tuple wants those and no others, although the standard would allow more."""
    for keyword, kind in {**_IMPLIED_TYPES, "pattern": "string"}.items():
        if keyword in part:
            part.setdefault("type", kind)
    speaks_of_other_properties = part.keys() & {"additionalProperties", "patternProperties", "minProperties"}
    if "properties" in part and not speaks_of_other_properties:
        unlisted = {name: True for name in part.get("required", ()) if name not in part["properties"]}
        part["properties"] = part["properties"] | unlisted
        part["additionalProperties"] = False
    speaks_of_other_items = part.keys() & {"items", "minItems", "maxItems"}
    if "prefixItems" in part and not speaks_of_other_items and False not in part["prefixItems"]:
        part["minItems"] = part["maxItems"] = len(part["prefixItems"])


def _intersects(part: Schema) -> bool:
    """Whether a value must fit several descriptions here at once."""
    descriptions = len(_IN_PLACE & part.keys())
    if _IMPLIED_TYPES.keys() & part.keys():
        descriptions += 1
    return descriptions > 1 or len(part.get("allOf", ())) > 1


def prepared(schema: Any, field: str) -> Schema:
    """A copy, which allows no more than the original but for the keywords that docs/usage.md lists."""
    check_json(schema, field)
    try:
        document = json.loads(json.dumps({} if schema is True else schema, default=dict, allow_nan=False))
        if not isinstance(document, dict):
            raise ValueError("it must be an object")
        parts = list(_parts(document))
    except ValueError as error:
        raise unusable(error, field) from None
    for part in parts:
        _within_reach(part)
    if not any(map(_intersects, parts)):  # narrowed parts could have nothing in common
        for part in parts:
            _narrow(part)
    for part in parts:
        if part.get("format") in ("date", "date-time"):
            part.setdefault("pattern", _IN_THE_CALENDAR)
    return document


def _unwrapped(schema: Any) -> Any:
    """Without OpenAI's wrappers, which may have a type and a description of their own."""
    while isinstance(schema, dict) and not schema.keys() & (_KNOWN - {"description", "type"}):
        inner = schema.get("schema", schema.get("json_schema"))
        if not isinstance(inner, dict) or schema.get("type") in TYPES:
            break
        schema = inner
    return schema


def reply_schema(schema: Any) -> Schema:
    """From a caller's `schema`, which may be "json" for any object, a pydantic model, JSON, or in OpenAI's wrapper."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str) and schema != "json":
        schema = parse_json(schema, "the schema")
    schema = _unwrapped(schema)
    if isinstance(schema, dict) and schema and not schema.keys() & _KNOWN:
        example = f"{next(iter(schema))!r:.40}"
        cause = f"it has no keyword of JSON Schema, only ones like {example}; put fields in properties"
        raise unusable(cause, "schema")
    return prepared({"type": "object"} if schema == "json" else schema, "schema")
