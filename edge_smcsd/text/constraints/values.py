"""The grammar of a schema's values in one notation.

llguidance spells JSON, but only with properties in the schema's order. So it gets the parts in which order is no
matter. This spells the objects and lists around them, and the notations that are not JSON.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import string_formats
from .alternatives import Alternatives
from .lark import Rules, any_of, json_rule, literal, regex
from .members import BITS, Member, in_any_order
from .notation import JSON, PYTHON, Notation
from .parts import Schema, reachable, standalone
from .schema import TYPES

BARE_KEY = r"""/[^\s"'<>(){}\[\]:,=]([^\n"<>(){}\[\]:,=]{0,126}[^\s"<>(){}\[\]:,=])?/"""
_JSON_KEY = r'/([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*/'
# Some templates escape no quote, so one ends the string only where a value can end.
_SINGLE_QUOTED = r"""/'([^'\\]|\\.|'[^,:)\]}\s'\\]|' [^,:)\]}\s'\\])*'/"""
_ONLY_VALUES: dict[str | None, list[Any]] = {"boolean": [True, False], "null": [None]}
_STRING_RULES = {"pattern", "format", "minLength", "maxLength"}


class Pairs(NamedTuple):
    """How an object's members are spelled. The texts are Lark's."""

    up_to_value: Callable[[str], str]  # around a key
    key: Callable[[str], str]  # for a listed name
    any_key: str
    separator: str
    value: Callable[[Any], str]  # for a schema


def choices_of(schema: Schema) -> list[Any] | None:
    """Of an alternative that allows only so many values."""
    if "const" in schema:
        return [schema["const"]]
    return schema.get("enum", _ONLY_VALUES.get(schema.get("type")))


def _unanchored(pattern: str) -> str:
    return regex(pattern.removeprefix("^").removesuffix("$"))


def _without(marker: str) -> str:
    """Any text in which it does not stand. Its first character must not recur in it.

    A complement would be shorter, but beside a long limit llguidance does not see when that has failed.
    """
    first, *rest = (f"\\x{ord(character):02x}" for character in marker)
    other = f"[^{first}]*"
    # After each first character, the text stops short of the rest or departs from it.
    partings = [f"{''.join(rest[:matched])}([^{first}{wanted}]{other})?" for matched, wanted in enumerate(rest)]
    return f"/{other}({first}({'|'.join(partings)}))*/" if rest else f"/{other}/"


def unescaped_text(schema: Schema, marker: str) -> str:
    """A string's characters where nothing is escaped, and so the marker that ends it cannot stand."""
    lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    conditions = [f"/(?s:.{{{lengths}}})/", _without(marker)]
    if "pattern" in schema:
        conditions.append(_unanchored(schema["pattern"]))
    if "format" in schema:
        conditions.append(regex(string_formats.ROUGH[schema["format"]]))
    return f"({' & '.join(conditions)})"


class Values:
    """Its methods add the rules that they need, and give an expression that refers to them."""

    def __init__(self, rules: Rules, document: Schema, notation: Notation, required_in_order: bool = False) -> None:
        """`document` is relaxed. With `required_in_order`, only optional properties may move."""
        self.alternatives = Alternatives(document).of
        self._rules = rules
        self._document = document
        self._notation = notation
        self._required_in_order = required_in_order
        self._gap = "GAP?" if notation.escapes else ""
        self._names: dict[str, str] = {}  # of the rule for each schema
        self._unbuilt: deque[tuple[str, Any]] = deque()  # not by recursion, since references may go thousands deep

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key in self._names:
            return self._names[key]
        name = self._names[key] = self._rules.reserve()
        is_outermost = not self._unbuilt
        self._unbuilt.append((name, schema))
        while is_outermost and self._unbuilt:
            self._build(*self._unbuilt[0])
            self._unbuilt.popleft()
        return name

    def _build(self, name: str, schema: Any) -> None:
        if self._notation is JSON and not self._has_free_order(schema):
            options = [self._json(schema)]
        else:
            options = [option for one in self.alternatives(schema) for option in self._options(one)]
        if not options:
            raise ValueError("a part of it allows no value")
        self._rules.define(name, any_of(options))

    def _has_free_order(self, schema: Any) -> bool:
        """Whether some object within may have several properties, of which one may move."""
        names: set[str] = set()
        may_move = not self._required_in_order
        for part in reachable([schema], self._document):
            listed = part.get("properties", {}).keys()
            required = set(part.get("required", ()))
            names |= listed | required
            may_move = may_move or bool(listed - required)
            if may_move and len(names) > 1:
                return True
        return False

    def _json(self, schema: Any) -> str:
        if schema is False:
            raise ValueError("a part of it allows no value")
        return self._rules.rule(json_rule(standalone({} if schema is True else schema, self._document)))

    def _options(self, schema: Schema) -> Iterator[str]:
        """The ways to spell a value of one alternative."""
        notation = self._notation
        kind = schema.get("type")
        choices = choices_of(schema)
        if notation is JSON and self._is_better_left(schema):
            yield self._json(schema)
        elif choices:
            yield self._rules.lexeme(any_of([literal(text) for value in choices for text in notation.spellings(value)]))
        elif choices is not None:
            return
        elif kind is None:
            for any_kind in TYPES:
                yield from self._options(schema | {"type": any_kind})
        elif kind == "object":
            yield f'"{{" {self.members(schema, self._pairs())} {self._mark("}")}'
        elif kind == "array":
            yield f"{self._rules.lexeme(literal('['), self._gap)} {self._items(schema)} {self._mark(']')}"
        elif kind == "string":
            yield from self._strings(schema)
        else:
            yield self._json(schema)

    def _is_better_left(self, schema: Schema) -> bool:
        """To llguidance, which can count properties."""
        if schema.get("type", "object") not in ("object", "array") or choices_of(schema):
            return True
        return bool(schema.keys() & {"minProperties", "maxProperties"}) or len(schema.get("required", ())) > BITS

    def _mark(self, text: str) -> str:
        return self._rules.lexeme(self._gap, literal(text))

    def _strings(self, schema: Schema) -> Iterator[str]:
        def between(quote: str) -> str:
            return self._rules.lexeme(literal(quote), unescaped_text(schema, quote), literal(quote))

        if not self._notation.escapes:
            yield between(self._notation.quote)
            return
        yield self._json(schema)
        if self._notation is PYTHON:
            yield between("'") if schema.keys() & _STRING_RULES else _SINGLE_QUOTED

    def _pairs(self) -> Pairs:
        notation = self._notation

        def up_to_value(key: str) -> str:
            if not notation.escapes:
                return f'{key} ":"'
            quoted = [f'"\\"" {key} "\\""']
            if notation is PYTHON:
                quoted.append(f'''"'" ({key} & /[^']*/) "'"''')
            return f'GAP? {any_of(quoted)} GAP? ":" GAP?'

        return Pairs(
            up_to_value=up_to_value,
            key=lambda name: literal(JSON.write(name)[1:-1] if notation.escapes else name),
            any_key=_JSON_KEY if notation.escapes else BARE_KEY,
            separator=self._mark(","),
            value=self.value,
        )

    def members(self, schema: Schema, pairs: Pairs) -> str:
        """Of an alternative that is an object."""
        required = set(schema.get("required", ()))
        unlisted = schema.get("additionalProperties", True)
        patterned = schema.get("patternProperties", {})
        properties = dict(schema.get("properties", {}))
        for name in schema.get("required", ()):
            properties.setdefault(name, True if patterned else unlisted or True)

        def pair(key: str, inner: Any) -> str:
            return f"{self._rules.lexeme(pairs.up_to_value(key))} {pairs.value(inner)}"

        members = [
            Member(pair(pairs.key(name), inner), required=name in required)
            for name, inner in properties.items()
            if name in required or self.allows_any(inner)
        ]
        listed = list(filter(None, map(pairs.key, properties)))
        other_key = f"{pairs.any_key} & ~{any_of(listed)}" if listed else pairs.any_key
        for pattern, inner in patterned.items():
            if self.allows_any(inner):
                members.append(Member(pair(f"({other_key} & {_unanchored(pattern)})", inner), repeats=True))
        if self.allows_any(unlisted):
            members.append(Member(pair(f"({other_key})", unlisted), repeats=True))
        return in_any_order(self._rules, members, pairs.separator, self._required_in_order)

    def allows_any(self, schema: Any) -> bool:
        return next(self.alternatives(schema), None) is not None

    def _items(self, schema: Schema) -> str:
        comma = self._rules.lexeme(self._gap, literal(","), self._gap)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        prefix = schema.get("prefixItems", [])[:most]
        item = schema.get("items", True)
        if most == len(prefix) or not self.allows_any(item):
            rest = ""
        else:
            prefix = prefix or [item]
            most_more = "" if most is None else most - len(prefix)
            rest = (
                f"({comma} {self.value(item)}){{{max(0, least - len(prefix))},{most_more}}}" if most_more != 0 else ""
            )
        # From the last item back, since a list may end after any that is not needed.
        for index, inner in reversed(list(enumerate(prefix))):
            if index >= least and not self.allows_any(inner):
                rest = ""
                continue
            from_here = f"{comma if index else ''} {self.value(inner)} {rest}"
            rest = self._rules.rule(from_here if index < least else f"({from_here})?")
        return rest
