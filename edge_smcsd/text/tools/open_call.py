"""A call that the model has begun of its own accord. It is held to the offered names, and then to its tool's schema."""

import functools
import re
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ..constraints.grammar import Grammar, Grammars
from .formats import HARMONY, CallFormat, loosely
from .grammar import arguments_grammar, naming_grammar
from .parse import JSON_MARKERS, Tools
from .spellings import marked_frames

# These stand before a text, to say what came before it.
START = "\x00"
AFTER_CALL = "\x01"
LONGEST_OPENING = 400  # characters, from a call's first marker to its arguments
_NAME = r'([^\s"<>(){}\[\]]{1,128})'
_OBJECT = (
    rf"(?:[{START}{AFTER_CALL}]\W{{0,16}}?|(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|</think>)[\s\[]{{0,16}})"
    rf'\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"(?:arguments|parameters)"\s*:'
)


class Spelling(NamedTuple):
    """Of a call's arguments."""

    tagged: bool  # in the format's own way, and not as one JSON object
    closing: str  # what follows them


class OpenCall(NamedTuple):
    name: str
    end: int  # where its arguments start
    spelling: Spelling


def _own_opening(form: CallFormat) -> str:
    """The pattern for a tagged format."""
    opening = loosely(form.opening).pattern.removeprefix(r"\s*")
    if form.short_opening:
        opening += f"|{re.escape(form.short_opening)}"
    if form.shares_opening:
        opening += rf"|{AFTER_CALL}\W{{0,4}},"
    after_name = loosely(form.after_name).pattern or r"(?=\s*<)"
    return rf"(?:{opening})\s*{_NAME}{after_name}"


@functools.cache
def _openings(form: CallFormat) -> tuple[re.Pattern[str], list[Spelling]]:
    """The pattern has an alternative for each spelling, and each of those has one group: the name."""
    bare_object = Spelling(tagged=False, closing="")
    if form is HARMONY:
        return re.compile(r"to=functions\.([\w.-]+)(?![\w.-])[^{}]{0,60}?<\|message\|>"), [bare_object]
    spellings = {
        _OBJECT: Spelling(tagged=False, closing="}"),
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]": bare_object,
    }
    if form.short_opening != "<function=":
        spellings[rf"<function={_NAME}>"] = bare_object
    if form.tagged:
        spellings[_own_opening(form)] = Spelling(tagged=True, closing=form.after_arguments or form.closing)
    return re.compile("|".join(spellings)), list(spellings.values())


def find_open_call(text: str, form: CallFormat, tools: Tools) -> OpenCall | None:
    """The first that names a known tool."""
    pattern, spellings = _openings(form)
    for found in pattern.finditer(text):
        group = found.lastindex
        if group and found[group] in tools:
            return OpenCall(name=found[group], end=found.end(), spelling=spellings[group - 1])
    return None


@functools.cache
def _markers(form: CallFormat) -> re.Pattern[str]:
    """After these only a call can follow. The group that matches is what `naming_grammar` begins with."""
    if form is HARMONY:
        return re.compile(rf"(<\|channel\|>\w+ to)\b|(?:{START}|<\|start\|>assistant)( to)\b")
    markers = dict.fromkeys(f"({re.escape(frame.marker)})" for frame in marked_frames(form))
    further_call = [rf"{AFTER_CALL}\W{{0,4}}?\)(,)"] if form.shares_opening else []
    return re.compile("|".join([*markers, *further_call]))


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Watch:
    """What the states of one reply share. A tool's grammar is compiled when it is first called."""

    def __init__(self, grammars: Grammars, form: CallFormat, tools: Tools) -> None:
        self._grammars = grammars
        self._form = form
        self._tools = tools
        self._compiled: dict[tuple[str, Spelling], Grammar | None] = {}

    def find(self, text: str) -> OpenCall | None:
        return find_open_call(text, self._form, self._tools)

    def _compile(self, lark: str) -> Grammar:
        return self._grammars.compile(lark, [*self._form.markers, *JSON_MARKERS], "tools")

    @functools.cached_property
    def _names(self) -> Grammar | None:
        try:
            return self._compile(naming_grammar(self._tools, self._form))
        except InputError:
            return None

    def naming(self, text: str, new_from: int) -> Grammar | None:
        """If a call's marker ends in the new part of the text."""
        for found in _markers(self._form).finditer(text):
            if found.end() > new_from and self._names:
                return self._names.after_text(_as_bytes(text[found.start(found.lastindex or 0) :]))
        return None

    def grammar(self, call: OpenCall) -> Grammar | None:
        """None for a schema that cannot be held: the request did not insist on a call, so it must not fail."""
        key = (call.name, call.spelling)
        if key not in self._compiled:
            tagged, closing = call.spelling
            try:
                lark = arguments_grammar(self._tools[call.name], self._form, tagged, closing)
                self._compiled[key] = self._compile(lark)
            except InputError:
                self._compiled[key] = None
        return self._compiled[key]

    def text(self, token: int) -> str:
        return self._grammars.tokenizer.piece(token).decode(errors="surrogateescape")


class BeforeCall:
    """Allows anything until a call's marker, and from there only what leads to an offered name."""

    def __init__(self, watch: Watch, tail: str = START, naming: Grammar | None = None) -> None:
        self._watch = watch
        self._tail = tail
        self._naming = None if naming and naming.complete else naming

    @property
    def allowed(self) -> np.ndarray | None:
        return self._naming.allowed if self._naming else None

    @property
    def forced(self) -> int | None:
        return self._naming.forced if self._naming else None

    def after(self, token: int) -> "BeforeCall | WithinCall":
        watch = self._watch
        text = self._tail + watch.text(token)
        if not watch.find(text):
            naming = self._naming.after(token) if self._naming else watch.naming(text, new_from=len(self._tail))
            return BeforeCall(watch, text[-LONGEST_OPENING:], naming)
        while call := watch.find(text):
            text = text[call.end :]  # the token that ends the opening may run on into the arguments
            grammar = watch.grammar(call)
            begun = grammar.after_text(_as_bytes(text)) if grammar else None
            if begun:
                return _after_call(watch, text) if begun.complete else WithinCall(watch, begun)
        return BeforeCall(watch, text)


def _after_call(watch: Watch, last_text: str) -> BeforeCall:
    """Its last token may have run on into the next call."""
    tail = AFTER_CALL + last_text
    return BeforeCall(watch, tail, watch.naming(tail, new_from=0))


class WithinCall:
    def __init__(self, watch: Watch, grammar: Grammar) -> None:
        self._watch = watch
        self._grammar = grammar

    @property
    def allowed(self) -> np.ndarray:
        return self._grammar.allowed

    @property
    def forced(self) -> int | None:
        return self._grammar.forced

    def after(self, token: int) -> "BeforeCall | WithinCall":
        grammar = self._grammar.after(token)
        if grammar.complete:
            return _after_call(self._watch, self._watch.text(token))
        return WithinCall(self._watch, grammar)
