"""Offering tools: teaching them to a template that knows none, and choosing those of which one must be called."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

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


class Allowed(NamedTuple):
    tools: list[Message]
    choice: Any


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _ordinary(message: Message) -> Message:
    role = message["role"]
    parts = [message["content"]]
    for call in message.get("tool_calls", ()):
        parts.append(f"<tool_call>\n{_as_json(call['function'])}\n</tool_call>")
    if role == "tool":
        role = "user"
        parts = ["<tool_response>", *parts, "</tool_response>"]
    return {"role": role, "content": "\n".join(filter(None, parts))}


def spelled_out(messages: list[Message], tools: list[Message]) -> list[Message]:
    """The same conversation in ordinary messages, in the Hermes format."""
    plain = list(map(_ordinary, messages))
    if not tools:
        return plain
    instructions = _INSTRUCTIONS.format("\n".join(_as_json(tool["function"]) for tool in tools))
    if plain[0]["role"] == "system":
        plain[0]["content"] += "\n\n" + instructions
    else:
        plain.insert(0, {"role": "system", "content": instructions})
    return plain


def allowed_tools(tools: list[Message], choice: Any) -> Allowed:
    """OpenAI's `allowed_tools` leaves only some of the tools to choose from."""
    if not isinstance(choice, Mapping) or choice.get("type") != "allowed_tools":
        return Allowed(tools, choice)
    try:
        names = {tool["function"]["name"] for tool in choice["allowed_tools"]["tools"]}
        mode = choice["allowed_tools"].get("mode", "auto")
    except (LookupError, TypeError):
        raise InputError("tool_choice.allowed_tools needs a list of tools with names", "tool_choice") from None
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        raise InputError(f"tool_choice allows {unknown.pop()!r:.80}, which is none of the tools", "tool_choice")
    return Allowed([tool for tool in tools if tool["function"]["name"] in names], mode)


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
        choices = "auto, none, required (with tools) or the name of a given tool"
        raise InputError(f"tool_choice must be {choices}", "tool_choice")
    return forced
