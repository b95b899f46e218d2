"""A call that has begun: its tool is named, and its arguments are still to come. It is held to their schema."""

import functools
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ..constraints.grammar import Grammar, Grammars
from .formats import HARMONY, CallFormat, loosely
from .grammar import arguments_grammar
from .parse import Tools

START, AFTER_CALL = "\x00", "\x01"  # stand before a text, to say what came before it
LONGEST_HEAD = 400  # characters
_NAME = r'([^\s"<>(){}\[\]]{1,128})'
_OBJECT = (
    rf"(?:[{START}{AFTER_CALL}]\W{{0,16}}?|(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|</think>)[\s\[]{{0,16}})"
    rf'\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"(?:arguments|parameters)"\s*:'
)


class Head(NamedTuple):
    name: str
    end: int  # where the arguments start
    tagged: bool  # they are in the format's own spelling, and not one JSON object
    closing: str  # what follows them


@functools.cache
def _heads(form: CallFormat) -> tuple[re.Pattern[str], list[tuple[bool, str]]]:
    """Each alternative has one group, the name."""
    if form is HARMONY:
        return re.compile(r"to=functions\.([\w.-]+)(?![\w.-])[^{}]{0,60}?<\|message\|>"), [(False, "")]
    kinds = {_OBJECT: (False, "}"), rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]": (False, "")}
    if "<function=" not in form.opening:
        kinds[rf"<function={_NAME}>"] = False, ""
    if form.before_value:
        opening = loosely(form.opening).pattern.removeprefix(r"\s*")
        another = rf"|{AFTER_CALL}\W{{0,4}}," if form.after_arguments else ""
        after = loosely(form.after_name).pattern or r"(?=\s*<)"
        kinds[rf"(?:{opening}{another})\s*{_NAME}{after}"] = True, form.after_arguments or form.closing
    return re.compile("|".join(kinds)), list(kinds.values())


def find_head(text: str, form: CallFormat, tools: Tools) -> Head | None:
    pattern, kinds = _heads(form)
    for found in pattern.finditer(text):
        if (group := found.lastindex) and found[group] in tools:
            return Head(found[group], found.end(), *kinds[group - 1])
    return None


class Watch:
    """What the states of one reply share. A tool's grammar is compiled when it is first called."""

    def __init__(self, grammars: Grammars, form: CallFormat, tools: Tools, markers: Collection[str]) -> None:
        self.grammars, self.form, self.tools, self._markers = grammars, form, tools, markers
        self._compiled: dict[Head, Grammar | None] = {}

    def grammar(self, head: Head) -> Grammar | None:
        """None for a schema that cannot be held: the request did not insist on a call, so it must not fail."""
        if (key := head._replace(end=0)) not in self._compiled:
            try:
                lark = arguments_grammar(self.tools[head.name], self.form, head.tagged, head.closing)
                self._compiled[key] = self.grammars.compile(lark, self._markers, "tools")
            except InputError:
                self._compiled[key] = None
        return self._compiled[key]

    def text(self, token: int) -> str:
        return self.grammars.tokenizer.piece(token).decode(errors="surrogateescape")


class BeforeCall:
    """Allows anything, until a call has begun."""

    allowed = forced = None

    def __init__(self, watch: Watch, tail: str = START) -> None:
        self._watch, self._tail = watch, tail

    def after(self, token: int) -> "BeforeCall | WithinCall":
        watch, text = self._watch, self._tail + self._watch.text(token)
        while head := find_head(text, watch.form, watch.tools):
            text, grammar = text[head.end :], watch.grammar(head)
            if grammar and (grammar := grammar.after_text(text.encode(errors="surrogateescape"))):
                return BeforeCall(watch, AFTER_CALL + text) if grammar.complete else WithinCall(watch, grammar)
        return BeforeCall(watch, text[-LONGEST_HEAD:])


class WithinCall:
    def __init__(self, watch: Watch, grammar: Grammar) -> None:
        self._watch, self._grammar = watch, grammar

    @property
    def allowed(self) -> np.ndarray:
        return self._grammar.allowed

    @property
    def forced(self) -> int | None:
        return self._grammar.forced

    def after(self, token: int) -> "BeforeCall | WithinCall":
        watch, grammar = self._watch, self._grammar.after(token)
        return BeforeCall(watch, AFTER_CALL + watch.text(token)) if grammar.complete else WithinCall(watch, grammar)
