"""A conversation as one model must be given it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..messages import Message
from ..reasoning import THINK
from ..tokenizer import Tokenizer
from ..tools.formats import GEMMA_4, HARMONY
from ..tools.offering import spelled_out
from . import repairs
from .declarations import simplified
from .markers import Markers
from .template import ChatTemplate
from .traits import Traits

_EARLIER = "probe_earlier_reply"


class Renderer:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._template = ChatTemplate(source, tokenizer.bos_text, tokenizer.eos_text)
        self.traits = Traits(self._template)
        # Clients send old reasoning back in its tags, and templates look for those.
        turns = self.traits.turns.replace(THINK.opening, "").replace(THINK.closing, "")
        markers = Markers(tokenizer, turns, source)
        self.encode = markers.encode
        self.encode_part = markers.encode_part
        self.defused = markers.defused

    def render(self, messages: list[Message], tools: Sequence[Message] = (), variables: Mapping[str, Any] = {}) -> str:
        """The prompt, for `encode`."""
        traits = self.traits
        if not traits.keeps_later_systems:
            messages = repairs.with_one_system(messages)
        if "reasoning_effort" in variables and not traits.accepts(variables):  # it has other levels than the client
            variables = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        if not traits.lists_tools:
            messages = spelled_out(messages, list(tools))
            tools = []
        if tools or any("tool_calls" in message for message in messages):
            messages = self._with_tool_loops_repaired(messages)
        if tools and not traits.shows_any_schema:
            tools = list(map(simplified, tools))
        adapted = [self._adapted(message) for message in self.defused(messages)]
        rendered = self._template.render(adapted, self.defused(tools), self.defused(variables))
        return repairs.within_turns(rendered) if traits.call_format is GEMMA_4 else rendered

    def _with_tool_loops_repaired(self, messages: list[Message]) -> list[Message]:
        if self.traits.writes_calls and not self.traits.writes_several_calls:
            messages = repairs.with_single_calls(messages)
        if self.traits.forgets_system_in_tool_loop:
            messages = repairs.with_system_in_question(messages)
        if not self.traits.takes_user_after_result:
            messages = repairs.with_results_acknowledged(messages)
        return messages

    def render_next(self, messages: list[Message], tools: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """What follows an earlier reply's last word, whose conversation has its system prompt already."""
        earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _EARLIER}]
        turns = [message for message in messages if message["role"] != "system"]
        return self.render(earlier + turns, tools, variables).split(_EARLIER, 1)[-1]

    def _adapted(self, message: Message) -> Message:
        """With its calls as this template can take them."""
        form = self.traits.call_format
        calls = message.get("tool_calls")
        if not calls or not form:
            return message
        if form.tagged:
            calls = list(map(_with_named_arguments, calls))
            message = {**message, "tool_calls": calls}
        if not self.traits.writes_calls:
            return {**message, "content": message["content"] + form.write(call["function"] for call in calls)}
        if form is HARMONY and message["content"] and "thinking" in message:
            # Its template takes either, and shows both as analysis.
            return {**message, "content": "", "thinking": f"{message['thinking']}\n\n{message['content']}"}
        return message


def _with_named_arguments(call: Message) -> Message:
    """Templates that write arguments one by one fail on the text that a cut call leaves."""
    arguments = call["function"]["arguments"]
    named = arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
    return {**call, "function": {**call["function"], "arguments": named}}
