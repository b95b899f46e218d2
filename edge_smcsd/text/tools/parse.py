"""Read tool calls from a reply's text."""

import contextlib
import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..constraints.notation import JSON, skip_space
from ..messages import check_json
from ..stream import split_at
from . import bare
from .formats import CallFormat, loosely

Tools = Mapping[str, Any]  # the parameters' schemas, by name
# Hermes and Qwen; Mistral; Llama 3, which may also open its reply with the bare object.
JSON_OPENINGS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=")
JSON_MARKERS = (*JSON_OPENINGS, "</tool_call>", "</function>", "[ARGS]", "[CALL_ID]")
MOST_FALSE_STARTS = 64  # each may scan all the rest
_BEFORE = re.compile(r"(?:\s|<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)*")
_AFTER = re.compile(r"(?:\s*(?:</tool_call>|</function>|[;,](?=\s*(?:\{|\Z))))*")
_NAME_FIRST = re.compile(r"<function=([^>\s]+)>\s*|([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")
_MALFORMED = (ValueError, AttributeError, LookupError, TypeError, RecursionError, SyntaxError)
_DECODER = json.JSONDecoder(strict=False)  # models leave line breaks in strings


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(8)}", compare=False)


class _Calls(NamedTuple):
    calls: list[ToolCall]
    end: int  # in the text


class SoFar(NamedTuple):
    arguments: str  # in JSON, as much of them as is certain
    end: int | None  # in the text, if they do end


def openings(form: CallFormat) -> tuple[str, ...]:
    """The markers after which a call may follow."""
    return (*JSON_OPENINGS, *re.findall(r"^<[^>]+>", form.opening))


def opens_call(text: str, form: CallFormat, tools: Tools) -> bool | None:
    """Of a reply that is either calls or JSON. None if it is too early to tell."""
    starts = list(openings(form))
    if not form.tagged:
        starts += [f'{{"name":{JSON.write(name)},"{key}":' for name in tools for key in ("arguments", "parameters")]
    starts = ["".join(start.split()) for start in starts]
    squeezed = "".join(text.split())
    if squeezed.startswith(tuple(starts)):
        return True
    return None if any(start.startswith(squeezed) for start in starts) else False


def checked_call(name: Any, arguments: Any, tools: Tools) -> ToolCall:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    check_json(arguments, "arguments")
    json.dumps(arguments, allow_nan=False)  # raises on what no client could read
    if name not in tools or not isinstance(arguments, dict):
        raise ValueError("no call of a known tool")
    return ToolCall(name, arguments)


def json_call(name: str, text: str, tools: Tools) -> ToolCall | None:
    with contextlib.suppress(*_MALFORMED):
        return checked_call(name, json.loads(text, strict=False), tools)
    return None


def split_calls(text: str, form: CallFormat, tools: Tools) -> tuple[list[ToolCall], list[str]]:
    """The well-formed calls of known tools in a text that opens like one, and the prose around them."""
    opening = re.compile("|".join(map(re.escape, openings(form))))
    calls: list[ToolCall] = []
    prose: list[str] = []
    at = 0
    taken = 0  # the end of the last call
    false_starts = 0
    while false_starts < MOST_FALSE_STARTS:
        if found := _calls_at(text, at, form, tools):
            calls += found.calls
            prose.append(text[taken:at])
            at = taken = found.end
        elif later := opening.search(text, at + 1):
            if at != taken:
                false_starts += 1
            at = later.start()
        else:
            break
    prose.append(text[taken:])
    return calls, [part.strip() for part in prose if part.strip()]


def _calls_at(text: str, at: int, form: CallFormat, tools: Tools) -> _Calls | None:
    """In the model's own format, or else in JSON, which any model may fall back on."""
    with contextlib.suppress(*_MALFORMED):
        return _Reader(text, at, form, tools).calls()
    with contextlib.suppress(*_MALFORMED):
        found = _json_calls(text, at, tools)
        return found if found.calls else None
    return None


def _json_calls(text: str, at: int, tools: Tools) -> _Calls:
    """JSON in any of its wrappings."""
    at = _past(_BEFORE, text, at)
    if named := _NAME_FIRST.match(text, at):
        arguments, end = _DECODER.raw_decode(text, named.end())
        objects = [{"name": named[1] or named[2], "arguments": arguments}]
    else:
        value, end = _DECODER.raw_decode(text, at)
        objects = value if isinstance(value, list) else [value]
    calls = [checked_call(one["name"], one.get("arguments", one.get("parameters", {})), tools) for one in objects]
    return _Calls(calls, _past(_AFTER, text, end))


def _past(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    if not found:
        raise ValueError("not the format")
    return found.end()


def json_so_far(text: str) -> SoFar:
    """Of a JSON object that opens the text."""
    start = skip_space(text, 0)
    if start == len(text):
        return SoFar("", end=None)
    if text[start] != "{":
        return SoFar("", end=start)
    try:
        _, end = _DECODER.raw_decode(text, start)
    except _MALFORMED:
        return SoFar(text[start:], end=None)
    return SoFar(text[start:end], end)


def tagged_so_far(text: str, name: str, form: CallFormat, tools: Tools) -> SoFar:
    """Of arguments in the format's own spelling that open the text."""
    reader = _Reader(text, 0, form, tools)
    with contextlib.suppress(*_MALFORMED):
        return SoFar(json.dumps(reader.call(name).arguments, ensure_ascii=False), reader.at)
    ending = '"}' if reader.within_string else "}"
    return SoFar(json.dumps(reader.certain, ensure_ascii=False).removesuffix(ending), end=None)


class _Reader:
    """Reads calls in one format. Where the text is anything else, it raises one of `_MALFORMED`."""

    def __init__(self, text: str, at: int, form: CallFormat, tools: Tools) -> None:
        self._text = text
        self._form = form
        self._tools = tools
        self.at = at
        self.certain: dict[str, Any] = {}  # of the call under way, should its text be unfinished
        self.within_string = False  # the last of those is only the beginning of one

    def calls(self) -> _Calls:
        form = self._form
        if not self._take(form.opening):
            self._expect(form.short_opening or form.opening)
        calls = [self.call(self._word(until=form.after_name))]
        while form.shares_opening and self._take(form.separator):
            calls.append(self.call(self._word(until=form.after_name)))
        self._expect(form.closing)
        return _Calls(calls, self.at)

    def _sees(self, literal: str) -> re.Match[str] | None:
        return loosely(literal).match(self._text, self.at)

    def _take(self, literal: str) -> bool:
        found = self._sees(literal)
        if found:
            self.at = found.end()
        return bool(found)

    def _expect(self, literal: str) -> None:
        self.at = _past(loosely(literal), self._text, self.at)

    def _word(self, until: str) -> str:
        """A name or a key. It also ends at any tag."""
        start = self.at
        delimiter = re.escape(until.strip()[:1])
        self.at = _past(re.compile(rf"[^<{delimiter}]+"), self._text, start)
        word = self._text[start : self.at].strip()
        self._expect(until)
        return word

    def call(self, name: str) -> ToolCall:
        """From the start of its arguments."""
        if self._form.tagged:
            arguments = self._tagged_arguments(name)
        else:
            arguments, self.at = self._form.notation.read(self._text, self.at)
        self._expect(self._form.after_arguments)
        return checked_call(name, arguments, self._tools)

    def _tagged_arguments(self, name: str) -> dict[str, Any]:
        form = self._form
        arguments = {}
        while not self._sees(form.after_arguments or form.closing):
            self._expect(form.before_key)
            key = self._word(until=form.before_value)
            try:
                arguments[key] = self._value(self._tools[name], key)
            except _MALFORMED:
                self._note_string(self._tools[name], key)
                raise
            # More digits could follow a number.
            if form.bare_strings or self._text.startswith((",", ")", "}"), skip_space(self._text, self.at)):
                self.certain[key] = arguments[key]
            self._take(form.separator)
        return arguments

    def _value(self, parameters: Any, key: str) -> Any:
        if self._form.bare_strings:
            return bare.typed(self._bare_text(), bare.types_of(parameters, key))
        value, self.at = self._form.notation.read(self._text, self.at)
        return value

    def _note_string(self, parameters: Any, key: str) -> None:
        """What there is of an unfinished string in which nothing is escaped."""
        form = self._form
        if form.bare_strings and bare.types_of(parameters, key) == {"string"}:
            opening = form.padding
            closings = [form.after_value.strip(), form.after_value.rstrip()]
        elif not form.bare_strings and not form.notation.escapes:
            opening = form.notation.quote
            closings = [opening]
        else:
            return
        if self._text.startswith(opening, self.at) and key not in self.certain:
            rest = self._text[self.at + len(opening) :]
            self.certain[key] = rest[: split_at(rest, closings).length]
            self.within_string = True

    def _bare_text(self) -> str:
        """Only the line breaks that the format itself adds are taken off."""
        form = self._form
        marker = form.after_value.strip()
        start = self.at
        end = self._text.index(marker, start)
        self.at = end + len(marker)
        return self._text[start:end].removeprefix(form.padding).removesuffix(form.padding)
