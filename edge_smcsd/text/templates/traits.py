"""What a chat template does, found by rendering small conversations: its source alone would mislead."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

from ...errors import InputError
from ..messages import Message, normal_messages, normal_tools
from ..output import ChannelParser, OutputParser
from ..reasoning import ReasoningBlock, block_in
from ..tools.formats import FORMATS, HARMONY, PLAIN, SIGNS, CallFormat
from ..tools.parse import ToolCall
from .template import ChatTemplate

SWITCHES = ("enable_thinking", "thinking")  # templates know one or the other
_ON = dict.fromkeys(SWITCHES, True)
_OFF = dict.fromkeys(SWITCHES, False)
_KNOWN_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows three levels

# What the probing conversations are made of.
_PROPERTIES = {"x": {"type": "string", "description": "x"}, "y": {"type": "integer", "description": "y"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["x"]}
_TOOLS = normal_tools([{"function": {"name": "probe_tool", "description": "x", "parameters": _SCHEMA}}])
_CALL: dict[str, Any] = {"name": "probe_tool", "arguments": {"x": "probe_value", "y": 3}}
_SYSTEM = {"role": "system", "content": "x"}
_USER = {"role": "user", "content": "x"}
_ANSWER = {"role": "assistant", "content": "x"}
_CALLING = {"role": "assistant", "tool_calls": [{"function": _CALL}]}
_RESULT = {"role": "tool", "content": "x"}
_SECOND_CALL = {"name": "probe_tool", "arguments": {"x": "probe_second"}}
_REFERRING = {
    "type": "object",
    "properties": {"x": {"$ref": "#/$defs/x", "description": "x"}, "y": {"type": "null", "description": "y"}},
    "$defs": {"x": {"enum": ["probe_choice"]}},
}


class Traits:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def _shown(self, *messages: Message, tools: bool = False, variables: Mapping[str, Any] = {}) -> str:
        """Empty if the template refuses."""
        try:
            return self._template.render(normal_messages(messages), _TOOLS if tools else [], variables)
        except InputError:
            return ""

    @functools.cached_property
    def turns(self) -> str:
        """An ordinary conversation."""
        return self._shown(_SYSTEM, _USER, _ANSWER, _USER)

    @functools.cached_property
    def keeps_later_systems(self) -> bool:
        """And in their place."""
        answer = {"role": "assistant", "content": "probe_answer"}
        later = {"role": "system", "content": "probe_system"}
        try:
            shown = self._template.render([_SYSTEM, _USER, answer, later, _USER], [], {}, strict=True)
        except InputError:
            return False
        return "probe_system" in shown.partition("probe_answer")[2]

    @functools.cached_property
    def forgets_system_in_tool_loop(self) -> bool:
        shown = self._shown({"role": "system", "content": "probe_system"}, _USER, _CALLING, _RESULT, tools=True)
        return bool(shown) and "probe_system" not in shown

    @functools.cached_property
    def takes_user_after_result(self) -> bool:
        return bool(self._shown(_USER, _CALLING, _RESULT, _USER, tools=True))

    @functools.cached_property
    def writes_several_calls(self) -> bool:
        calling = {"role": "assistant", "tool_calls": [{"function": _CALL}, {"function": _SECOND_CALL}]}
        shown = self._shown(_USER, calling, _RESULT, _RESULT, tools=True)
        return "probe_value" in shown and "probe_second" in shown

    @functools.cached_property
    def shows_any_schema(self) -> bool:
        """As one does that writes a tool's as JSON."""
        tools = normal_tools([{"function": {"name": "probe_tool", "description": "x", "parameters": _REFERRING}}])
        try:
            return "probe_choice" in self._template.render([_USER], tools, {})
        except InputError:
            return False

    @functools.cached_property
    def lists_tools(self) -> bool:
        return "probe_tool" in self._shown(_USER, tools=True)

    @functools.cached_property
    def _call_as_written(self) -> str:
        prompt = self._shown(_USER, tools=True)
        whole = self._shown(_USER, _CALLING, tools=True, variables={"add_generation_prompt": False})
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are no paths)
        shared = re.sub(r"<[^<>]*$", "", shared)  # half a tag belongs to the call
        return whole[len(shared) :]

    @property
    def writes_calls(self) -> bool:
        return "probe_value" in self._call_as_written

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        """The one that reads back what the template writes. Calls that it does not write are taken to be JSON."""
        drops_calls = bool(self._call_as_written) and not self.writes_calls
        if not self.lists_tools or drops_calls:
            return next((form for sign, form in SIGNS.items() if sign in self._template.source), PLAIN)
        return next(filter(self._reads_back, FORMATS), None)

    def _reads_back(self, form: CallFormat) -> bool:
        tools = {"probe_tool": _SCHEMA}
        parser = ChannelParser(None, tools) if form is HARMONY else OutputParser(tools=tools, form=form)
        parser.push(self._call_as_written.removesuffix("<|call|>"))
        parser.flush()
        return parser.tool_calls == [ToolCall(**_CALL)]

    def accepts(self, variables: Mapping[str, Any]) -> bool:
        return bool(self._shown(_USER, variables=variables))

    def _block(self, variables: Mapping[str, Any]) -> ReasoningBlock | None:
        """A template may show its markers to open the reasoning, to skip it, or around that of a tool loop."""
        asked = self._shown(_USER, variables=variables)
        switched_off = self._shown(_USER, variables={**variables, **_OFF})
        tool_loop = self._shown(_USER, {**_CALLING, "thinking": "x"}, _RESULT, tools=True, variables=variables)
        return block_in(asked + switched_off + tool_loop)

    @functools.cached_property
    def block(self) -> ReasoningBlock | None:
        """That of a model that can reason."""
        return self._block(_ON)

    def reasons(self, variables: Mapping[str, Any]) -> bool:
        """Whether it does so under these variables."""
        if not self.block:
            return False
        asked = self._shown(_USER, variables=variables)
        if self._has_switch and asked == self._shown(_USER, variables={**variables, **_OFF}):
            return False
        skips_block = asked.rstrip().endswith(self.block.closing)
        return not skips_block and bool(self._block(variables))

    @functools.cached_property
    def _has_switch(self) -> bool:
        return self._shown(_USER, variables=_ON) != self._shown(_USER, variables=_OFF)


def effort(level: str | None) -> dict[str, str]:
    """The template's variables for a client's level of reasoning."""
    return {"reasoning_effort": _KNOWN_EFFORTS.get(level, level)} if level else {}


def capabilities(source: str | None) -> dict[str, bool]:
    if source:
        with contextlib.suppress(InputError):
            traits = Traits(ChatTemplate(source))
            return {"tools": bool(traits.call_format), "thinking": bool(traits.block)}
    return {"tools": False, "thinking": False}
