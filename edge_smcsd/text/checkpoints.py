"""Where later prompts are likely to part from this one. A recurrent model can go on only from a state that it saved."""

from collections.abc import Callable

from ..errors import InputError
from .messages import Message
from .request import Turn
from .templates.renderer import Renderer

LEAST_GAP = 32  # tokens: fewer are not worth a checkpoint
TAIL = 8  # tokens at the end of a prompt, which the next one in a tool loop may not repeat
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "?"}


def in_chat(tokens: list[int], turn: Turn, renderer: Renderer, encode: Callable[[str], list[int]]) -> tuple[int, ...]:
    """For another chat with this system prompt, for the next turn, and for a tool's result."""

    def shared_with(messages: list[Message]) -> int:
        try:
            other = encode(renderer.render(messages, turn.tools, turn.variables))
        except InputError:
            return 0
        return _common_length(tokens, other)

    system = [message for message in turn.messages[:1] if message["role"] == "system"]
    other_chat = shared_with([*system, _QUESTION])
    next_turn = shared_with([*turn.messages, _ANSWER, _QUESTION])
    tool_result = len(tokens) - TAIL

    lengths = []
    if LEAST_GAP <= other_chat <= next_turn - LEAST_GAP:
        lengths.append(other_chat)
    lengths.append(next_turn)
    if tool_result - next_turn >= LEAST_GAP:
        lengths.append(tool_result)
    return _positions(lengths)


def in_completion(tokens: list[int]) -> tuple[int, ...]:
    before_tail = len(tokens) - TAIL
    return _positions([before_tail]) if before_tail >= LEAST_GAP else ()


def _common_length(first: list[int], second: list[int]) -> int:
    for length, (ours, theirs) in enumerate(zip(first, second)):
        if ours != theirs:
            return length
    return min(len(first), len(second))


def _positions(shared_lengths: list[int]) -> tuple[int, ...]:
    """Each is a token early, since a draft head needs the target to read the last shared token again."""
    return tuple(length - 2 for length in shared_lengths if length >= 2)
