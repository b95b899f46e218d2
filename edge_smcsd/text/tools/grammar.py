"""Lark grammars for tool calls in their model's format."""

from collections.abc import Mapping
from typing import Any

from ..constraints.contract import Contract, refusing
from ..constraints.lark import Rules, any_of, leading, literal
from ..constraints.notation import JSON, PYTHON
from ..constraints.parts import Schema
from ..constraints.relaxing import IMPLIED_TYPES
from ..constraints.values import BARE_KEY, Pairs, Values, choices_of, unescaped_text
from .formats import CallFormat
from .parse import Tools
from .spellings import OBJECT_END, Frame, marked_frames, own_frames, tags

_SHAPES = {"properties", "additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def contract_of(parameters: Mapping[str, Any]) -> Contract:
    """A tool that says nothing of its arguments takes none."""
    none: Schema = {} if parameters.keys() & _SHAPES else {"properties": {}}
    return Contract({**none, **parameters, "type": "object"}, "tools")


class _Tagged:
    """Arguments that are written one by one."""

    def __init__(self, rules: Rules, document: Schema, form: CallFormat) -> None:
        self._rules = rules
        self._document = document
        self._form = form
        self._values = Values(rules, document, form.notation)

    def arguments(self) -> str:
        form = self._form
        before_value = f"{tags(form.before_value, form)} {literal(form.padding)}"
        pairs = Pairs(
            up_to_value=lambda key: f"{tags(form.before_key, form)} {key} {before_value}",
            key=literal,
            any_key=BARE_KEY,
            separator=tags(form.separator, form),
            value=self._bare if form.bare_strings else self._values.value,
        )
        options = [self._values.members(one, pairs) for one in self._values.alternatives(self._document)]
        if not options:
            raise ValueError("it allows no value")
        return any_of(options)

    def _bare(self, schema: Any) -> str:
        """With its closing tag."""
        options = [self._bare_option(one) for one in self._values.alternatives(schema) if choices_of(one) != []]
        if not options:
            raise ValueError("a part of it allows no value")
        return self._rules.rule(any_of(options))

    def _bare_option(self, schema: Schema) -> str:
        form = self._form
        closing = literal(form.after_value.rstrip())
        if choices := choices_of(schema):
            # Qwen's templates write `True` and `None`.
            spelled = [form.value(value) for value in choices]
            spelled += [PYTHON.write(value) for value in choices if isinstance(value, bool | None)]
            return self._rules.lexeme(any_of([f"{literal(text)} {closing}" for text in spelled]))
        is_container = bool(schema.keys() & IMPLIED_TYPES.keys())
        if schema.get("type", None if is_container else "string") == "string":
            return self._rules.lexeme(unescaped_text(schema, form.after_value.strip()), closing)
        return f"{self._values.value(schema)} {self._rules.lexeme(closing)}"


def _arguments(rules: Rules, parameters: Mapping[str, Any], form: CallFormat, tagged: bool) -> str:
    document = contract_of(parameters).relaxed
    if tagged:
        return _Tagged(rules, document, form).arguments()
    return Values(rules, document, JSON).value(document)


def _name(name: str, frame: Frame) -> str:
    is_in_string = frame.after_name.startswith('"\\"')
    return literal(JSON.write(name)[1:-1] if is_in_string else name)


def calls_grammar(tools: Tools, form: CallFormat, several: bool, lead: str = "") -> str:
    """For a whole call of any of these tools, or for several."""
    rules = Rules()
    options = []
    with refusing("tools"):
        arguments = {name: _arguments(rules, parameters, form, form.tagged) for name, parameters in tools.items()}
        for frame in own_frames(form):
            named = [f"{rules.lexeme(_name(name, frame), frame.after_name)} {arguments[name]}" for name in tools]
            call = rules.rule(any_of(named))
            further = f"({rules.lexeme(frame.between)} {call})*" if several and frame.between else ""
            # A model that has begun a new line must still be able to end.
            closing = rules.lexeme(frame.closing, "SPACE?") if frame.closing else "SPACE?"
            options.append(f"{rules.lexeme(frame.opening)} {call} {further} {closing}")
        return rules.grammar(f"{leading(lead)} {any_of(options)}")


def naming_grammar(tools: Tools, form: CallFormat) -> str:
    """From a call's marker to the end of an offered name. Its last token may run on into any text."""
    rules = Rules()
    frames = marked_frames(form)
    if form.shares_opening:
        frames.append(frames[0]._replace(opening='"," SPACE?'))
    options = []
    for frame in frames:
        names = any_of([_name(name, frame) for name in tools])
        after_name = frame.after_name or 'SPACE? "<"'
        options.append(f"{rules.lexeme(frame.opening)} {rules.lexeme(names, after_name)}")
    return rules.grammar(f"{any_of(options)} REST?")


def arguments_grammar(parameters: Mapping[str, Any], form: CallFormat, tagged: bool, closing: str) -> str:
    """For the rest of a call whose tool is named. Its last token may run on into any text."""
    with refusing("tools"):
        rules = Rules()
        arguments = _arguments(rules, parameters, form, tagged)
        if tagged:
            return rules.grammar(f"{arguments} {rules.lexeme(tags(closing, form))} REST?")
        ending = rules.lexeme(OBJECT_END) if closing else ""
        return rules.grammar(f"SPACE? {arguments} {ending} REST?")
