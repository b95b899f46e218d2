"""Only the template makes control tokens: a caller's text stays text, whatever it spells."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..tokenizer import Tokenizer

# Unicode noncharacters, which break up a spelling while the template runs. llama.cpp finds a user-defined token in any
# text, so after the second kind the text is encoded afresh.
_BREAK, _CUT = "\ufdd0", "\ufdd1"


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


class Markers:
    def __init__(self, tokenizer: Tokenizer, turns: str, source: str) -> None:
        """User-defined tokens count if they mark `turns`; in a tool's result, so do all in the template's `source`."""
        self._tokenizer, controls = tokenizer, _any_of(tokenizer.controls)
        tags = [tag for tag in tokenizer.user_defined if tag[0] + tag[-1] in ("<>", "[]")]
        self._control, self._before_control = re.compile(f"({controls})"), re.compile(f"(?={controls})(.)", re.S)
        self._before_tag = [re.compile(f"(?={_any_of(t for t in tags if t in text)})(.)") for text in (turns, source)]

    def defused(self, value: Any, result: bool = False) -> Any:
        if isinstance(value, str):
            text = self._before_control.sub(rf"\1{_BREAK}", re.sub(f"[{_BREAK}{_CUT}]", "\ufffd", value))
            return self._before_tag[result].sub(rf"\1{_CUT}", text)
        if isinstance(value, Mapping):
            result |= value.get("role") == "tool"
            return {self.defused(key): self.defused(item, result) for key, item in value.items()}
        return [self.defused(item, result) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, rendered: str) -> list[int]:
        tokenizer, tokens = self._tokenizer, []
        if _BREAK not in rendered and _CUT not in rendered:
            return with_start(tokenizer.encode(rendered, controls=True), tokenizer)
        for i, part in enumerate(self._control.split(rendered)):
            first, *rest = part.replace(_BREAK, "").split(_CUT)
            tokens += [tokenizer.controls[part]] if i % 2 else tokenizer.encode(first)
            tokens += [token for piece in rest for token in continued(tokenizer, piece)]
        return with_start(tokens, tokenizer)


def continued(tokenizer: Tokenizer, text: str, controls: bool = False) -> list[int]:
    """Without the space that some tokenizers put before a text."""
    lead = "\n" * tokenizer.prefixes_space
    return tokenizer.encode(lead + text, controls)[len(tokenizer.encode(lead)) :]


def with_start(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """Exactly one start token if the model wants one, whether or not the text wrote it."""
    return tokens if tokenizer.start is None or tokens[:1] == [tokenizer.start] else [tokenizer.start, *tokens]
