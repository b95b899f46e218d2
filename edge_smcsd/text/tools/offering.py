"""Offering tools: teaching them to a template that knows none, and choosing those of which one must be called."""

import json
from collections.abc import Mapping
from typing import Any

from ...errors import InputError
from ..messages import Message

_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>
To call one, answer in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
If no function helps, answer in words."""


def spelled_out(messages: list[Message], tools: list[Message]) -> list[Message]:
    """The same conversation in ordinary messages, in the Hermes format."""
    plain = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        for call in message.get("tool_calls", ()):
            parts.append(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")
        if role == "tool":
            role, parts = "user", ["<tool_response>", *parts, "</tool_response>"]
        plain.append({"role": role, "content": "\n".join(filter(None, parts))})
    if tools:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, _INSTRUCTIONS.format(listed)])})
    return plain


def forced_functions(tools: list[Message], choice: Any) -> list[Message]:
    """The functions of which one must be called; none if the model may choose to answer in words."""
    functions = [tool["function"] for tool in tools]
    if choice in (None, "auto", "none"):
        return []
    if isinstance(choice, Mapping) and isinstance(choice.get("function"), Mapping):
        forced = [function for function in functions if function["name"] == choice["function"].get("name")]
    else:
        forced = [function for function in functions if choice in ("required", function["name"])]
    if not forced:
        raise InputError(
            "tool_choice must be auto, none, required (with tools) or the name of a given tool", "tool_choice"
        )
    return forced
