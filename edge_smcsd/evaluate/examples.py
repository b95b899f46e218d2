"""The examples in a HumanEval docstring, as assertions. They are all that a user would have to choose by."""

import ast
import contextlib
import re

# Between a call and its value. After `>>>` that is only a new line.
_GIVES = re.compile(r"[ \t]*(?:\n\s*|#?\s*(?:={1,2}>|->|➞|==?|(?:should )?returns?))\s*([^\n]*)")
_NOT_LITERAL = (ValueError, SyntaxError, TypeError)
_SPELLINGS = {"true": "True", "false": "False"}
_EQUAL = """
def _equal(found, wanted):
    return abs(found - wanted) < 1e-6 if isinstance(wanted, float) else found == wanted
"""


def _call_at(text: str, start: int) -> str | None:
    """The call that begins there, if its arguments are literals."""
    for closing in re.finditer(r"\)", text[start:]):
        source = text[start : start + closing.end()]
        with contextlib.suppress(*_NOT_LITERAL):
            call = ast.parse(source, mode="eval").body
            if isinstance(call, ast.Call) and call.args:
                list(map(ast.literal_eval, call.args))
                return source
            return None
    return None


def _value(text: str) -> str | None:
    """It may have a remark after it, or its working before it."""
    for spelled in (text, text.rpartition(" = ")[2]):
        source = spelled.partition(" #")[0].strip().removesuffix(".")
        with contextlib.suppress(*_NOT_LITERAL):
            return repr(ast.literal_eval(_SPELLINGS.get(source, source)))
    return None


def assertions(prompt: str, name: str) -> list[str]:
    found = []
    for mention in re.finditer(rf"(?<!def )\b{re.escape(name)}\(", prompt):
        call = _call_at(prompt, mention.start())
        gives = _GIVES.match(prompt, mention.start() + len(call)) if call else None
        if gives and (value := _value(gives[1])):
            found.append(f"assert _equal({call}, {value})")
    return found


def tests_of(prompt: str, name: str) -> str:
    """Without examples they show only that the code loads."""
    return "\n".join([_EQUAL, *assertions(prompt, name)])
