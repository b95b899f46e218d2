"""JSON Schema as a llama.cpp grammar.

The binding's own converter lets raw line breaks into strings, ignores numeric bounds and fails on a schema that only
describes, so replies would not always parse or fit.
"""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from ..errors import InputError
from . import gbnf
from .call_formats import PLAIN, CallFormat
from .gbnf import either, literal, repeated
from .messages import check_json

MOST_RULES, LONGEST_GRAMMAR, MOST_OPTIONS = 5000, 2_000_000, 1000
_LARGEST = 10**16 - 1
_SPACE = r"[ \n]{0,2}"
_PRIMITIVES = r"""
ws ::= | " " | "\n" [ \t]{0,20}
char ::= [^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" ([0-9a-cefA-CEF] [0-9a-fA-F] | [dD] [0-7]) [0-9a-fA-F]{2})
integer ::= "-"? ("0" | [1-9] [0-9]{0,15})
number ::= integer ("." [0-9]{1,12})? ([eE] [-+]? [0-9]{1,2})?
array ::= "[" ws (value ("," ws value)* ws)? "]"
object ::= "{" ws (key ":" " "? value ("," ws key ":" " "? value)* ws)? "}"
value ::= object | array | string | number | boolean | null
"""
_DATE = r"[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_IMPLIED_TYPES = {
    "properties": "object",
    "required": "object",
    "items": "array",
    "prefixItems": "array",
    "pattern": "string",
}
# Where a value stands: within another, as a call's list of arguments, or as an argument whose strings are bare.
INSIDE, ARGUMENTS, BARE = range(3)
_UNSUPPORTED = ("not", "if", "contains", "dependentSchemas", "dependentRequired", "multipleOf")


def _count(schema: Mapping[str, Any], key: str) -> int | None:
    value = schema.get(key)
    if value is not None and (type(value) is not int or value < 0):
        raise ValueError(f"{key} must be a whole number of at least 0")
    return value


class _Builder:
    def __init__(self, form: CallFormat) -> None:
        self.rules: list[str] = []
        self._form, self._notation = form, form.notation
        self._document: Any = None
        self._references: dict[tuple[str, int], str] = {}
        self._length = 0

    def document(self, schema: Any, place: int) -> str:
        self._document, self._references = schema, {}
        return self.visit(schema, place)

    def primitives(self) -> str:
        notation, (true, false, null) = self._notation, map(literal, self._notation.words)
        rules = {
            "string": self._string({}, INSIDE),
            "key": "string" if notation.escapes else "[a-zA-Z_] [a-zA-Z0-9_]{0,40}",
            "boolean": f"{true} | {false}",
            "null": null,
        }
        return _PRIMITIVES + "".join(f"{name} ::= {body}\n" for name, body in rules.items())

    def _spelled(self, value: Any, place: int) -> str:
        return literal(self._form.value(value) if place == BARE else self._notation.write(value))

    def rule(self, body: str) -> str:
        self._length += len(body)
        if len(self.rules) >= MOST_RULES or self._length > LONGEST_GRAMMAR:
            raise ValueError(f"it is too large (over {MOST_RULES} parts)")
        self.rules.append(body)
        return f"r{len(self.rules) - 1}"

    def _resolve(self, reference: str) -> Any:
        if not reference.startswith("#"):
            raise ValueError("only references within the schema are followed")
        found = self._document
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            if not isinstance(found, list) and key not in found:
                raise ValueError(f"{reference:.80} refers to nothing")
            found = found[int(key)] if isinstance(found, list) else found[key]
        return found

    def visit(self, schema: Any, place: int = INSIDE) -> str:
        if schema is True:
            return self._string({}, place) if place == BARE else "value"
        if not isinstance(schema, Mapping):
            raise ValueError("each part must be an object")
        schema = {key: value for key, value in schema.items() if value is not None or key == "const"}
        if keyword := next((keyword for keyword in _UNSUPPORTED if keyword in schema), None):
            raise ValueError(f"{keyword} is not supported")
        if "$ref" in schema:
            if (reference := (schema["$ref"], place)) not in self._references:
                name = self._references[reference] = self.rule("")
                self.rules[int(name[1:])] = self.visit(self._resolve(reference[0]), place)
            return self._references[reference]
        return self.rule(self._body(schema, place))

    def _body(self, schema: dict[str, Any], place: int) -> str:
        if "const" in schema:
            return self._spelled(schema["const"], place)
        for keyword in ("enum", "allOf", "anyOf", "oneOf"):
            if keyword in schema:
                options = schema.pop(keyword)
                if not isinstance(options, list | tuple) or len(options) > MOST_OPTIONS:
                    raise ValueError(f"{keyword} must be a list of at most {MOST_OPTIONS} entries")
                if keyword == "enum":
                    return either([self._spelled(value, place) for value in options])
                if keyword == "allOf":
                    return self.visit(self._merged([schema, *options]), place)
                return either([self.visit(o if "$ref" in o else self._merged([schema, o]), place) for o in options])
        kind = schema.get("type") or next((kind for key, kind in _IMPLIED_TYPES.items() if key in schema), None)
        if isinstance(kind, list):
            return either([self.visit({**schema, "type": one}, place) for one in dict.fromkeys(kind)])
        if kind in ("object", "string"):
            return (self._object if kind == "object" else self._string)(schema, place)
        if kind in ("array", "integer", "number"):
            return str(getattr(self, f"_{kind}")(schema))
        if kind not in (None, "boolean", "null"):
            raise ValueError(f"there is no type {kind!r:.40}")
        return kind or self.visit(True, place)

    def _merged(self, parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for part in parts:
            for key, value in (self._resolve(part["$ref"]) if "$ref" in part else part).items():
                both = key in merged and key in ("properties", "required")
                merged[key] = (
                    ({**merged[key], **value} if key == "properties" else [*merged[key], *value]) if both else value
                )
        return merged

    def _object(self, schema: dict[str, Any], place: int) -> str:
        required = schema.get("required", [])
        if not isinstance(required, list | tuple):
            raise ValueError("required must be a list")
        properties = dict(schema.get("properties", {}))
        properties |= {name: True for name in required if name not in properties}
        extra = schema.get("additionalProperties", "properties" not in schema)
        if not properties and extra is not False and place != ARGUMENTS:
            return self._list("{", self.rule(f'key ":" " "? {self.visit(extra)}'), "}", 0, None)
        if len(properties) > MOST_OPTIONS:
            raise ValueError(f"an object may have at most {MOST_OPTIONS} properties")
        # Properties come in the schema's order. `first` spells the rest when none has been written yet.
        first = later = '""'
        comma = literal(self._form.separator) if place == ARGUMENTS else '"," ws'
        for name, inner in reversed(properties.items()):
            if inner is not False:
                pair = self.rule(f"{self._pair(str(name), inner, place)} {later}")
                first = pair if name in required else self.rule(f"{pair} | {first}")
                later = self.rule(f"{comma} {pair}" + ("" if name in required else f" | {later}"))
        return first if place == ARGUMENTS else f'"{{" ws {first} ws "}}"' if properties else '"{}"'

    def _pair(self, name: str, schema: Any, place: int) -> str:
        if place != ARGUMENTS:
            return f'{literal(self._notation.key(name))} ":" " "? {self.visit(schema)}'
        form = self._form
        value = self.visit(schema, BARE if form.after_value else INSIDE)
        return f"{literal(form.before_key + name + form.before_value)} {value} {literal(form.after_value)}"

    def _list(self, opening: str, item: str, closing: str, least: int, most: int | None) -> str:
        if most == 0 and least == 0:
            return f'"{opening}{closing}"'
        more = repeated(self.rule(f'"," ws {item}'), max(0, least - 1), None if most is None else most - 1)
        return f'"{opening}" ws ({item} {more} ws){"" if least else "?"} "{closing}"'

    def _array(self, schema: dict[str, Any]) -> str:
        items = schema.get("prefixItems", schema.get("items", True))
        if isinstance(items, list | tuple):
            return '"[" ws ' + ' "," ws '.join(map(self.visit, items)) + ' ws "]"'
        return self._list("[", self.visit(items), "]", _count(schema, "minItems") or 0, _count(schema, "maxItems"))

    def _string(self, schema: dict[str, Any], place: int) -> str:
        expression = schema.get("pattern", _FORMATS.get(schema.get("format", "")))
        if expression is not None and not (isinstance(expression, str) and len(expression) <= 1000):
            raise ValueError("a pattern must be a string of at most 1000 characters")
        lengths = _count(schema, "minLength") or 0, _count(schema, "maxLength")
        escapes, quote = self._notation.escapes and place != BARE, "" if place == BARE else self._notation.quote
        if expression:
            inside = gbnf.pattern(expression, escapes)
        elif escapes or lengths != (0, None):
            inside = repeated("char" if escapes else "[^<]", *lengths)
        else:
            inside = gbnf.text_without(quote or self._form.after_value.strip())
        return f"{literal(quote)} {inside} {literal(quote)}"

    def _integer(self, schema: dict[str, Any], places: int = 0) -> str:
        """Whole numbers within the bounds; with `places`, in units of that decimal place."""
        bound = {
            key: Decimal(str(schema[key])) * 10**places
            for key in schema
            if key.lower().endswith(("minimum", "maximum"))
        }
        if not bound:
            return "number" if places else "integer"
        low = max(
            math.ceil(bound.get("minimum", -_LARGEST)),
            math.floor(bound.get("exclusiveMinimum", -_LARGEST)) + 1,
            -_LARGEST,
        )
        high = min(
            math.floor(bound.get("maximum", _LARGEST)), math.ceil(bound.get("exclusiveMaximum", _LARGEST)) - 1, _LARGEST
        )
        negative = [f'"-" {option}' for option in gbnf.decimals(max(1, -high), -low, places)]
        return either(gbnf.decimals(max(0, low), high, places) + negative)

    def _number(self, schema: dict[str, Any]) -> str:
        return self._integer(schema, places=4)


def _grammar(field: str, schemas: Mapping[str | None, Any], lead: str, form: CallFormat = PLAIN) -> str:
    builder, options = _Builder(form), []
    try:
        for name, schema in schemas.items():
            check_json(schema, field)
            value = builder.document(schema, ARGUMENTS if form.before_value else INSIDE)
            if name is not None:
                opening = form.opening + (form.notation.write(name)[1:-1] if form is PLAIN else name) + form.after_name
                value = f"{literal(opening)} {value} {literal(form.after_arguments + form.closing)}"
            options.append(value)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the schema cannot be used: {error}", field) from None
    except (TypeError, AttributeError, LookupError, ArithmeticError, RecursionError):
        raise InputError("the schema cannot be used: a keyword has a value of the wrong kind", field) from None
    rules = "".join(f"r{i} ::= {body}\n" for i, body in enumerate(builder.rules))
    return f"root ::= {literal(lead) if lead else _SPACE} {either(options)}" + builder.primitives() + rules


def schema_grammar(schema: Any, lead: str = "") -> str:
    """For a JSON Schema, or for any object if the schema is "json". It follows the text `lead`."""
    return _grammar("schema", {None: {"type": "object"} if schema == "json" else schema}, lead)


def call_grammar(functions: Sequence[Mapping[str, Any]], form: CallFormat = PLAIN, lead: str = "") -> str:
    """For one call of any of these functions."""
    return _grammar(
        "tools", {f["name"]: {"properties": {}, **f["parameters"], "type": "object"} for f in functions}, lead, form
    )
