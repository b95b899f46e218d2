"""The parts that all our Lark grammars share, and the grammar of a reply in JSON."""

import json
from typing import Any

from .schema import Schema, reply_schema

_TERMINALS = r"""
SPACE: /[ \n]{1,2}/
ANY: /(?s:.*)/
REST: /(?s:.+)/
KEY: /[a-zA-Z_][a-zA-Z0-9_]{0,40}/
"""
# Little white space, so that a model cannot lose itself in it. `lenient` passes over the keywords that it lacks.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,20}", "lenient": True}}


def literal(text: str) -> str:
    """Lark's strings are JSON's."""
    return json.dumps(text)


def leading(text: str) -> str:
    """What opens a reply: this text, or without one perhaps a little white space."""
    return literal(text) if text else "SPACE?"


def json_rule(schema: Schema) -> str:
    """The body of a rule that leaves a value to llguidance."""
    return f"%json {json.dumps(schema | _JSON_OPTIONS)}"


def grammar_of(start: str, rules: dict[str, str]) -> str:
    return f"start: {start}{_TERMINALS}" + "".join(f"{name}: {body}\n" for name, body in rules.items())


def schema_grammar(schema: Any, lead: str = "") -> str:
    """For a caller's `schema`, after the text `lead`."""
    return grammar_of(f"{leading(lead)} value", {"value": json_rule(reply_schema(schema))})
