"""A conversation as one model must be given it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..messages import Message, one_system
from ..reasoning import BLOCKS
from ..tokenizer import Tokenizer
from ..tools.formats import HARMONY
from ..tools.offering import spelled_out
from .markers import Markers
from .template import ChatTemplate
from .traits import Traits

_EARLIER = "probe_earlier_reply"


class Renderer:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._template = ChatTemplate(source, tokenizer.bos_text, tokenizer.eos_text)
        self.traits = Traits(self._template)
        # Clients send old reasoning back in its tags, and templates look for those.
        turns = self.traits.turns
        for tag in BLOCKS[0][:2]:
            turns = turns.replace(tag, "")
        self._markers = Markers(tokenizer, turns, source)
        self.encode, self.defused = self._markers.encode, self._markers.defused

    def render(self, messages: list[Message], tools: Sequence[Message] = (), variables: Mapping[str, Any] = {}) -> str:
        """The prompt, for `encode`."""
        traits = self.traits
        if not traits.keeps_later_systems:
            messages = one_system(messages)
        if "reasoning_effort" in variables and not traits.accepts(variables):  # it has other levels than the client
            variables = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        if not traits.lists_tools:
            messages, tools = spelled_out(messages, list(tools)), []
        messages, tools, variables = self._markers.defused([messages, tools, variables])
        return self._template.render(list(map(self._adapted, messages)), list(tools), variables)

    def render_next(self, messages: list[Message], tools: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """What follows an earlier reply's last word, whose conversation has its system prompt already."""
        earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _EARLIER}]
        turns = [message for message in messages if message["role"] != "system"]
        return self.render(earlier + turns, tools, variables).split(_EARLIER, 1)[-1]

    def _adapted(self, message: Message) -> Message:
        form, calls = self.traits.call_format, message.get("tool_calls")
        if calls and form and form.before_value:
            message = {**message, "tool_calls": (calls := list(map(_with_named_arguments, calls)))}
        if calls and form and not self.traits.writes_calls:
            return {**message, "content": message["content"] + form.write(call["function"] for call in calls)}
        if calls and form is HARMONY and message["content"] and "thinking" in message:
            # Its template takes either, and shows both as analysis.
            return {**message, "content": "", "thinking": f"{message['thinking']}\n\n{message['content']}"}
        return message


def _with_named_arguments(call: Message) -> Message:
    """Templates that write arguments one by one fail on the text that a cut call leaves."""
    arguments = call["function"]["arguments"]
    named = arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
    return {**call, "function": {**call["function"], "arguments": named}}
