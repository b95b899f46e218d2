"""The forms that an answer may be held to beside a schema: a few choices, a regular expression, or a grammar."""

import json
from typing import NamedTuple

from ...errors import InputError
from ...settings import Settings
from . import gbnf
from .lark import grammar_of
from .patterns import respelled


class Form(NamedTuple):
    field: str  # of the request
    lark: str

    def grammar(self, lead: str) -> str:
        """After `lead`, which is in Lark too. The user's rules have a grammar of their own, so that no name clashes."""
        # They come first, so that an error has the user's line numbers.
        return f"answer: %lark {{ {self.lark}\n}}\n" + grammar_of(f"{lead} answer", rules={})


def form_of(settings: Settings) -> Form | None:
    if settings["choices"]:
        return Form("choices", _choices(settings))
    if settings["regex"]:
        return Form("regex", _regex(settings["regex"]))
    if settings["grammar"]:
        return Form("grammar", _grammar(settings["grammar"]))
    return None


def _choices(settings: Settings) -> str:
    banned = [string.casefold() for string in settings["banned_strings"]]
    folded = {choice: choice.casefold() for choice in settings["choices"]}
    allowed = [choice for choice, text in folded.items() if not any(one in text for one in banned)]
    if not allowed:
        raise InputError("each of the choices holds one of the banned_strings", "choices")
    return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, allowed))


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"start: /{regex_to_lark(respelled(pattern), 'd')}/"


def _grammar(text: str) -> str:
    from llguidance.gbnf_to_lark import is_lark_syntax

    if is_lark_syntax(text):
        return text
    try:
        return gbnf.as_lark(text)
    except InputError:
        raise
    except Exception as error:  # it has no class of its own
        cause = " ".join(str(error).split())
        raise InputError(
            f"the grammar is neither GBNF with a root nor Lark with a start: {cause:.200}", "grammar"
        ) from None
