"""The ways in which a grammar lets a model frame its calls: all that templates write and that we can read."""

import functools
from typing import NamedTuple

from ..constraints.lark import literal
from .formats import HARMONY, PLAIN, CallFormat, words

_OBJECT = '"{" GAP? "\\"name\\":" GAP? "\\""'
_ARGUMENTS = '"\\"," GAP? ("\\"arguments\\":" | "\\"parameters\\":") GAP?'
_ID = '("," GAP? "\\"id\\":" GAP? /"[0-9A-Za-z_]{1,40}"/)?'  # Mistral's
OBJECT_END = f'{_ID} GAP? "}}"'
_CONTENT_TYPE = '((" " | " "? "<|constrain|>") ("json" | "code"))?'


class Frame(NamedTuple):
    """opening + name + after_name + arguments + closing. The texts are Lark's."""

    marker: str  # plain text, with which the opening begins
    opening: str
    after_name: str
    closing: str
    between: str = ""  # from one call's arguments to the next one's name, if there can be a next
    tagged: bool = False


def tags(text: str, form: CallFormat) -> str:
    """Models of one format differ in the line breaks between its tags."""
    if not form.bare_strings:
        return literal(text)
    return " ".join(f"SPACE? {literal(word)}" if word.startswith("<") else literal(word) for word in words(text))


def _objects(marker: str, before: str, after: str, between: str) -> Frame:
    opening = f"{literal(marker)} SPACE? {before} {_OBJECT}"
    return Frame(
        marker=marker,
        opening=opening,
        after_name=_ARGUMENTS,
        closing=f"{OBJECT_END} {after}",
        between=f"{OBJECT_END} {between} {_OBJECT}",
    )


_JSON_FRAMES = (
    _objects("", before="", after="", between='";" SPACE?'),
    _objects("<|python_tag|>", before="", after="", between='";" SPACE?'),
    _objects(
        "<tool_call>",
        before="",
        after='SPACE? "</tool_call>"',
        between='SPACE? "</tool_call>" SPACE? "<tool_call>" SPACE?',
    ),
    _objects("<tool_call>", before='"[" GAP?', after='GAP? "]" SPACE? "</tool_call>"', between='"," GAP?'),
    _objects("[TOOL_CALLS]", before='"[" GAP?', after='GAP? "]"', between='"," GAP?'),
    Frame(
        marker="[TOOL_CALLS]",
        opening='"[TOOL_CALLS]"',
        after_name='("[CALL_ID]" /[0-9A-Za-z_]{1,40}/)? "[ARGS]"',
        closing="",
        between='SPACE? "[TOOL_CALLS]"',
    ),
    Frame(
        marker="<function=",
        opening='"<function="',
        after_name='">"',
        closing='"</function>"',
        between='"</function>" SPACE? "<function="',
    ),
)
# The recipient stands after the channel, or as the template has it, before.
_HARMONY_FRAMES = (
    Frame(
        marker="",
        opening='"<|channel|>" ("commentary" | "analysis") " to=functions."',
        after_name=f'{_CONTENT_TYPE} "<|message|>"',
        closing="",
    ),
    Frame(
        marker="",
        opening='" to=functions."',
        after_name=f'"<|channel|>" ("commentary" | "analysis") {_CONTENT_TYPE} "<|message|>"',
        closing="",
    ),
)


def _tagged_frames(form: CallFormat) -> tuple[Frame, ...]:
    opening = tags(form.opening, form)
    closing = tags(form.after_arguments + form.closing, form)
    between = f"{closing} SPACE? {opening}"
    if form.shares_opening:
        between = literal(form.after_arguments + form.separator)
    usual = Frame(
        marker=words(form.opening)[0],
        opening=opening,
        after_name=tags(form.after_name, form),
        closing=closing,
        between=between,
        tagged=True,
    )
    if not form.short_opening:
        return (usual,)
    return usual, usual._replace(marker=form.short_opening, opening=literal(form.short_opening))


@functools.cache
def own_frames(form: CallFormat) -> tuple[Frame, ...]:
    if form is HARMONY:
        return _HARMONY_FRAMES
    return _JSON_FRAMES if form is PLAIN else _tagged_frames(form)


@functools.cache
def own_markers(form: CallFormat) -> tuple[str, ...]:
    """Those that begin a call even while the model is reasoning."""
    return tuple(dict.fromkeys(frame.marker for frame in own_frames(form) if frame.marker))


def marked_frames(form: CallFormat) -> list[Frame]:
    """Those that cannot be mistaken for an answer. Any model but gpt-oss may fall back on JSON."""
    if form is HARMONY:
        return list(_HARMONY_FRAMES)
    frames = dict.fromkeys([*own_frames(form), *_JSON_FRAMES])
    usable = [frame for frame in frames if frame.tagged or frame.marker != form.short_opening]
    return [frame for frame in usable if frame.marker]
