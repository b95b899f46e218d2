"""Tell reasoning, answer and tool calls apart as a reply's text arrives."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .reasoning import ANALYSIS, BLOCKS, Block
from .stream import split_at
from .tools import parse as calls
from .tools.formats import HARMONY, PLAIN, CallFormat
from .tools.stream import CallStream

_MESSAGE = "<|message|>"


class OutputParser:
    def __init__(
        self,
        blocks: Sequence[Block] = (),
        inside: Block | None = None,
        tools: Mapping[str, Any] = {},
        trim: bool = False,
        form: CallFormat = PLAIN,
    ) -> None:
        self._blocks, self._inside, self._tools, self._form = blocks if not inside else (), inside, tools, form
        self._trim = trim or inside is not None  # drop the white space that opens a part
        self._held, self._answering, self._calling = "", False, False
        self.tool_calls: list[calls.ToolCall] = []
        self.call_stream, self._streamed = CallStream(form, tools), 0

    @property
    def markers(self) -> list[str]:
        """What must show in the text even if the model has a control token for it."""
        reasoning = [marker for block in BLOCKS for marker in block] if self._blocks or self._inside else []
        return [*reasoning, *((*calls.JSON_MARKERS, *self._form.markers) if self._tools else ())]

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        self._held += text
        if self._blocks and not self._opening_settled():
            return "", ""
        reasoning = ""
        if self._inside:
            length, closed = split_at(self._trimmed(), [self._inside.closing])
            reasoning = self._take(len(self._held[:length].rstrip()))
            if not closed:
                return reasoning, ""
            self._held, self._inside, self._trim = self._held.partition(self._inside.closing)[2], None, True
        answer = self._answer()
        if self._calling:
            self.call_stream.push(self._held[self._streamed :])
            self._streamed = len(self._held)
        return reasoning, answer

    def _opening_settled(self) -> bool:
        start = self._held.lstrip()
        for block in self._blocks:
            if start.startswith(block.opening):
                self._held, self._inside, self._trim = start.removeprefix(block.opening), block, True
                break
            if block.opening.startswith(start):
                return False
        self._blocks = ()
        return True

    def _trimmed(self) -> str:
        if self._trim:
            self._held = self._held.lstrip()
        return self._held

    def _take(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        self._trim &= not text
        return text

    def _answer(self) -> str:
        held = self._trimmed()
        if not self._tools:
            return self._take(len(held))
        self._calling |= not self._answering and held.lstrip().startswith(("{", "[{"))
        if self._calling or (not self._answering and held.strip() == "["):
            return ""
        length, self._calling = split_at(held, calls.openings(self._form))
        text = self._take(len(held[:length].rstrip()))
        self._answering |= bool(text)
        return text

    def flush(self) -> tuple[str, str]:
        """What only looked like a call or a marker is given back as text."""
        rest = self._trimmed()
        if self._calling:
            found, prose = calls.split_calls(rest, self._form, self._tools)
            self.tool_calls = self.call_stream.finish(found)
            rest = "\n\n".join([""] * (self._answering and bool(prose)) + prose) if self.tool_calls else rest
        self._held = ""
        return (rest.rstrip(), "") if self._inside else ("", rest)


class ChannelParser(OutputParser):
    """gpt-oss writes a series of messages, each with a header that names its channel and any recipient."""

    def __init__(self, inside: Block | None, tools: calls.Tools) -> None:
        super().__init__(tools=tools, form=HARMONY)
        self._header = "analysis" if inside else None  # of the message under way
        self._gaps: dict[bool, str] = {}  # what must come before more reasoning (True) or more answer

    @property
    def markers(self) -> list[str]:
        return [*ANALYSIS, *HARMONY.markers]

    def push(self, text: str) -> tuple[str, str]:
        self._held += text
        self.call_stream.push(text)
        found = {True: "", False: ""}
        while self._header is not None or self._open_message():
            length, closed = split_at(self._held, [ANALYSIS.closing])
            if closed or not self._recipient():
                self._sort(self._take(length), found)
            if not closed:
                break
            self._held, self._header = self._held.removeprefix(ANALYSIS.closing), None
            self._gaps = dict.fromkeys(self._gaps, "\n\n")
        return found[True], found[False]

    def flush(self) -> tuple[str, str]:
        found = {True: "", False: ""}
        if self._header is not None:
            self._sort(self._take(len(self._held)), found)
        self.tool_calls = self.call_stream.finish(self.tool_calls)
        return found[True], found[False]

    def _open_message(self) -> bool:
        header, marker, body = self._held.partition(_MESSAGE)
        if marker:
            self._header, self._held = header, body
        elif not any(start.startswith(header.lstrip()[: len(start)]) for start in ("<|", "to=")):
            self._header = "final"  # a model that does not keep to its format is still heard
        return self._header is not None

    def _recipient(self) -> str | None:
        return found[1] if (found := re.search(r"to=(?:functions\.)?([^\s<]+)", self._header or "")) else None

    def _sort(self, text: str, found: dict[bool, str]) -> None:
        if (name := self._recipient()) and (call := calls.json_call(name, text, self._tools)):
            self.tool_calls.append(call)
        elif text:
            reasoning = "analysis" in (self._header or "")
            found[reasoning] += self._gaps.get(reasoning, "") + text
            self._gaps[reasoning] = ""
