"""Lark grammars for a tool call in its model's format.

JSON is left to llguidance. This spells what formats have beside it: tags, bare strings and Gemma's containers.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import InputError
from ..constraints.lark import grammar_of, json_rule, leading, literal
from ..constraints.schema import LIMITS, LOWER_LIMITS, MOST_PARTS, TYPES, Schema, prepared, resolved, unusable
from .formats import PLAIN, CallFormat, words
from .notation import PYTHON

LONGEST_GRAMMAR = 8 << 20  # characters
STEP_COST = LONGEST_GRAMMAR // (
    20 * MOST_PARTS
)  # even a step that writes nothing counts, so that none can go on for ever
_DATE = r"[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_ONLY_VALUES: dict[str | None, list[Any]] = {"boolean": [True, False], "null": [None]}
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength"}
_SINGLE_QUOTED = r"/'([^'\\]|\\.)*'/"


def _optional_text(text: str) -> str:
    return literal(text) if text else ""


class _Builder:
    """Its methods add the rules that they need, and give an expression that refers to them."""

    def __init__(self, form: CallFormat) -> None:
        self._form = form
        self._notation = form.notation
        self._rules: dict[str, str] = {}
        self._values: dict[tuple[str, bool], str] = {}  # the rule for each schema, bare or not
        self._document: Schema = {}  # that references point into
        self._size = 0

    def grammar(self, start: str) -> str:
        return grammar_of(start, self._rules)

    def _spend(self, characters: int) -> None:
        self._size += characters + STEP_COST
        if self._size > LONGEST_GRAMMAR:
            raise ValueError("it is too large")

    def rule(self, body: str, initial: str = "r") -> str:
        self._spend(len(body))
        name = f"{initial}{len(self._rules)}"
        self._rules[name] = body
        return name

    def lexeme(self, *parts: str) -> str:
        """llguidance's lexer never goes back, so what must be matched as one is named as one."""
        body = " ".join(filter(None, parts))
        return self.rule(body, initial="T") if body else ""

    def tags(self, text: str) -> str:
        """Models of one format differ in the line breaks between its tags."""
        if not self._form.bare_strings:
            return _optional_text(text)
        parts = []
        for word in words(text):
            if word.startswith("<"):
                parts.append("SPACE?")
            parts.append(literal(word))
        return " ".join(parts)

    def arguments(self, parameters: Mapping[str, Any], tagged: bool) -> str:
        self._document = prepared({**parameters, "type": "object"}, "tools")
        self._values = {}
        if not tagged:
            return self.rule(json_rule(self._document))
        return self.rule(" | ".join(self._pairs(one, top=True) for one in self._alternatives(self._document)))

    def _alternatives(self, schema: Any) -> Iterator[Schema]:
        """Each has one type at most, and neither references nor choices."""
        self._spend(0)
        if isinstance(schema, bool):
            if schema:
                yield {}
            return
        keyword = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema), None)
        if keyword:
            yield from self._without(keyword, schema)
        elif isinstance(schema.get("type"), list):
            for kind in dict.fromkeys(schema["type"]):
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
            for alternative in self._alternatives(part):
                yield from self._alternatives(_merged(alternative, rest))

    def _pairs(self, schema: Schema, top: bool) -> str:
        """An object's keys and values, in the schema's order.

        It is built from the last property back. `first` spells the rest when none has been written yet, and `later`
        when one has, so that a comma must come first.
        """
        required = schema.get("required", ())
        unlisted = schema.get("additionalProperties", "properties" not in schema)
        properties = dict(schema.get("properties", {}))
        for name in required:
            properties.setdefault(name, unlisted or True)
        comma = self.tags(self._form.separator)
        first = ""
        later = ""
        if unlisted is not False:
            listed = " | ".join(map(literal, properties))
            pair = self._pair(f"(KEY & ~({listed}))" if listed else "KEY", unlisted, top)
            later = self.rule(f"({comma} {pair})*")
            first = self.rule(f"({pair} {later})?")
        for name, inner in reversed(properties.items()):
            if inner is False:
                continue
            from_here = self.rule(f"{self._pair(literal(name), inner, top)} {later}")
            after_comma = f"{comma} {from_here}"
            if name in required:
                first = from_here
                later = self.rule(after_comma)
            else:
                first = self.rule(f"{from_here} | {first}" if first else f"{from_here}?")
                later = self.rule(f"{after_comma} | {later}" if later else f"({after_comma})?")
        return first or '""'

    def _pair(self, key: str, schema: Any, top: bool) -> str:
        form = self._form
        up_to_value = self.lexeme(
            self.tags(form.before_key), key, self.tags(form.before_value), _optional_text(form.padding)
        )
        return f"{up_to_value} {self._value(schema, bare=top and form.bare_strings)}"

    def _value(self, schema: Any, bare: bool = False) -> str:
        """A bare one comes with its closing tag."""
        key = (json.dumps(schema), bare)
        if key not in self._values:
            name = self.rule("")  # named before it is built, since it may refer to itself
            self._values[key] = name
            options = [option for one in self._alternatives(schema) for option in self._options(one, bare)]
            if not options:
                raise ValueError("a part of it allows no value")
            self._rules[name] = " | ".join(dict.fromkeys(options))
        return self._values[key]

    def _options(self, schema: Schema, bare: bool) -> Iterator[str]:
        """The ways to spell a value of one alternative."""
        form = self._form
        notation = self._notation
        kind = schema.get("type", "string" if bare else None)
        closing = literal(form.after_value.rstrip()) if bare else ""
        values = [schema["const"]] if "const" in schema else schema.get("enum", _ONLY_VALUES.get(kind))
        if values is not None:
            write = form.value if bare else notation.write
            for value in values:
                yield self.lexeme(literal(write(value)), closing)
        elif kind is None:
            for any_kind in TYPES:
                yield from self._options(schema | {"type": any_kind}, bare)
        elif kind == "string" and bare:
            yield self.lexeme(_text(schema, form.after_value.strip()), closing)
        elif kind in ("string", "object", "array") and not notation.escapes:
            yield self._unescaped(kind, schema)
        else:
            yield f"{self._json(schema)} {self.lexeme(closing)}"
            if notation is PYTHON and kind == "string" and not schema.keys() & _STRING_LIMITS:
                yield _SINGLE_QUOTED

    def _unescaped(self, kind: str, schema: Schema) -> str:
        """In a notation whose quote is a marker. That may stand at any depth, so llguidance's JSON cannot serve."""
        if kind == "object":
            return f'"{{" {self._pairs(schema, top=False)} "}}"'
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        quote = self._notation.quote
        return self.lexeme(literal(quote), _text(schema, quote), literal(quote))

    def _items(self, schema: Schema) -> str:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        prefix = [self._value(inner) for inner in schema.get("prefixItems", ())][:most]
        if schema.get("items") is False or len(prefix) == most:
            return ' "," '.join(prefix)
        item = self._value(schema.get("items", True))
        opening = prefix or [item]
        listed = ' "," '.join(opening)
        if len(opening) != most:
            least_more = max(0, least - len(opening))
            most_more = "" if most is None else most - len(opening)
            listed += f' ("," {item}){{{least_more},{most_more}}}'
        may_be_empty = not prefix and least == 0
        return f"({listed})?" if may_be_empty else listed

    def _json(self, schema: Schema) -> str:
        if '"$ref"' in json.dumps(schema):  # its references need the whole document
            schema = _into_whole(schema) | {"$defs": {"whole": _into_whole(self._document)}}
        return self.rule(json_rule(schema))


def _into_whole(schema: Schema) -> Schema:
    """A copy whose references point into #/$defs/whole."""
    return dict(json.loads(json.dumps(schema).replace('"$ref": "#', '"$ref": "#/$defs/whole')))


def _merged(first: Schema, second: Schema) -> Schema:
    """Properties and bounds are intersected. Of two other keywords of one name, the second stands."""
    merged = first | second
    for key in first.keys() & second.keys():
        ours = first[key]
        theirs = second[key]
        if key == "properties":
            in_both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            merged[key] = ours | theirs | in_both
        elif key == "required":
            merged[key] = ours + theirs
        elif key in LIMITS:
            tighter = max if key in LOWER_LIMITS else min
            merged[key] = tighter(ours, theirs)
    return merged


def _text(schema: Schema, marker: str) -> str:
    """A string's characters where nothing is escaped, and so the marker that ends it cannot stand."""
    from llguidance import regex_to_lark

    lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    conditions = [f"/(?s:.{{{lengths}}})/", f"~(ANY {literal(marker)} ANY)"]
    for pattern in filter(None, [schema.get("pattern"), _FORMATS.get(schema.get("format", ""))]):
        conditions.append(f"/{regex_to_lark(pattern, 'dw')}/")
    return f"({' & '.join(conditions)})"


@contextmanager
def _building(form: CallFormat) -> Iterator[_Builder]:
    try:
        yield _Builder(form)
    except InputError:
        raise
    except RecursionError:
        raise unusable("it refers to itself before any text", "tools") from None
    except (ValueError, TypeError) as error:
        raise unusable(error, "tools") from None


def call_grammar(functions: Sequence[Mapping[str, Any]], form: CallFormat, lead: str = "") -> str:
    """For one whole call of any of these functions."""
    with _building(form) as builder:
        closing = builder.lexeme(builder.tags(form.after_arguments + form.closing))
        calls = []
        for function in functions:
            name = function["name"]
            if form is PLAIN:
                name = form.notation.write(name)[1:-1]  # escaped, since it stands within a JSON string
            opening = builder.lexeme(builder.tags(form.opening), literal(name), builder.tags(form.after_name))
            arguments = builder.arguments({"properties": {}, **function["parameters"]}, form.tagged)
            calls.append(f"{opening} {arguments}")
        return builder.grammar(f"{leading(lead)} ({' | '.join(calls)}) {closing}")


def arguments_grammar(parameters: Mapping[str, Any], form: CallFormat, tagged: bool, closing: str) -> str:
    """For the rest of a call whose tool is named. Its last token may run on into any text."""
    with _building(form) as builder:
        arguments = builder.arguments(parameters, tagged)
        if tagged:
            return builder.grammar(f"{arguments} {builder.lexeme(builder.tags(closing))} REST?")
        ending = builder.lexeme("SPACE?", literal(closing)) if closing else ""
        return builder.grammar(f"SPACE? {arguments} {ending} REST?")
