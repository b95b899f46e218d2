"""Check a caller's messages and tools, and put them in the one shape that templates expect."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ..errors import InputError

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # clients and templates each know only one
MOST_MESSAGES, MOST_TOOLS, DEEPEST_JSON = 4096, 256, 64
Message = dict[str, Any]


def check_json(value: Any, field: str, depth: int = DEEPEST_JSON) -> None:
    if isinstance(value, Mapping | list | tuple):
        if depth == 0:
            raise InputError(f"{field} is nested more than {DEEPEST_JSON} levels deep", field)
        if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
            raise InputError(f"{field} has a key that is not a string", field)
        for item in value.values() if isinstance(value, Mapping) else value:
            check_json(item, field, depth - 1)
    elif not isinstance(value, str | int | float | None):
        raise InputError(f"{field} holds a {type(value).__name__}, which JSON lacks", field)


def _text(content: Any, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InputError(f"{field} must be a string or a list of text parts", field)
    if not all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        raise InputError(f"{field} may hold only text parts: images and audio are not supported", field)
    return "\n".join(part["text"] for part in content)


def _function(item: Any, field: str) -> Mapping[str, Any]:
    function = item.get("function") if isinstance(item, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError(f"each of {field} needs a function with a name", field)
    check_json(function, field)
    return function


def _call_id(given: Any) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _call(call: Any, field: str, fallback_id: str) -> Message:
    if all(hasattr(call, name) for name in ("name", "arguments", "id")):  # one of a reply's own
        call = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    function = _function(call, field)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # a reply that was cut leaves half of them
            arguments = json.loads(arguments)
        check_json(arguments, field)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": _call_id(call.get("id") or fallback_id), "type": "function", "function": function}


def normal_messages(messages: Any, limited: bool = True) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages or (limited and len(messages) > MOST_MESSAGES):
        raise InputError(f"messages must be a list of 1 to {MOST_MESSAGES} messages", "messages")
    normal, unanswered, earlier_thought = [], list[Message](), ""
    for i, message in enumerate(messages):
        field = f"messages[{i}]"
        if isinstance(message, Mapping) and message.get("role") == "thinking":  # as Continue sends reasoning back
            earlier_thought += _text(message.get("content"), f"{field}.content")
            continue
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise InputError(f"{field}.role must be one of {', '.join(ROLES)}", f"{field}.role")
        if message.get("images"):
            raise InputError(f"{field}.images: images are not supported", f"{field}.images")
        role = "system" if message["role"] == "developer" else message["role"]
        entry = {"role": role, "content": _text(message.get("content"), f"{field}.content")}
        thought = next((message[key] for key in REASONING_KEYS if message.get(key)), earlier_thought)
        earlier_thought = ""
        if role == "assistant" and thought and isinstance(thought, str):
            entry |= dict.fromkeys(REASONING_KEYS, thought)
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list | tuple) or role != "assistant":
                raise InputError(f"{field}.tool_calls must be a list, in an assistant's message", f"{field}.tool_calls")
            unanswered = [_call(call, f"{field}.tool_calls", f"{i}.{j}") for j, call in enumerate(calls)]
            entry["tool_calls"] = list(unanswered)
        if role == "tool":
            # Ollama's clients send no id, so results then pair with calls by order.
            entry["tool_call_id"] = _call_id(message.get("tool_call_id"))
            if call := next((c for c in unanswered if c["id"] == entry["tool_call_id"]), next(iter(unanswered), None)):
                unanswered.remove(call)
                entry |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        normal.append(entry)
    if not normal:
        raise InputError("messages holds nothing but reasoning", "messages")
    return normal


def normal_tools(tools: Any) -> list[Message]:
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MOST_TOOLS:
        raise InputError(f"tools must be a list of at most {MOST_TOOLS} tools", "tools")
    normal = []
    for tool in tools or ():
        function = _function(tool, "tools")
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, Mapping):
            raise InputError("a tool's parameters must be a JSON Schema object", "tools")
        described = {
            "name": function["name"],
            "description": function.get("description") or "",
            "parameters": parameters,
        }
        normal.append({"type": "function", "function": described})
    return normal


def one_system(messages: list[Message]) -> list[Message]:
    """For templates that know a system message only at the start."""
    texts = [message["content"] for message in messages if message["role"] == "system"]
    first = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    return first + [message for message in messages if message["role"] != "system"]


def alternating(messages: list[Message]) -> list[Message]:
    """For strict templates: system text joins the user's, and neighbours of one role become one message."""
    merged: list[Message] = []
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        if merged and merged[-1]["role"] == role != "tool" and "tool_calls" not in merged[-1]:
            merged[-1] = {**message, "role": role, "content": f"{merged[-1]['content']}\n\n{message['content']}"}
        else:
            merged.append({**message, "role": role})
    return merged
