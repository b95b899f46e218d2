"""The forms in which models write tool calls. Reading, writing and the grammar of a forced call follow from these."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..constraints.notation import GEMMA, JSON, PYTHON, Notation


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
    short_opening: str = ""  # the end of the opening, with which a model sometimes begins

    @property
    def tagged(self) -> bool:
        """Whether the arguments are written one by one, and not as one object."""
        return bool(self.before_value)

    @property
    def bare_strings(self) -> bool:
        return bool(self.after_value)

    @property
    def shares_opening(self) -> bool:
        """Whether several calls stand between one opening and one closing."""
        return bool(self.after_arguments)

    @property
    def padding(self) -> str:
        """What the format itself puts on both sides of a bare value."""
        return "\n" if self.before_value.endswith("\n") else ""

    @property
    def markers(self) -> list[str]:
        pieces = [piece for piece in self if isinstance(piece, str)]
        return [piece for piece in (*pieces, self.notation.quote) if piece.strip()]

    def value(self, value: Any) -> str:
        return value if self.bare_strings and isinstance(value, str) else self.notation.write(value)

    def write(self, functions: Iterable[Mapping[str, Any]]) -> str:
        calls = [
            f"{one['name']}{self.after_name}{self._arguments(one['arguments'])}{self.after_arguments}"
            for one in functions
        ]
        between = self.separator if self.shares_opening else self.closing + self.opening
        return self.opening + between.join(calls) + self.closing

    def _arguments(self, arguments: Any) -> str:
        if not self.tagged or not isinstance(arguments, dict):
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
PLAIN = CallFormat(opening='{"name": "', after_name='", "arguments": ', closing="}")
QWEN = CallFormat(
    opening="<tool_call>\n<function=",
    after_name=">\n",
    before_key="<parameter=",
    before_value=">\n",
    after_value="\n</parameter>\n",
    closing="</function>\n</tool_call>",
    short_opening="<function=",
)
GLM = CallFormat(
    opening="<tool_call>",
    after_name="",
    before_key="<arg_key>",
    before_value="</arg_key><arg_value>",
    after_value="</arg_value>",
    closing="</tool_call>",
)
LFM = CallFormat(
    opening="<|tool_call_start|>[",
    after_name="(",
    before_value="=",
    separator=", ",
    after_arguments=")",
    closing="]<|tool_call_end|>",
    notation=PYTHON,
)
GEMMA_4 = CallFormat(
    opening="<|tool_call>call:",
    after_name="{",
    before_value=":",
    separator=",",
    closing="}<tool_call|>",
    notation=GEMMA,
)
HARMONY = CallFormat(
    opening="<|channel|>commentary to=functions.", after_name=" <|constrain|>json<|message|>", closing=""
)
FORMATS = (PLAIN, QWEN, GLM, LFM, GEMMA_4, HARMONY)
# For templates that list tools and never write a call, by what their source holds.
SIGNS = {"List of tools: ": LFM}
