"""Lark grammars for a reply in JSON, and for a tool call in its model's format.

JSON is left to llguidance. This spells what formats have beside it: tags, bare strings and Gemma's containers.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import InputError
from ..constraints.schema import MOST_PARTS, TYPES, Schema, json_rule, prepared, reply_schema, resolved, unusable
from .formats import PLAIN, CallFormat, words
from .notation import PYTHON

LONGEST_GRAMMAR = 8 << 20
_DATE = r"[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_SHARED = r"""
SPACE: /[ \n]{1,2}/
ANY: /(?s:.*)/
REST: /(?s:.+)/
KEY: /[a-zA-Z_][a-zA-Z0-9_]{0,40}/
"""
literal = json.dumps


def _lead(text: str) -> str:
    return literal(text) if text else "SPACE?"


def schema_grammar(schema: Any, lead: str = "") -> str:
    """For a caller's `schema`, after the text `lead`."""
    return f"start: {_lead(lead)} value\nvalue: {json_rule(reply_schema(schema))}{_SHARED}"


class _Builder:
    def __init__(self, form: CallFormat) -> None:
        self._form, self._notation = form, form.notation
        self._rules: dict[str, str] = {}
        self._values: dict[tuple[str, bool], str] = {}
        self._document: Schema = {}
        self._size = 0

    def grammar(self, start: str) -> str:
        return f"start: {start}{_SHARED}" + "".join(f"{name}: {body}\n" for name, body in self._rules.items())

    def _spend(self, characters: int) -> None:
        self._size += characters + LONGEST_GRAMMAR // (20 * MOST_PARTS)
        if self._size > LONGEST_GRAMMAR:
            raise ValueError("it is too large")

    def rule(self, body: str, initial: str = "r") -> str:
        self._spend(len(body))
        self._rules[name := f"{initial}{len(self._rules)}"] = body
        return name

    def lexeme(self, *parts: str) -> str:
        """llguidance's lexer never goes back, so what must be matched as one is named as one."""
        return self.rule(body, "T") if (body := " ".join(filter(None, parts))) else ""

    def tags(self, text: str) -> str:
        """Models of one format differ in the line breaks between its tags."""
        if not self._form.after_value:
            return literal(text) if text else ""
        return " ".join("SPACE? " * word.startswith("<") + literal(word) for word in words(text))

    def arguments(self, parameters: Mapping[str, Any], tagged: bool) -> str:
        self._document, self._values = prepared({**parameters, "type": "object"}, "tools"), {}
        if not tagged:
            return self.rule(json_rule(self._document))
        return self.rule(" | ".join(self._pairs(one, top=True) for one in self._alternatives(self._document)))

    def _alternatives(self, schema: Any) -> Iterator[Schema]:
        """Each has one type at most, and neither references nor choices."""
        self._spend(0)
        if not isinstance(schema, dict):
            yield from [{}] * schema
        elif keyword := next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema), None):
            rest = {key: value for key, value in schema.items() if key != keyword}
            parts = [resolved(schema["$ref"], self._document)] if keyword == "$ref" else schema[keyword]
            if keyword == "allOf" and len(parts) > 1:
                rest, parts = rest | {"allOf": parts[1:]}, parts[:1]
            for one in (one for part in parts for one in self._alternatives(part)):
                yield from self._alternatives(_merged(one, rest))
        elif isinstance(schema.get("type"), list):
            yield from (schema | {"type": kind} for kind in dict.fromkeys(schema["type"]))
        else:
            yield schema

    def _pairs(self, schema: Schema, top: bool) -> str:
        """In the schema's order. `first` spells the rest when none has been written yet, and `later` when one has."""
        required, extra = schema.get("required", ()), schema.get("additionalProperties", "properties" not in schema)
        properties = dict(schema.get("properties", {}))
        properties |= {name: extra or True for name in required if name not in properties}
        comma, first, later = self.tags(self._form.separator), "", ""
        if extra is not False:
            listed = " | ".join(map(literal, properties))
            pair = self._pair(f"(KEY & ~({listed}))" if listed else "KEY", extra, top)
            later = self.rule(f"({comma} {pair})*")
            first = self.rule(f"({pair} {later})?")
        for name, inner in reversed(properties.items()):
            if inner is not False:
                pair = self.rule(f"{self._pair(literal(name), inner, top)} {later}")
                first = pair if name in required else self.rule(f"{pair} | {first}" if first else f"{pair}?")
                after = f"{comma} {pair}"
                later = self.rule(after if name in required else f"{after} | {later}" if later else f"({after})?")
        return first or '""'

    def _pair(self, key: str, schema: Any, top: bool) -> str:
        form = self._form
        padding = literal("\n") * form.before_value.endswith("\n")
        head = self.lexeme(self.tags(form.before_key), key, self.tags(form.before_value), padding)
        return f"{head} {self._value(schema, top and bool(form.after_value))}"

    def _value(self, schema: Any, bare: bool = False) -> str:
        """A bare one comes with its closing tag."""
        if (key := (json.dumps(schema), bare)) not in self._values:
            name = self._values[key] = self.rule("")
            options = [option for one in self._alternatives(schema) for option in self._options(one, bare)]
            if not options:
                raise ValueError("a part of it allows no value")
            self._rules[name] = " | ".join(dict.fromkeys(options))
        return self._values[key]

    def _options(self, schema: Schema, bare: bool) -> Iterator[str]:
        form, notation, kind = self._form, self._notation, schema.get("type", "string" if bare else None)
        closing = literal(form.after_value.rstrip()) if bare else ""
        listed = {"boolean": [True, False], "null": [None]}.get(kind or "")
        if (values := [schema["const"]] if "const" in schema else schema.get("enum", listed)) is not None:
            yield from (
                self.lexeme(literal(form.value(value) if bare else notation.write(value)), closing) for value in values
            )
        elif kind is None:
            yield from (option for one in TYPES for option in self._options(schema | {"type": one}, bare))
        elif kind == "string" and (bare or not notation.escapes):
            quote = "" if bare else literal(notation.quote)
            yield self.lexeme(quote, _text(schema, form.after_value.strip() or notation.quote), closing or quote)
        elif kind == "object" and not notation.escapes:
            yield f'"{{" {self._pairs(schema, top=False)} "}}"'
        elif kind == "array" and not notation.escapes:
            yield f'"[" {self._items(schema)} "]"'
        else:
            yield f"{self._json(schema)} {self.lexeme(closing)}"
            if (
                notation is PYTHON
                and kind == "string"
                and not schema.keys() & {"pattern", "format", "minLength", "maxLength"}
            ):
                yield r"/'([^'\\]|\\.)*'/"

    def _items(self, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        items = [self._value(inner) for inner in schema.get("prefixItems", ())][:most]
        if schema.get("items") is False or len(items) == most:
            return ' "," '.join(items)
        item, optional = self._value(schema.get("items", True)), not items and not least
        items = items or [item]
        count = f"{max(0, least - len(items))},{'' if most is None else most - len(items)}"
        listed = ' "," '.join(items) + f' ("," {item}){{{count}}}' * (len(items) != most)
        return f"({listed})?" if optional else listed

    def _json(self, schema: Schema) -> str:
        if '"$ref"' in (text := json.dumps(schema)):  # its references need the whole document
            moved = [one.replace('"$ref": "#', '"$ref": "#/$defs/whole') for one in (text, json.dumps(self._document))]
            schema = json.loads(moved[0]) | {"$defs": {"whole": json.loads(moved[1])}}
        return self.rule(json_rule(schema))


def _merged(first: Schema, second: Schema) -> Schema:
    """Properties and bounds are intersected. Of two other keywords of one name, the second stands."""
    merged = first | second
    for key in first.keys() & second.keys():
        if key == "properties":
            both = {
                name: {"allOf": [first[key][name], second[key][name]]} for name in first[key] if name in second[key]
            }
            merged[key] = first[key] | second[key] | both
        elif key == "required":
            merged[key] = first[key] + second[key]
        elif key.removeprefix("exclusive").lower().startswith(("min", "max")):
            merged[key] = (max if "min" in key.lower() else min)(first[key], second[key])
    return merged


def _text(schema: Schema, marker: str) -> str:
    """A string's characters where nothing is escaped, and so the marker that ends it cannot stand."""
    from llguidance import regex_to_lark

    parts = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/", f"~(ANY {literal(marker)} ANY)"]
    if pattern := schema.get("pattern", _FORMATS.get(schema.get("format", ""))):
        parts.append(f"/{regex_to_lark(pattern, 'dw')}/")
    return f"({' & '.join(parts)})"


@contextmanager
def _building(form: CallFormat) -> Iterator[_Builder]:
    try:
        yield _Builder(form)
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise unusable(
            "it refers to itself before any text" if isinstance(error, RecursionError) else error, "tools"
        ) from None


def call_grammar(functions: Sequence[Mapping[str, Any]], form: CallFormat, lead: str = "") -> str:
    """For one whole call of any of these functions."""
    with _building(form) as builder:
        closing, calls = builder.lexeme(builder.tags(form.after_arguments + form.closing)), []
        for function in functions:
            name = form.notation.write(function["name"])[1:-1] if form is PLAIN else function["name"]
            head = builder.lexeme(builder.tags(form.opening), literal(name), builder.tags(form.after_name))
            calls.append(
                f"{head} {builder.arguments({'properties': {}, **function['parameters']}, bool(form.before_value))}"
            )
        return builder.grammar(f"{_lead(lead)} ({' | '.join(calls)}) {closing}")


def arguments_grammar(parameters: Mapping[str, Any], form: CallFormat, tagged: bool, closing: str) -> str:
    """For the rest of a call whose tool is named. Its last token may run on into any text."""
    with _building(form) as builder:
        arguments = builder.arguments(parameters, tagged)
        ending = builder.lexeme(builder.tags(closing) if tagged else closing and f"SPACE? {literal(closing)}")
        return builder.grammar(f"{'' if tagged else 'SPACE?'} {arguments} {ending} REST?")
