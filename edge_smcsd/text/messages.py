"""Check a caller's messages and tools, and put them in the one shape that templates expect."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..media.medium import Medium, medium_of

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # clients and templates each know only one
MOST_MESSAGES = 4096
MOST_TOOLS = 256
DEEPEST_JSON = 64
_TEXT_PARTS = ("text", "refusal")
_MEDIA_PARTS = ("image_url", "input_audio", "image", "audio", "audio_url")  # OpenAI's, transformers' and vLLM's
Message = dict[str, Any]


def check_json(value: Any, field: str, depth: int = DEEPEST_JSON) -> None:
    """Raise unless JSON could hold this value, within `depth` levels."""
    if isinstance(value, str | int | float | None):
        return
    if not isinstance(value, Mapping | list | tuple):
        raise InputError(f"{field} holds a {type(value).__name__}, which JSON lacks", field)
    if depth == 0:
        raise InputError(f"{field} is nested more than {DEEPEST_JSON} levels deep", field)
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        raise InputError(f"{field} has a key that is not a string", field)
    items = value.values() if isinstance(value, Mapping) else value
    for item in items:
        check_json(item, field, depth - 1)


def _is_text_part(part: Any) -> bool:
    """Its text is under the name of its type."""
    return isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS and isinstance(part.get(part["type"]), str)


def _part(part: Any, field: str) -> str | Medium:
    if _is_text_part(part):
        return str(part[part["type"]])
    if not isinstance(part, Mapping) or part.get("type") not in _MEDIA_PARTS:
        raise InputError(f"{field} may hold only parts of the types {', '.join(_TEXT_PARTS + _MEDIA_PARTS)}", field)
    given = part.get(part["type"])
    if isinstance(given, Mapping):
        given = given.get("url") or given.get("data")
    return medium_of(given, field)


def _parts(content: Any, field: str) -> list[str | Medium]:
    if content is None or isinstance(content, str):
        return [content] if content else []
    if not isinstance(content, list | tuple):
        raise InputError(f"{field} must be a string or a list of parts", field)
    return [_part(part, field) for part in content]


def _words(parts: list[str | Medium]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _content(message: Mapping[str, Any], field: str) -> Message:
    """Its text, and if it has any media, all its `parts` in order. Ollama's `images` come before the text."""
    images = message.get("images") or []
    if not isinstance(images, list | tuple):
        raise InputError(f"{field}.images must be a list", f"{field}.images")
    parts: list[str | Medium] = [medium_of(image, f"{field}.images") for image in images]
    parts += _parts(message.get("content"), f"{field}.content")
    text = _words(parts) or _words(_parts(message.get("refusal"), f"{field}.refusal"))
    has_media = any(isinstance(part, Medium) for part in parts)
    return {"content": text, "parts": parts} if has_media else {"content": text}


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


def _normal_message(message: Any, number: int, earlier_thought: str) -> Message:
    field = f"messages[{number}]"
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise InputError(f"{field}.role must be one of {', '.join(ROLES)}", f"{field}.role")
    role = "system" if message["role"] == "developer" else message["role"]
    entry: Message = {"role": role, **_content(message, field)}
    thought = next((message[key] for key in REASONING_KEYS if message.get(key)), earlier_thought)
    if role == "assistant" and thought and isinstance(thought, str):
        entry |= dict.fromkeys(REASONING_KEYS, thought)
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple) or role != "assistant":
            raise InputError(f"{field}.tool_calls must be a list, in an assistant's message", f"{field}.tool_calls")
        entry["tool_calls"] = [_call(call, f"{field}.tool_calls", f"{number}.{i}") for i, call in enumerate(calls)]
    if role == "tool":
        entry["tool_call_id"] = _call_id(message.get("tool_call_id"))
    return entry


def _pair_with_call(result: Message, tool_name: Any, unanswered: list[Message]) -> None:
    """By its id. Ollama's clients send none, so results then pair with calls by their tool, or else by order."""
    by_id = [call for call in unanswered if call["id"] == result["tool_call_id"]]
    by_name = [call for call in unanswered if call["function"]["name"] == tool_name]
    call = (by_id or by_name or unanswered)[0]
    unanswered.remove(call)
    result["tool_call_id"] = call["id"]
    result["name"] = call["function"]["name"]


def normal_messages(messages: Any, limited: bool = True) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages or (limited and len(messages) > MOST_MESSAGES):
        raise InputError(f"messages must be a list of 1 to {MOST_MESSAGES} messages", "messages")
    normal = []
    unanswered: list[Message] = []  # of the latest calls
    earlier_thought = ""
    for number, message in enumerate(messages):
        if isinstance(message, Mapping) and message.get("role") == "thinking":  # as Continue sends reasoning back
            earlier_thought += _words(_parts(message.get("content"), f"messages[{number}].content"))
            continue
        entry = _normal_message(message, number, earlier_thought)
        earlier_thought = ""
        if "tool_calls" in entry:
            unanswered = list(entry["tool_calls"])
        if entry["role"] == "tool" and unanswered:
            _pair_with_call(entry, message.get("tool_name") or message.get("name"), unanswered)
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


def alternating(messages: list[Message]) -> list[Message]:
    """For strict templates: system text joins the user's, and neighbours of one role become one message."""
    merged: list[Message] = []
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        before = merged[-1] if merged else {}
        if before.get("role") == role and role != "tool" and "tool_calls" not in before:
            merged[-1] = {**message, "role": role, "content": f"{before['content']}\n\n{message['content']}"}
        else:
            merged.append({**message, "role": role})
    return merged
