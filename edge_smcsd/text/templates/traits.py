"""What a chat template does, found by rendering small conversations: its source alone would mislead."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

from ...errors import InputError
from ..messages import Message, normal_messages, normal_tools
from ..output import ChannelParser, OutputParser
from ..reasoning import Block, block_in
from ..tools.formats import FORMATS, HARMONY, SIGNS, CallFormat
from ..tools.parse import ToolCall
from .template import ChatTemplate

SWITCHES = ("enable_thinking", "thinking")  # templates know one or the other
_ON, _OFF = dict.fromkeys(SWITCHES, True), dict.fromkeys(SWITCHES, False)
_PROPERTIES = {"x": {"type": "string", "description": "x"}, "y": {"type": "integer", "description": "y"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["x"]}
_TOOLS = normal_tools([{"function": {"name": "probe_tool", "description": "x", "parameters": _SCHEMA}}])
_CALL: dict[str, Any] = {"name": "probe_tool", "arguments": {"x": "probe_value", "y": 3}}
_SYSTEM, _USER, _ANSWER = ({"role": role, "content": "x"} for role in ("system", "user", "assistant"))
_CALLING, _RESULT = {"role": "assistant", "tool_calls": [{"function": _CALL}]}, {"role": "tool", "content": "x"}


class Traits:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def _shown(self, *messages: Message, tools: bool = False, variables: Mapping[str, Any] = {}) -> str:
        try:
            return self._template.render(normal_messages(messages), _TOOLS * tools, variables)
        except InputError:
            return ""

    @functools.cached_property
    def turns(self) -> str:
        """An ordinary conversation."""
        return self._shown(_SYSTEM, _USER, _ANSWER, _USER)

    @functools.cached_property
    def keeps_later_systems(self) -> bool:
        later = {"role": "system", "content": "probe_system"}
        try:
            return "probe_system" in self._template.render([_SYSTEM, _USER, _ANSWER, later, _USER], [], {}, strict=True)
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
        return whole[len(re.sub(r"<[^<>]*$", "", shared)) :]

    @property
    def writes_calls(self) -> bool:
        return "probe_value" in self._call_as_written

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        """The one that reads back what the template writes. Calls that it does not write are taken to be JSON."""
        if not self.lists_tools or (self._call_as_written and not self.writes_calls):
            return next((form for sign, form in SIGNS.items() if sign in self._template.source), FORMATS[0])
        for form in FORMATS:
            tools = {"probe_tool": _SCHEMA}
            parser = ChannelParser(None, tools) if form is HARMONY else OutputParser(tools=tools, form=form)
            parser.push(self._call_as_written.removesuffix("<|call|>")), parser.flush()
            if parser.tool_calls == [ToolCall(**_CALL)]:
                return form
        return None

    def accepts(self, variables: Mapping[str, Any]) -> bool:
        return bool(self._shown(_USER, variables=variables))

    def _block(self, variables: Mapping[str, Any]) -> Block | None:
        loop = self._shown(_USER, {**_CALLING, "thinking": "x"}, _RESULT, tools=True, variables=variables)
        return block_in(
            self._shown(_USER, variables=variables) + self._shown(_USER, variables={**variables, **_OFF}) + loop
        )

    @functools.cached_property
    def block(self) -> Block | None:
        """That of a model that can reason."""
        return self._block(_ON)

    def reasons(self, variables: Mapping[str, Any]) -> bool:
        """Whether it does so under these variables."""
        if not self.block or self._shown(_USER, variables=variables).rstrip().endswith(self.block.closing):
            return False
        return bool(self._block(variables))


def effort(level: str | None) -> dict[str, str]:
    """The template's variables for a client's level of reasoning. gpt-oss knows three."""
    known = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
    return {"reasoning_effort": known.get(level, level)} if level else {}


def capabilities(source: str | None) -> dict[str, bool]:
    try:
        traits = Traits(ChatTemplate(source)) if source else None
    except InputError:
        traits = None
    return {"tools": bool(traits and traits.call_format), "thinking": bool(traits and traits.block)}
