"""llama.cpp's grammars, through llguidance's converter, mended where that gives them another meaning.

llguidance's lexer never goes back, so a lexeme `[a-z]+` before "ing" would never end. A grammar without recursion
therefore becomes a single lexeme, and any other has one for each character.
"""

import re
from typing import Any

from ...errors import InputError

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|([\[\]-])|.)", re.S)
_CHARACTER = re.compile(r"\\x..|\\.|.", re.S)
_PART = re.compile(r'#[^\r\n]*|\[(?:\\.|[^\]\\])*\]?|"((?:\\.|[^"\\])*)"', re.S)  # a comment, a class or a literal
_WHOLE = "the-whole-root"
MOST_RULES = 1000  # the converter's time can grow with their square


def _plainly(escape: re.Match[str]) -> str:
    """The converter drops the zeros of a code, and Lark's strings cannot escape a bracket."""
    digits = escape[1] or escape[2]
    if not digits and not escape[3]:
        return escape[0]
    code = int(digits, 16) if digits else ord(escape[3])
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _by_characters(part: re.Match[str]) -> str:
    if not part[1]:
        return part[0]
    return "(" + " ".join(f'"{character}"' for character in _CHARACTER.findall(part[1])) + ")"


def _let_dots_match_newlines(node: Any) -> None:
    if getattr(node, "rx", None) == ".":
        node.rx = "(?s:.)"
    for child in node.children():
        _let_dots_match_newlines(child)


def as_lark(text: str) -> str:
    from llguidance.gbnf_to_lark import GrammarParser, RuleNode, RuleRefNode, resolve

    parser = GrammarParser()
    text = _ESCAPE.sub(_plainly, text)
    if len(parser.parse(text)) > MOST_RULES:  # as it is first, so that an error quotes the user's own spelling
        raise InputError(f"the grammar has over {MOST_RULES} rules", "grammar")
    rules = parser.parse(_PART.sub(_by_characters, text))
    if "root" not in rules:
        raise ValueError("it has no such rule")
    # The converter never makes a lexeme of the root itself.
    whole = RuleNode(_WHOLE, rules["root"].alternatives, comment="")
    rules |= {_WHOLE: whole, "root": RuleNode("root", RuleRefNode(_WHOLE), comment="")}
    resolve(rules)
    for rule in rules.values():
        _let_dots_match_newlines(rule)
        if not whole.rule_is_terminal:
            rule.name = rule.name.lower()  # in Lark, only a name in capitals is a lexeme's
    return "\n".join(map(str, rules.values()))
