"""What a grammar can hold of a normal schema. The rest is left out, and checked when the reply ends."""

import copy
import functools
import json
from typing import Any

from . import string_formats
from .lark import grammar_of, json_rule
from .parts import Schema, reachable, resolved
from .patterns import whole
from .schema import LOWER_BOUNDS, MOST_COUNTS, UPPER_BOUNDS

LARGEST_COUNT = 2**20
LARGEST_NUMBER = 2**53 - 1
_ONLY_CHECKED = (
    *("not", "if", "then", "else"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_DESCRIPTIONS = {"allOf", "anyOf", "oneOf", "$ref", "enum", "const", "if", "dependentSchemas", "dependentRequired"}
IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}


def relaxed(schema: Schema) -> Schema:
    """Its patterns are for whole strings, as `^…$`."""
    document = copy.deepcopy(schema)
    parts = list(reachable([document], document))
    # Narrowed parts could have nothing in common.
    intersected = {id(part) for part in reachable(filter(_intersects, parts), document)}
    for part in parts:
        _hold_names(part, document)
    for part in parts:
        if id(part) not in intersected:
            _narrow(part)
        _simplify(part)
        _within_reach(part)
        _hold_patterned_properties(part)
        _hold_string(part)
    return document


def _intersects(part: Schema) -> bool:
    """Whether a value must fit several descriptions here at once."""
    descriptions = len(_DESCRIPTIONS & part.keys())
    if IMPLIED_TYPES.keys() & part.keys():
        descriptions += 1
    return descriptions > 1 or len(part.get("allOf", ())) > 1


def _narrow(part: Schema) -> None:
    """Whoever lists properties or a tuple wants those and no others, although the standard would allow more."""
    for keyword, kind in {**IMPLIED_TYPES, "pattern": "string"}.items():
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


def _hold_names(part: Schema, document: Schema) -> None:
    """`propertyNames` of a map, in the keywords that a grammar knows."""
    names = part.pop("propertyNames", True)
    while isinstance(names, dict) and "$ref" in names:
        names = resolved(names["$ref"], document)
    if not isinstance(names, dict) or "patternProperties" in part:
        return
    value = part.get("additionalProperties", True)
    listed = part.get("properties", {})
    choices = [names["const"]] if "const" in names else names.get("enum")
    if choices is not None:
        part["properties"] = listed | {name: value for name in choices if isinstance(name, str) and name not in listed}
    elif pattern := _pattern_of_names(names):
        part["patternProperties"] = {pattern: value}
    else:
        return
    part["additionalProperties"] = False


def _pattern_of_names(names: Schema) -> str | None:
    if "pattern" in names:
        return str(names["pattern"])
    if known := (string_formats.OWN | string_formats.ROUGH).get(names.get("format", "")):
        return f"^({known})$"
    if names.keys() & {"minLength", "maxLength"}:
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _simplify(part: Schema) -> None:
    if part.get("not") in ({}, True) or part.get("enum") == []:  # zod's way to say "absent", and its `never`
        part.clear()
        part["allOf"] = [False]
    for keyword in _ONLY_CHECKED:
        part.pop(keyword, None)
    if "oneOf" in part and "anyOf" in part:
        part["allOf"] = [*part.get("allOf", ()), {"anyOf": part.pop("oneOf")}]
    elif "oneOf" in part:
        part["anyOf"] = part.pop("oneOf")


def _within_reach(part: Schema) -> None:
    """A vast limit would make a vast grammar."""
    for keyword in part.keys() & MOST_COUNTS:
        if part[keyword] > LARGEST_COUNT:
            del part[keyword]
    for keyword in part.keys() & {*LOWER_BOUNDS, *UPPER_BOUNDS}:
        outward = part[keyword] if keyword in UPPER_BOUNDS else -part[keyword]
        if outward > LARGEST_NUMBER:
            del part[keyword]


def _hold_patterned_properties(part: Schema) -> None:
    """llguidance refuses patterns that overlap, so they become one."""
    patterned = part.pop("patternProperties", None)
    if not patterned:
        return
    key = "^(?:" + "|".join(whole(pattern).pattern for pattern in patterned) + ")$"
    values = list(patterned.values())
    if _compiles({"pattern": key}):
        part["patternProperties"] = {key: values[0] if len(values) == 1 else {"anyOf": values}}
    else:
        part["additionalProperties"] = True


def _hold_string(part: Schema) -> None:
    """A pattern for the whole string tells what its library means by the format: zod's times have no zone."""
    name = part.pop("format", "")
    given = whole(part.pop("pattern")) if "pattern" in part else None
    by_pattern = {"pattern": f"^{given.pattern}$"} if given else {}
    by_format: Schema = {}
    if given and given.anchored:
        if name in ("date", "date-time"):
            by_format = {"pattern": f"^{string_formats.DATE}(?s:.*)$"}
    elif name in string_formats.OWN:
        by_format = {"pattern": f"^({string_formats.OWN[name]})$"}
    elif name in string_formats.ROUGH:
        by_format = {"format": name}

    both = by_format | by_pattern
    if "pattern" in by_format and by_pattern:
        both["allOf"] = [*part.get("allOf", ()), by_format]
    lengths = {keyword: part[keyword] for keyword in part.keys() & {"minLength", "maxLength"}}
    for rules in filter(None, [both, by_pattern, by_format]):
        own = rules | {"allOf": [by_format]} if "allOf" in rules else rules
        if _compiles(own | lengths):
            part.update(rules)
            return


def _compiles(rules: dict[str, Any]) -> bool:
    return _is_valid(json.dumps({"type": "string", **rules}, sort_keys=True))


@functools.lru_cache(256)
def _is_valid(schema: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(grammar_of("value", {"value": json_rule(json.loads(schema))}))
