"""Tool calls: teaching them to a template that knows none, forcing them, and reading them from a reply."""

import contextlib
import json
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError
from .messages import Message, check_json

# Hermes and Qwen; Mistral; Llama 3, which may also open its reply with the bare object.
OPENINGS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=")
MARKERS = (*OPENINGS, "</tool_call>", "</function>", "[ARGS]", "[CALL_ID]")
_FILLER = re.compile(r"(?:\s|[;,]|</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|</function>)*")
_NAME_FIRST = re.compile(r"<function=([^>\s]+)>\s*|([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")

_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>
To call one, answer in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
If no function helps, answer in words."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(8)}", compare=False)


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


def _values(text: str) -> Iterator[Any]:
    at, decoder = 0, json.JSONDecoder(strict=False)
    while (filler := _FILLER.match(text, at)) and (at := filler.end()) < len(text):
        named = _NAME_FIRST.match(text, at)
        value, at = decoder.raw_decode(text, named.end() if named else at)
        if named:
            yield {"name": named[1] or named[2], "arguments": value}
        else:
            yield from value if isinstance(value, list) else [value]


def parse_calls(text: str, names: Collection[str]) -> list[ToolCall]:
    """The well-formed calls of known tools that open the text."""
    calls: list[ToolCall] = []
    with contextlib.suppress(ValueError, AttributeError, KeyError, TypeError, RecursionError):
        for value in _values(text):
            arguments = value.get("arguments", value.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            check_json(arguments, "arguments")
            json.dumps(arguments, allow_nan=False)
            if value["name"] not in names or not isinstance(arguments, dict):
                break
            calls.append(ToolCall(value["name"], arguments))
    return calls
