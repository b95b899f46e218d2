"""A schema's regular expressions, which are JavaScript's or Python's, in the forms that our two engines take."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_ANYTHING = "(?s:.*)"
_PART = re.compile(
    r"""\\[pPxu]\{\w+\} | \\k<\w+> | \\.      # an escape
    | \[\^?\]?(?:\\.|[^\]\\])*\]              # a class
    | \{\d*,?\d*(?<!\{)\}                     # a count
    | \(\?P=\w+\) | \(\?[a-z]+\)              # a named reference, and flags
    | \((?:\?(?:<?[=!]|P?<\w+>|[a-z-]*:))?    # a group's opening
    | .""",
    re.S | re.X,
)
# An escape, perhaps with a dash that opens no range, or what only Rust gives a meaning within a class.
_CLASS_PART = re.compile(r"\\[wdsWDS]-|\\.|[\[&~]")
_IN_RUST = {"{": r"\{", r"\A": "^", r"\Z": "$", r"\z": "$", r"\<": "<", r"\>": ">"}
_FLAGS = re.compile(r"\(\?([a-z]+)\)")
_REFERENCE = re.compile(r"\\[1-9]|\\k<\w+>|\(\?P=\w+\)")
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_POSITIONS = ("^", "$", r"\b", r"\B")
_QUANTIFIERS = tuple("*+?{")


class _Group(NamedTuple):
    opening: str
    branches: "list[list[str | _Group]]"


def _in_class(found: re.Match[str]) -> str:
    text = found[0]
    if len(text) == 1:
        return "\\" + text
    if len(text) == 3:
        return text[:2] + r"\-"
    return text[1] if text in (r"\<", r"\>") else text


def _parts(pattern: str) -> Iterator[str]:
    for part in _PART.findall(pattern):
        if part.startswith("["):
            yield "[" + _CLASS_PART.sub(_in_class, part[1:])
        else:
            yield _IN_RUST.get(part, part.replace("{,", "{0,"))


def respelled(pattern: str) -> str:
    """With the same meaning, and without the few spellings that Rust's engines lack."""
    return "".join(_parts(pattern))


def _group(opening: str, parts: Iterator[str]) -> _Group:
    """It takes the parts up to its closing bracket."""
    group = _Group(opening, [[]])
    for part in parts:
        if part == ")":
            break
        if part == "|":
            group.branches.append([])
        elif part.startswith("(") and not part.endswith(")"):
            group.branches[-1].append(_group(part, parts))
        else:
            group.branches[-1].append(part)
    return group


def _is_quantifier(item: str | _Group) -> bool:
    return isinstance(item, str) and item.startswith(_QUANTIFIERS)


def _is_plain_group(item: str | _Group) -> bool:
    return isinstance(item, _Group) and item.opening not in _LOOK_AROUNDS


def _pad_starts(group: _Group) -> bool:
    """Let any text come before each branch that has no anchor. Gives whether there was one such."""
    padded = False
    for branch in group.branches:
        first = branch[0] if branch else ""
        if isinstance(first, _Group) and _is_plain_group(first) and not any(map(_is_quantifier, branch[1:2])):
            padded |= _pad_starts(first)
        elif first != "^":
            branch.insert(0, _ANYTHING)
            padded = True
    return padded


def _pad_ends(group: _Group) -> bool:
    padded = False
    for branch in group.branches:
        last = branch[-1] if branch else ""
        if isinstance(last, _Group) and _is_plain_group(last):
            padded |= _pad_ends(last)
        elif last != "$":
            branch.append(_ANYTHING)
            padded = True
    return padded


def _regular(item: str | _Group) -> str:
    """What looks around or back is no regular language, and gives way to something that allows more."""
    if isinstance(item, str):
        if item in _POSITIONS:
            return "(?:)"
        return _ANYTHING if _REFERENCE.fullmatch(item) else item
    if item.opening in _LOOK_AROUNDS:
        return "(?:)"
    opening = item.opening if item.opening.endswith(":") else "(?:"  # names could clash with another pattern's
    return opening + "|".join("".join(map(_regular, branch)) for branch in item.branches) + ")"


class Whole(NamedTuple):
    pattern: str  # for all of a text, and without anchors
    anchored: bool  # the original, too, spoke of all of it


def whole(pattern: str) -> Whole:
    """A schema's pattern is a search. This one matches at least every text in which that search succeeds."""
    flags = _FLAGS.match(pattern)
    opening = f"(?{flags[1]}:" if flags else "(?:"
    group = _group(opening, _parts(pattern[flags.end() :] if flags else pattern))
    open_start = _pad_starts(group)
    open_end = _pad_ends(group)
    return Whole(_regular(group), anchored=not open_start and not open_end)
