"""Read tool calls from a reply's text."""

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..messages import check_json
from ..stream import split_at
from .formats import CallFormat, loosely
from .notation import JSON, skip_space

Tools = Mapping[str, Any]  # the parameters' schemas, by name
# Hermes and Qwen; Mistral; Llama 3, which may also open its reply with the bare object.
JSON_OPENINGS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=")
JSON_MARKERS = (*JSON_OPENINGS, "</tool_call>", "</function>", "[ARGS]", "[CALL_ID]")
MOST_FALSE_STARTS = 64  # each may scan all the rest
_BEFORE = re.compile(r"(?:\s|<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)*")
_AFTER = re.compile(r"(?:\s*(?:</tool_call>|</function>|[;,](?=\s*(?:\{|\Z))))*")
_NAME_FIRST = re.compile(r"<function=([^>\s]+)>\s*|([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")
_MALFORMED = (ValueError, AttributeError, LookupError, TypeError, RecursionError, SyntaxError)
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(8)}", compare=False)


def openings(form: CallFormat) -> tuple[str, ...]:
    return (*JSON_OPENINGS, *re.findall(r"^<[^>]+>", form.opening))


def checked_call(name: Any, arguments: Any, tools: Tools) -> ToolCall:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    check_json(arguments, "arguments")
    json.dumps(arguments, allow_nan=False)
    if name not in tools or not isinstance(arguments, dict):
        raise ValueError("no call of a known tool")
    return ToolCall(name, arguments)


def json_call(name: str, text: str, tools: Tools) -> ToolCall | None:
    with contextlib.suppress(*_MALFORMED):
        return checked_call(name, json.loads(text, strict=False), tools)
    return None


def split_calls(text: str, form: CallFormat, tools: Tools) -> tuple[list[ToolCall], list[str]]:
    """The well-formed calls of known tools in a text that opens like one, and the prose around them."""
    calls, prose, at, taken, false_starts = list[ToolCall](), list[str](), 0, 0, 0
    opening = re.compile("|".join(map(re.escape, openings(form))))
    while false_starts < MOST_FALSE_STARTS:
        if found := _calls_at(text, at, form, tools):
            calls, prose = calls + found[0], [*prose, text[taken:at]]
            at = taken = found[1]
        elif later := opening.search(text, at + 1):
            at, false_starts = later.start(), false_starts + (at != taken)
        else:
            break
    return calls, [part.strip() for part in (*prose, text[taken:]) if part.strip()]


def _calls_at(text: str, at: int, form: CallFormat, tools: Tools) -> tuple[list[ToolCall], int] | None:
    for read in (_Reader(text, at, form, tools).calls, functools.partial(_json_calls, text, at, tools)):
        with contextlib.suppress(*_MALFORMED):
            if (found := read())[0]:
                return found
    return None


def _json_calls(text: str, at: int, tools: Tools) -> tuple[list[ToolCall], int]:
    """JSON in any of its wrappings."""
    named = _NAME_FIRST.match(text, at := _past(_BEFORE, text, at))
    value, at = json.JSONDecoder(strict=False).raw_decode(text, named.end() if named else at)
    values = (
        [{"name": named[1] or named[2], "arguments": value}] if named else value if isinstance(value, list) else [value]
    )
    calls = [checked_call(one["name"], one.get("arguments", one.get("parameters", {})), tools) for one in values]
    return calls, _past(_AFTER, text, at)


def _past(pattern: re.Pattern[str], text: str, at: int) -> int:
    if not (found := pattern.match(text, at)):
        raise ValueError("not the format")
    return found.end()


def arguments_so_far(text: str, name: str, form: CallFormat | None, tools: Tools) -> tuple[str, int | None]:
    """In JSON, as much as is certain of the arguments that open a text; and where they end, if they do.

    With no `form` they are JSON already.
    """
    if form:
        reader = _Reader(text, 0, form, tools)
        with contextlib.suppress(*_MALFORMED):
            return json.dumps(reader.call(name).arguments, ensure_ascii=False), reader.at
        return json.dumps(reader.certain, ensure_ascii=False)[: -2 if reader.within_string else -1], None
    if not text.startswith("{", start := skip_space(text, 0)):
        return "", start if start < len(text) else None
    with contextlib.suppress(*_MALFORMED):
        end = json.JSONDecoder(strict=False).raw_decode(text, start)[1]
        return text[start:end], end
    return text[start:], None


class _Reader:
    def __init__(self, text: str, at: int, form: CallFormat, tools: Tools) -> None:
        self._text, self.at, self._form, self._tools = text, at, form, tools
        self.certain: dict[str, Any] = {}  # of the call under way, should its text be unfinished
        self.within_string = False

    def calls(self) -> tuple[list[ToolCall], int]:
        self._expect(self._form.opening)
        calls = [self.call(self._word(self._form.after_name))]
        while self._form.after_arguments and self._take(self._form.separator):
            calls.append(self.call(self._word(self._form.after_name)))
        self._expect(self._form.closing)
        return calls, self.at

    def _take(self, literal: str) -> bool:
        if found := loosely(literal).match(self._text, self.at):
            self.at = found.end()
        return bool(found)

    def _expect(self, literal: str) -> None:
        self.at = _past(loosely(literal), self._text, self.at)

    def _word(self, until: str) -> str:
        start = self.at
        self.at = _past(re.compile(rf"[^<{re.escape(until.strip()[:1])}]+"), self._text, start)
        word = self._text[start : self.at].strip()
        self._expect(until)
        return word

    def call(self, name: str) -> ToolCall:
        """From the start of its arguments."""
        form, arguments = self._form, dict[str, Any]()
        if not form.before_value:
            arguments, self.at = form.notation.read(self._text, self.at)
        while form.before_value and not loosely(form.after_arguments or form.closing).match(self._text, self.at):
            self._expect(form.before_key)
            key = self._word(form.before_value)
            try:
                arguments[key] = self._value(self._tools[name], key)
            except _MALFORMED:
                self._note_string(self._tools[name], key)
                raise
            # More digits could follow a number.
            if form.after_value or self._text.startswith((",", ")", "}"), skip_space(self._text, self.at)):
                self.certain[key] = arguments[key]
            self._take(form.separator)
        self._expect(form.after_arguments)
        return checked_call(name, arguments, self._tools)

    def _value(self, parameters: Any, key: str) -> Any:
        if self._form.after_value:
            return _typed(self._bare(), _types_of(parameters, key))
        value, self.at = self._form.notation.read(self._text, self.at)
        return value

    def _note_string(self, parameters: Any, key: str) -> None:
        """What there is of an unfinished string in which nothing is escaped."""
        form, rest = self._form, self._text[self.at :]
        opening = "\n" * form.before_value.endswith("\n") if form.after_value else form.notation.quote
        closings = [form.after_value.strip(), form.after_value.rstrip()] if form.after_value else [opening]
        if _types_of(parameters, key) == {"string"} if form.after_value else not form.notation.escapes:
            rest, opened = rest.removeprefix(opening), rest.startswith(opening)
            if opened and key not in self.certain:
                self.certain[key], self.within_string = rest[: split_at(rest, closings)[0]], True

    def _bare(self) -> str:
        """Only the line breaks that the format itself adds are taken off."""
        marker, padding = self._form.after_value.strip(), "\n" * self._form.before_value.endswith("\n")
        start, end = self.at, self._text.index(marker, self.at)
        self.at = end + len(marker)
        return self._text[start:end].removeprefix(padding).removesuffix(padding)


def _types_of(parameters: Any, key: str) -> set[str]:
    return set(_types(parameters.get("properties", {}).get(key), parameters))


def _typed(text: str, allowed: set[str]) -> Any:
    """A bare value is text, unless it spells a value of another type that the schema allows."""
    with contextlib.suppress(*_MALFORMED):
        value, end = JSON.read(text, 0)
        kind = _TYPES.get(type(value), "null")
        fits = kind in allowed or (kind == "integer" and "number" in allowed) or "string" not in allowed
        if skip_space(text, end) == len(text) and kind != "string" and fits:
            return value
    return text


def _types(schema: Any, document: Any, depth: int = 4) -> Iterator[str]:
    if not isinstance(schema, Mapping) or not depth:
        return
    kind = schema.get("type", "string" if "pattern" in schema else [])
    yield from [kind] if isinstance(kind, str) else kind
    yield from (
        _TYPES.get(type(value), "null") for value in schema.get("enum", [schema["const"]] if "const" in schema else ())
    )
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in schema.get(keyword, ())]
    if "$ref" in schema:
        parts.append(functools.reduce(lambda found, step: found.get(step, {}), schema["$ref"].split("/")[1:], document))
    for part in parts:
        yield from _types(part, document, depth - 1)
