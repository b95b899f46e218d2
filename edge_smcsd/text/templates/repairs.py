"""Ordinary conversations that some templates refuse or garble, in a shape that they take."""

import itertools
import re

from ..messages import Message

ACKNOWLEDGEMENT = "I have the result."
_GEMMA_MENDS = (
    (re.compile(r"<tool_response\|>(?=<\|turn>)"), "<tool_response|><turn|>\n"),
    (re.compile(r"<turn\|>\n(?!<\|turn>)"), "<turn|>\n<|turn>model\n"),
)


def _texts(messages: list[Message]) -> list[str]:
    return [message["content"] for message in messages]


def with_one_system(messages: list[Message]) -> list[Message]:
    """For templates that know a system message only at the start.

    A later one joins its neighbour. In the first it would change the prompt's start, and so defeat the cache.
    """
    runs = [list(run) for _, run in itertools.groupby(messages, key=lambda message: message["role"] == "system")]
    folded: list[Message] = []
    for run, following in itertools.pairwise([*runs, []]):
        if run[0]["role"] != "system":
            folded += run
        elif not folded:
            folded.append({"role": "system", "content": "\n\n".join(_texts(run))})
        elif folded[-1]["role"] != "assistant":
            folded[-1] = {**folded[-1], "content": "\n\n".join(_texts([folded[-1], *run]))}
        elif following and following[0]["role"] != "assistant":
            following[0] = {**following[0], "content": "\n\n".join(_texts([*run, following[0]]))}
        else:
            folded.append({"role": "user", "content": "\n\n".join(_texts(run))})
    return folded


def with_system_in_question(messages: list[Message]) -> list[Message]:
    """For templates that show the system prompt only when a user has the last word."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    return [{"role": "user", "content": "\n\n".join(_texts(messages[:2]))}, *messages[2:]]


def with_results_acknowledged(messages: list[Message]) -> list[Message]:
    """For templates that let no user speak straight after a tool."""
    repaired: list[Message] = []
    for message in messages:
        if message["role"] == "user" and repaired and repaired[-1]["role"] == "tool":
            repaired.append({"role": "assistant", "content": ACKNOWLEDGEMENT})
        repaired.append(message)
    return repaired


def with_single_calls(messages: list[Message]) -> list[Message]:
    """For templates that know one call to a message. Each later call moves to just before its result."""
    repaired: list[Message] = []
    waiting: dict[str, Message] = {}  # calls, by id

    def alone(call: Message) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    for message, following in itertools.pairwise([*messages, {}]):
        calls = message.get("tool_calls", [])
        if message["role"] != "tool":
            repaired += map(alone, waiting.values())  # they got no result
            waiting = {call["id"]: call for call in calls}
        if calls:
            first = waiting.pop(following.get("tool_call_id", ""), None) or waiting.pop(calls[0]["id"])
            repaired.append({**message, "tool_calls": [first]})
            continue
        if message.get("tool_call_id") in waiting:
            repaired.append(alone(waiting.pop(message["tool_call_id"])))
        repaired.append(message)
    return [*repaired, *map(alone, waiting.values())]


def within_turns(rendered: str) -> str:
    """Gemma 4's templates close the model's turn after words beside a call, and leave it open after a bare result."""
    for pattern, mended in _GEMMA_MENDS:
        rendered = pattern.sub(mended, rendered)
    return rendered
