"""The forms in which models write tool calls. Reading, writing and the grammar of a forced call follow from these."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .notation import GEMMA, JSON, PYTHON, Notation


class CallFormat(NamedTuple):
    """opening + name + after_name + arguments + after_arguments + closing. A reader is lenient about white space.

    Each argument is before_key + key + before_value + value + after_value. With no `before_value` they are one object.
    """

    opening: str
    after_name: str
    closing: str
    before_key: str = ""
    before_value: str = ""
    after_value: str = ""  # if there is one, strings are bare, and so the tool's schema must say what is a string
    after_arguments: str = ""
    separator: str = ""  # between arguments, and between calls that share an opening
    notation: Notation = JSON

    @property
    def markers(self) -> list[str]:
        return [piece for piece in (*self[:-1], self.notation.quote) if isinstance(piece, str) and piece.strip()]

    def value(self, value: Any) -> str:
        return value if self.after_value and isinstance(value, str) else self.notation.write(value)

    def write(self, functions: Iterable[Mapping[str, Any]]) -> str:
        calls = [
            f"{one['name']}{self.after_name}{self._arguments(one['arguments'])}{self.after_arguments}"
            for one in functions
        ]
        return (
            self.opening
            + (self.separator if self.after_arguments else self.closing + self.opening).join(calls)
            + self.closing
        )

    def _arguments(self, arguments: Any) -> str:
        if not self.before_value or not isinstance(arguments, dict):
            return self.notation.write(arguments)
        pairs = (
            self.before_key + key + self.before_value + self.value(value) + self.after_value
            for key, value in arguments.items()
        )
        return self.separator.join(pairs)


def words(literal: str) -> list[str]:
    """Its tags, and what stands between them."""
    return re.findall(r"<[^<>\s]*>?|[^<\s]+", literal)


@functools.cache
def loosely(literal: str) -> re.Pattern[str]:
    """With any white space before it, around its tags and within it, but none after it."""
    return re.compile("".join(rf"\s*{re.escape(word)}" for word in words(literal)))


# Llama 3's. Hermes, Qwen 2.5 and 3, and Mistral put markers around the same object, and accept it bare.
PLAIN = CallFormat('{"name": "', '", "arguments": ', "}")
QWEN = CallFormat(
    "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", "<parameter=", ">\n", "\n</parameter>\n"
)
GLM = CallFormat("<tool_call>", "", "</tool_call>", "<arg_key>", "</arg_key><arg_value>", "</arg_value>")
LFM = CallFormat("<|tool_call_start|>[", "(", "]<|tool_call_end|>", "", "=", "", ")", ", ", PYTHON)
GEMMA_4 = CallFormat("<|tool_call>call:", "{", "}<tool_call|>", "", ":", separator=",", notation=GEMMA)
HARMONY = CallFormat("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "")
FORMATS = (PLAIN, QWEN, GLM, LFM, GEMMA_4, HARMONY)
# For templates that list tools and never write a call, by what their source holds.
SIGNS = {"List of tools: ": LFM}
