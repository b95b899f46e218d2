"""A relaxed schema as a choice among simple ones, for the grammars that we spell out ourselves."""

from collections.abc import Iterator
from typing import Any

from .parts import Schema, resolved
from .schema import LEAST_COUNTS, LOWER_BOUNDS, MOST_COUNTS, UPPER_BOUNDS

MOST_STEPS = 100_000
_TIGHTER = dict.fromkeys((*LEAST_COUNTS, *LOWER_BOUNDS), max) | dict.fromkeys((*MOST_COUNTS, *UPPER_BOUNDS), min)


class Alternatives:
    def __init__(self, document: Schema) -> None:
        self._document = document  # that references point into
        self._steps = 0

    def of(self, schema: Any) -> Iterator[Schema]:
        """Each has one type at most, and neither references nor choices."""
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise ValueError("it is too large")
        if isinstance(schema, bool):
            if schema:
                yield {}
            return
        keyword = next((key for key in ("$ref", "allOf", "anyOf") if key in schema), None)
        if keyword:
            yield from self._without(keyword, schema)
        elif isinstance(schema.get("type"), list):
            for kind in schema["type"]:
                yield schema | {"type": kind}
        else:
            yield schema

    def _without(self, keyword: str, schema: Schema) -> Iterator[Schema]:
        """The alternatives, once each of this keyword's parts is merged with the rest of the schema."""
        rest = {key: value for key, value in schema.items() if key != keyword}
        parts = [resolved(schema["$ref"], self._document)] if keyword == "$ref" else schema[keyword]
        if keyword == "allOf" and len(parts) > 1:
            rest["allOf"] = parts[1:]
            parts = parts[:1]
        for part in parts:
            for alternative in self.of(part):
                yield from self.of(_merged(alternative, rest))


def _common_types(ours: str | list[str], theirs: str | list[str]) -> list[str]:
    def listed(named: str | list[str]) -> set[str]:
        kinds = {named} if isinstance(named, str) else set(named)
        return kinds | {"integer"} if "number" in kinds else kinds

    common = listed(ours) & listed(theirs)
    return sorted(common - {"integer"} if "number" in common else common)


def _merged(first: Schema, second: Schema) -> Schema:
    """What fits both fits this. Of two keywords of one name that cannot be joined, the second stands."""
    merged = first | second
    for key in first.keys() & second.keys():
        ours = first[key]
        theirs = second[key]
        if key == "properties":
            in_both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            merged[key] = ours | theirs | in_both
        elif key == "required":
            merged[key] = ours + theirs
        elif key == "type":
            merged[key] = _common_types(ours, theirs)
        elif key == "enum":
            merged[key] = [value for value in ours if value in theirs]
        elif key in _TIGHTER:
            merged[key] = _TIGHTER[key](ours, theirs)
    return merged
