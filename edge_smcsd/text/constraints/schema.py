"""Read a caller's JSON Schema, of any draft, into one normal form: 2020-12, no notes, and numbered definitions."""

import functools
import json
import math
from typing import Any, NamedTuple

from ...errors import InputError
from ...files import parse_json
from ...settings import FORMS
from ..messages import check_json
from .parts import DEFINITIONS, IN_PLACE, LISTS, MAPS, SINGLES, Schema, inner_parts, resolved
from .patterns import respelled

MOST_PARTS = 5000
MOST_PROPERTIES = 1000
MOST_CHOICES = 50_000
MOST_FOR_ONE_VALUE = 100_000  # parts, counted as often as references lead to them
LONGEST_MINIMUM = 1000
LONGEST_PATTERN = 2000
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
SELF_REFERENCE = "it refers to itself before any text"

LEAST_COUNTS = ("minLength", "minItems", "minProperties")
MOST_COUNTS = ("maxLength", "maxItems", "maxProperties")
LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_COUNTS = (*LEAST_COUNTS, *MOST_COUNTS, "minContains", "maxContains")


class _Kind(NamedTuple):
    """What a keyword's value must be."""

    types: tuple[type, ...]
    described: str


_KINDS = {
    **dict.fromkeys(_COUNTS, _Kind((int, float), "a whole number of at least 0")),
    **dict.fromkeys((*LOWER_BOUNDS, *UPPER_BOUNDS, "multipleOf"), _Kind((int, float), "a number")),
    **dict.fromkeys((*LISTS, "enum", "required"), _Kind((list,), "a list")),
    **dict.fromkeys((*MAPS, "dependentRequired"), _Kind((dict,), "an object")),
    **dict.fromkeys(("$ref", "pattern", "format"), _Kind((str,), "a string")),
    "uniqueItems": _Kind((bool,), "true or false"),
    "type": _Kind((str, list), f"one of {', '.join(TYPES)}, or a list of them"),
}
_RULES = {*_KINDS, *SINGLES, "const"}
_REFUSED = ("$dynamicRef", "$recursiveRef")
_NOTES = ("$schema", "$id", "$defs", "$comment", "definitions", "title", "description", "default", "examples")
_KNOWN = {*_RULES, *_REFUSED, *_NOTES, "dependencies"}


def unusable(cause: object, field: str) -> InputError:
    return InputError(f"the {field if field in FORMS else 'schema'} cannot be used: {cause!s:.300}", field)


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

    for keyword in LEAST_COUNTS:
        check_size(keyword, part.get(keyword, 0), LONGEST_MINIMUM)
    check_size("enum", len(part.get("enum", ())), MOST_CHOICES)
    check_size("pattern", max(map(len, [part.get("pattern", ""), *part.get("patternProperties", ())])), LONGEST_PATTERN)
    check_size("properties", len({*part.get("properties", ()), *part.get("required", ())}), MOST_PROPERTIES)


def _as_2020(given: Schema) -> Schema:
    """Earlier drafts' spellings, and the nulls that some clients write for absent keywords."""
    part = {keyword: value for keyword, value in given.items() if value is not None or keyword == "const"}
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items")
        if "additionalItems" in part:
            part["items"] = part["additionalItems"]
    if isinstance(part.get("required"), bool):
        del part["required"]
    for bound, exclusive in (LOWER_BOUNDS, UPPER_BOUNDS):
        if part.get(exclusive) is True and bound in part:
            part[exclusive] = part.pop(bound)
        elif part.get(exclusive) is False:
            del part[exclusive]
    if isinstance(dependencies := part.get("dependencies"), dict):
        part["dependentRequired"] = {name: one for name, one in dependencies.items() if isinstance(one, list)}
        part["dependentSchemas"] = {name: one for name, one in dependencies.items() if not isinstance(one, list)}
    return part


def _tidy(part: Schema) -> None:
    """The validator insists on what the standard says of repeats and empty lists."""
    for keyword in ("required", "type"):
        if isinstance(part.get(keyword), list):
            part[keyword] = list(dict.fromkeys(part[keyword]))
    for keyword in ("prefixItems", "allOf"):
        if part.get(keyword) == []:
            del part[keyword]
    for keyword in part.keys() & _COUNTS:
        part[keyword] = int(part[keyword])
    if "pattern" in part:
        part["pattern"] = respelled(part["pattern"])
    if "patternProperties" in part:
        part["patternProperties"] = {respelled(key): inner for key, inner in part["patternProperties"].items()}


class _Reader:
    def __init__(self, document: Schema) -> None:
        self._document = document
        self._references: list[str] = []  # a definition is named by its place here
        self._numbers: dict[str, int] = {}
        self._parts = 0

    def whole(self) -> Schema:
        root = self._part(self._document, "#")
        definitions = {}
        for number, reference in enumerate(self._references):  # it grows meanwhile
            definitions[str(number)] = self._part(resolved(reference, self._document), reference)
        return {**root, "$defs": definitions}

    def _part(self, given: Any, place: str) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"the part at {place:.120} must be an object")
        self._parts += 1
        if self._parts > MOST_PARTS:
            raise ValueError(f"it is too large (over {MOST_PARTS} parts)")
        modern = _as_2020(given)
        _check(modern, f"{place:.120}")
        rules = (keyword for keyword in modern if keyword in _RULES)
        part = {keyword: self._value(keyword, modern[keyword], f"{place}/{keyword}") for keyword in rules}
        _tidy(part)
        return {"anyOf": [part, {"type": "null"}]} if given.get("nullable") is True else part  # OpenAPI's

    def _value(self, keyword: str, value: Any, place: str) -> Any:
        if keyword in SINGLES:
            return self._part(value, place)
        if keyword in LISTS:
            return [self._part(inner, f"{place}/{index}") for index, inner in enumerate(value)]
        if keyword in MAPS:
            return {name: self._part(inner, f"{place}/{name}") for name, inner in value.items()}
        if keyword != "$ref":
            return value
        if value not in self._numbers:
            self._numbers[value] = len(self._references)
            self._references.append(value)
        return f"{DEFINITIONS}{self._numbers[value]}"


def _check_references(document: Schema) -> None:
    """A few definitions that each use the next one twice would take a validator for ever."""

    @functools.cache
    def size_of_definition(reference: str) -> int:
        return size(resolved(reference, document))

    def size(part: Any) -> int:
        if isinstance(part, bool):
            return 1
        referred = size_of_definition(part["$ref"]) if "$ref" in part else 0
        return 1 + referred + sum(map(size, inner_parts(part, IN_PLACE)))

    if max(map(size, [document, *document["$defs"].values()])) > MOST_FOR_ONE_VALUE:
        raise ValueError(f"it is too large (over {MOST_FOR_ONE_VALUE} parts for one value)")


def normal(schema: Any, field: str) -> Schema:
    """A copy that allows the same values."""
    check_json(schema, field)
    try:
        document = json.loads(json.dumps({} if schema is True else schema, default=dict, allow_nan=False))
        if not isinstance(document, dict):
            raise ValueError("it must be an object")
        document = _Reader(document).whole()
        _check_references(document)
    except ValueError as error:
        raise unusable(error, field) from None
    except RecursionError:
        raise unusable(SELF_REFERENCE, field) from None
    return dict(document)


def _unwrapped(schema: Any) -> Any:
    """Without OpenAI's wrappers, which may have a type and a description of their own."""
    while isinstance(schema, dict) and not schema.keys() & (_KNOWN - {"description", "type"}):
        inner = schema.get("schema", schema.get("json_schema"))
        if not isinstance(inner, dict) or schema.get("type") in TYPES:
            break
        schema = inner
    return schema


def reply_schema(schema: Any) -> Any:
    """From a caller's `schema`, which may be "json" for any object, JSON, or in OpenAI's wrapper."""
    if schema == "json":
        return {"type": "object"}
    if isinstance(schema, str):
        schema = parse_json(schema, "the schema")
    schema = _unwrapped(schema)
    if isinstance(schema, dict) and schema and not schema.keys() & _KNOWN:
        example = f"{next(iter(schema))!r:.40}"
        cause = f"it has no keyword of JSON Schema, only ones like {example}; put fields in properties"
        raise unusable(cause, "schema")
    return schema
