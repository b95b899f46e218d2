"""Prepare a JSON Schema for llguidance: refuse what it would ignore, and leave out what nobody means to allow."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ...errors import InputError
from ...files import parse_json
from ..messages import check_json

MOST_PARTS, MOST_PROPERTIES, LONGEST_MINIMUM, LONGEST_PATTERN = 5000, 1000, 1000, 1000
LARGEST_COUNT, LARGEST_NUMBER = 2**20, 2**53 - 1
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
Schema = dict[str, Any]

_COUNTS = tuple(end + what for end in ("min", "max") for what in ("Length", "Items", "Properties"))
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties")
_SINGLES = ("items", "additionalProperties")
_IN_PLACE = {"allOf", "anyOf", "oneOf", "$ref", "enum", "const"}
_REFUSED = ("not", "if", "contains", "dependentSchemas", "dependentRequired", "$dynamicRef")
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(_COUNTS, ((int, float), "a whole number of at least 0")),
    **dict.fromkeys(_BOUNDS, ((int, float), "a number")),
    **dict.fromkeys((*_LISTS, "enum", "required"), ((list,), "a list")),
    **dict.fromkeys(_MAPS, ((dict,), "an object")),
    **dict.fromkeys(("$ref", "pattern", "format"), ((str,), "a string")),
    "type": ((str, list), f"one of {', '.join(TYPES)}, or a list of them"),
}
_NOTES = ("$schema", "$id", "$defs", "$comment", "definitions", "title", "description", "default", "examples")
_KNOWN = {*_KINDS, *_SINGLES, *_REFUSED, *_NOTES, "const", "uniqueItems", "propertyNames"}
# An escape, a class, a count or a lone brace.
_PATTERN_PART = re.compile(r"\\[pPxu]\{\w+\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{\d*,?\d*(?<!\{)\}|\{", re.S)
# Little white space, so that a model cannot lose itself in it. `lenient` passes over the keywords that it lacks.
_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,20}", "lenient": True}}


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
    if type(value) not in _KINDS[keyword][0]:
        return False
    if keyword == "type":
        return all(kind in TYPES for kind in (value if isinstance(value, list) else [value]))
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    return keyword not in _COUNTS or (0 <= value < math.inf and value % 1 == 0)


def _check(part: Schema, place: str) -> None:
    for keyword, value in part.items():
        if keyword in _REFUSED:
            raise ValueError(f"{keyword} at {place} is not supported")
        if keyword in _KINDS and not _fits(keyword, value):
            raise ValueError(f"{keyword} at {place} must be {_KINDS[keyword][1]}, not {json.dumps(value):.40}")
    sizes = {name: (part.get(name, 0), LONGEST_MINIMUM) for name in _COUNTS[:3]}
    sizes["pattern"] = len(part.get("pattern", "")), LONGEST_PATTERN
    sizes["properties"] = len({*part.get("properties", ()), *part.get("required", ())}), MOST_PROPERTIES
    for keyword, (size, most) in sizes.items():
        if size > most:
            raise ValueError(f"{keyword} at {place} is over the limit of {most}")


def _as_2020(part: Schema) -> None:
    """Earlier drafts' spellings, and the nulls that some clients write for absent keywords."""
    for keyword, value in list(part.items()):
        if (value is None and keyword != "const") or keyword in ("$schema", "$id", "x-guidance"):
            del part[keyword]
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items")
        part |= {"items": part.pop("additionalItems")} if part.get("additionalItems") else {}
    part.pop("additionalItems", None)
    if isinstance(part.get("required"), bool) and "properties" not in part:
        del part["required"]


def _parts(document: Schema) -> Iterator[Schema]:
    """Each part that can be reached, once, and checked."""
    waiting, seen = [("#", document)], set[int]()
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
        waiting += [(f"{place}/{key}", part[key]) for key in _SINGLES if key in part]
        waiting += [(f"{place}/{key}/{i}", inner) for key in _LISTS for i, inner in enumerate(part.get(key, ()))]
        waiting += [(f"{place}/{key}/{name}", inner) for key in _MAPS for name, inner in part.get(key, {}).items()]
        waiting += [(part["$ref"], resolved(part["$ref"], document))] if "$ref" in part else []
        yield part


def _respelled(found: re.Match[str]) -> str:
    """Python's and JavaScript's patterns allow a few things that Rust's do not."""
    text = found[0]
    if text.startswith("["):
        return "[" + re.sub(
            r"\\.|[\[&~]", lambda inner: _respelled(inner) if inner[0][1:] else "\\" + inner[0], text[1:]
        )
    return {"{": r"\{", r"\Z": r"\z", r"\<": "<", r"\>": ">"}.get(text, text.replace("{,", "{0,"))


def _within_reach(part: Schema) -> None:
    """Stopping short of a vast maximum still fits the schema."""
    part |= {key: int(min(part[key], LARGEST_COUNT)) for key in _COUNTS if key in part}
    for key in _BOUNDS[:4]:
        if key in part:
            part[key] = min(part[key], LARGEST_NUMBER) if "aximum" in key else max(part[key], -LARGEST_NUMBER)
    if "pattern" in part:
        part["pattern"] = _PATTERN_PART.sub(_respelled, part["pattern"])
    if len(patterns := part.get("patternProperties", {})) > 1:  # llguidance refuses any that overlap
        part |= {"patternProperties": dict([next(iter(patterns.items()))]), "additionalProperties": False}


def _narrow(part: Schema) -> None:
    """Whoever lists properties or a tuple wants those and no others, although the standard would allow more."""
    if kind := next((kind for key, kind in {**_IMPLIED_TYPES, "pattern": "string"}.items() if key in part), None):
        part.setdefault("type", kind)
    if "properties" in part and not part.keys() & {"additionalProperties", "patternProperties", "minProperties"}:
        unlisted = {name: True for name in part.get("required", ()) if name not in part["properties"]}
        part |= {"properties": part["properties"] | unlisted, "additionalProperties": False}
    if (
        "prefixItems" in part
        and not part.keys() & {"items", "minItems", "maxItems"}
        and False not in part["prefixItems"]
    ):
        part |= dict.fromkeys(("minItems", "maxItems"), len(part["prefixItems"]))


def _intersects(part: Schema) -> bool:
    combined = len(_IN_PLACE & part.keys()) + bool(_IMPLIED_TYPES.keys() & part.keys())
    return combined > 1 or len(part.get("allOf", ())) > 1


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
    for part in () if any(map(_intersects, parts)) else parts:  # narrowed parts could have nothing in common
        _narrow(part)
    return document


def json_rule(schema: Schema) -> str:
    """The body of a Lark rule."""
    return f"%json {json.dumps(schema | _OPTIONS)}"


def reply_schema(schema: Any) -> Schema:
    """From a caller's `schema`, which may be "json" for any object, a pydantic model, JSON, or in OpenAI's wrapper."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str) and schema != "json":
        schema = parse_json(schema, "the schema")
    while isinstance(schema, dict) and not schema.keys() & (_KNOWN - {"description", "type"}):
        inner = schema.get("schema", schema.get("json_schema"))
        if not isinstance(inner, dict) or schema.get("type") in TYPES:
            break
        schema = inner
    if isinstance(schema, dict) and schema and not schema.keys() & _KNOWN:
        example = f"{next(iter(schema))!r:.40}"
        raise unusable(
            f"it has no keyword of JSON Schema, only ones like {example}; put fields in properties", "schema"
        )
    return prepared({"type": "object"} if schema == "json" else schema, "schema")
