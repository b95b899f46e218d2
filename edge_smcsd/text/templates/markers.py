"""Only the template makes control tokens: a caller's text stays text, whatever it spells."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..tokenizer import Tokenizer, continued, with_start

# Unicode noncharacters, which break up a spelling while the template runs.
_BREAK = "\ufdd0"  # in a control token's
_CUT = "\ufdd1"  # in a user-defined token's. llama.cpp finds those in any text, so what follows is encoded afresh


def _any_of(spellings: Iterable[str]) -> str:
    """A pattern that prefers the longest, and never matches if there are none."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _first_character_of(spellings: Iterable[str], flags: int = 0) -> re.Pattern[str]:
    return re.compile(f"(?={_any_of(spellings)})(.)", flags)


class Markers:
    def __init__(self, tokenizer: Tokenizer, turns: str, source: str) -> None:
        """User-defined tokens count if they mark `turns`; in a tool's result, so do all in the template's `source`."""
        self._tokenizer = tokenizer
        self._control = re.compile(f"({_any_of(tokenizer.controls)})")
        self._control_start = _first_character_of(tokenizer.controls, re.S)
        tags = [tag for tag in tokenizer.user_defined if tag[0] + tag[-1] in ("<>", "[]")]
        self._tag_start = _first_character_of(tag for tag in tags if tag in turns)
        self._tag_start_in_result = _first_character_of(tag for tag in tags if tag in source)

    def defused(self, value: Any, in_result: bool = False) -> Any:
        """A copy of a text, or of JSON, in which every marker's spelling is broken up."""
        if isinstance(value, str):
            text = re.sub(f"[{_BREAK}{_CUT}]", "\ufffd", value)
            text = self._control_start.sub(rf"\1{_BREAK}", text)
            tag_start = self._tag_start_in_result if in_result else self._tag_start
            return tag_start.sub(rf"\1{_CUT}", text)
        if isinstance(value, Mapping):
            in_result = in_result or value.get("role") == "tool"
            return {self.defused(key): self.defused(item, in_result) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.defused(item, in_result) for item in value]
        return value

    def encode(self, rendered: str) -> list[int]:
        return with_start(self.encode_part(rendered), self._tokenizer)

    def encode_part(self, rendered: str) -> list[int]:
        """Spellings that are still whole are the template's, and become control tokens."""
        tokenizer = self._tokenizer
        if _BREAK not in rendered and _CUT not in rendered:
            return tokenizer.encode(rendered, controls=True)
        tokens = []
        for i, part in enumerate(self._control.split(rendered)):  # texts and controls take turns
            if i % 2 == 1:
                tokens.append(tokenizer.controls[part])
                continue
            first, *rest = part.replace(_BREAK, "").split(_CUT)
            tokens += tokenizer.encode(first)
            for piece in rest:
                tokens += continued(tokenizer, piece)
        return tokens
