"""The parts that all our Lark grammars share."""

import json

from .parts import Schema

LONGEST_GRAMMAR = 8 << 20  # characters
# Little white space, so that a model cannot lose itself in it.
_GAP = r" |\n[ \t]{0,20}"
_TERMINALS = rf"""
SPACE: /[ \n]{{1,2}}/
GAP: /{_GAP}/
REST: /(?s:.+)/
"""
_JSON_OPTIONS = {
    "whitespace_pattern": _GAP,
    "lenient": True,  # toward limits on the number of properties that it cannot hold
    "json_allow_general_unicode_escapes": True,  # or `\u00e9` could only end as a control character
}


def literal(text: str) -> str:
    """Lark's strings are JSON's. An empty text gives nothing."""
    return json.dumps(text) if text else ""


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def any_of(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def leading(text: str) -> str:
    """What opens a reply: this text, or without one perhaps a little white space."""
    return literal(text) or "SPACE?"


def json_rule(schema: Schema) -> str:
    """The body of a rule that leaves a value to llguidance."""
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"


def grammar_of(start: str, rules: dict[str, str]) -> str:
    return f"start: {start}{_TERMINALS}" + "".join(f"{name}: {body}\n" for name, body in rules.items())


class Rules:
    """A grammar as it is built. Each method adds a rule, and gives its name."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}  # by body
        self._count = 0
        self._size = 0

    def reserve(self, initial: str = "r") -> str:
        """For a rule that may refer to itself."""
        self._count += 1
        return f"{initial}{self._count}"

    def define(self, name: str, body: str) -> str:
        self._size += len(name) + len(body)
        if self._size > LONGEST_GRAMMAR:
            raise ValueError("it is too large")
        self._bodies[name] = body
        return name

    def rule(self, body: str, initial: str = "r") -> str:
        key = f"{initial} {body}"
        if key not in self._names:
            self._names[key] = self.define(self.reserve(initial), body)
        return self._names[key]

    def lexeme(self, *parts: str) -> str:
        """llguidance's lexer never goes back, so what must be matched as one is named as one."""
        body = " ".join(filter(None, parts))
        return self.rule(body, initial="T") if body else ""

    def grammar(self, start: str) -> str:
        return grammar_of(start, self._bodies)
