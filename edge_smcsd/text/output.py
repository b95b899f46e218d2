"""Tell reasoning, answer and tool calls apart as a reply's text arrives."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .reasoning import ANALYSIS, BLOCKS, ReasoningBlock
from .stream import split_at
from .tools import parse
from .tools.formats import HARMONY, PLAIN, CallFormat
from .tools.parse import ToolCall, Tools
from .tools.spellings import own_markers
from .tools.stream import CallStream

_MESSAGE = "<|message|>"
_HEADER_STARTS = ("<|", "to=")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Parsed(NamedTuple):
    """The text that has become certain."""

    reasoning: str = ""
    answer: str = ""
    broken_call: str = ""  # the end of the answer, if that also went out as the pieces of a call


class OutputParser:
    """A reply is a reasoning block, then an answer in words, then calls. Any of the three may be missing."""

    def __init__(
        self,
        blocks: Sequence[ReasoningBlock] = (),
        inside: ReasoningBlock | None = None,
        tools: Mapping[str, Any] = {},
        trim: bool = False,
        form: CallFormat = PLAIN,
        held_answer: bool = False,
    ) -> None:
        """With `held_answer` the reply is either calls or what a grammar holds, whose strings may spell anything."""
        self._held_answer = held_answer
        self._left_open = ""  # the closing marker of a block that a call has ended
        self._blocks = () if inside else blocks  # those with which the reply may still open
        self._inside = inside
        self._tools = tools
        self._form = form
        self._trim = trim or inside is not None  # drop the white space that opens a part
        self._held = ""  # not given out yet
        self._answering = False  # some words of the answer are out
        self._calling = False  # all that is held is a call, or what follows one
        self._streamed = 0  # characters of it that the stream has
        self.tool_calls: list[ToolCall] = []
        self.call_stream = CallStream(form, tools)

    @property
    def markers(self) -> list[str]:
        """What must show in the text even if the model has a control token for it."""
        markers = []
        if self._blocks or self._inside:
            markers += [marker for block in BLOCKS for marker in block]
        if self._tools:
            markers += [*parse.JSON_MARKERS, *self._form.markers]
        return markers

    def push(self, text: str) -> Parsed:
        self._held += text
        if self._blocks and not self._opening_settled():
            return Parsed()
        reasoning = ""
        if self._inside:
            closing = self._inside.closing
            call_markers = own_markers(self._form) if self._tools else ()
            split = split_at(self._trimmed(), [closing, *call_markers])
            reasoning = self._take_words(split.length)
            if not split.found:
                return Parsed(reasoning=reasoning)
            self._held = self._held.lstrip()
            if not self._held.startswith(closing):
                self._left_open = closing
            self._held = self._held.removeprefix(closing)
            self._inside = None
            self._trim = True
        answer = self._answer()
        if self._calling:
            self.call_stream.push(self._held[self._streamed :])
            self._streamed = len(self._held)
        return Parsed(reasoning, answer)

    def _opening_settled(self) -> bool:
        """Whether it is now clear if the reply opens with reasoning."""
        start = self._held.lstrip()
        for block in self._blocks:
            if start.startswith(block.opening):
                self._held = start.removeprefix(block.opening)
                self._inside = block
                self._trim = True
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
        text = self._held[:length]
        self._held = self._held[length:]
        if text:
            self._trim = False
        return text

    def _take_words(self, length: int) -> str:
        """White space at their end stays held, since a marker may follow it."""
        return self._take(len(self._held[:length].rstrip()))

    def _answer(self) -> str:
        held = self._trimmed()
        if self._tools and self._held_answer and not self._calling:
            is_call = parse.opens_call(held, self._form, self._tools)
            if is_call is None:
                return ""
            self._calling = is_call
            if not is_call:
                self._tools = {}
        if not self._tools:
            return self._take(len(held))
        if not self._answering:
            # A bare object, or a list of them, is a call only at the very start.
            if held.lstrip().startswith(("{", "[{")):
                self._calling = True
            elif held.strip() == "[":
                return ""
        if self._calling:
            return ""
        split = split_at(held, parse.openings(self._form))
        self._calling = split.found
        text = self._take_words(split.length)
        if text:
            self._answering = True
        return text

    def flush(self) -> Parsed:
        """What only looked like a call or a marker is given back as text."""
        rest = self._trimmed()
        self._held = ""
        if self._inside:
            return Parsed(reasoning=rest.rstrip())
        if not self._calling:
            return Parsed(answer=rest)
        calls, prose = parse.split_calls(rest, self._form, self._tools)
        self.tool_calls = self.call_stream.finish(calls)
        if self.tool_calls:
            prose = [text for part in prose if (text := part.removeprefix(self._left_open).lstrip())]
            gap = "\n\n" if self._answering and prose else ""
            rest = gap + "\n\n".join(prose)
        if not self.call_stream.broke_off:
            return Parsed(answer=rest)
        call = split_at(rest, parse.openings(self._form))
        words = rest[: call.length].rstrip() if call.found else ""
        return Parsed(answer=words, broken_call=rest[len(words) :])


class ChannelParser(OutputParser):
    """gpt-oss writes a series of messages, each with a header that names its channel and any recipient."""

    def __init__(self, inside: ReasoningBlock | None, tools: Tools) -> None:
        super().__init__(tools=tools, form=HARMONY)
        self._header = "analysis" if inside else None  # of the message under way
        self._gaps: dict[str, str] = {}  # for each field of `Parsed` that has begun: what must come before more of it

    @property
    def markers(self) -> list[str]:
        return [*ANALYSIS, *HARMONY.markers]

    def push(self, text: str) -> Parsed:
        self._held += text
        self.call_stream.push(text)
        found: dict[str, str] = {}
        while self._header is not None or self._open_message():
            split = split_at(self._held, [ANALYSIS.closing])
            # A call is read whole.
            if split.found or not self._recipient():
                self._sort(self._take(split.length), found)
            if not split.found:
                break
            self._held = self._held.removeprefix(ANALYSIS.closing)
            self._header = None
            self._gaps = dict.fromkeys(self._gaps, "\n\n")
        return Parsed(**found)

    def flush(self) -> Parsed:
        found: dict[str, str] = {}
        if self._header is not None:
            self._sort(self._take(len(self._held)), found)
        self.tool_calls = self.call_stream.finish(self.tool_calls)
        if self.call_stream.broke_off and self._recipient():
            found["broken_call"] = found.pop("answer", "")
        return Parsed(**found)

    def _open_message(self) -> bool:
        """False while its header is still to come."""
        header, marker, body = self._held.partition(_MESSAGE)
        may_be_header = any(start.startswith(header.lstrip()[: len(start)]) for start in _HEADER_STARTS)
        if marker:
            self._header = header
            self._held = body
        elif not may_be_header:
            self._header = "final"  # a model that does not keep to its format is still heard
        return self._header is not None

    def _recipient(self) -> str | None:
        found = _RECIPIENT.search(self._header or "")
        return found[1] if found else None

    def _sort(self, text: str, found: dict[str, str]) -> None:
        """Make a call of the message's text, or add it to what is `found` of the reasoning or the answer."""
        name = self._recipient()
        call = parse.json_call(name, text, self._tools) if name else None
        if call:
            self.tool_calls.append(call)
        elif text:
            part = "reasoning" if "analysis" in (self._header or "") else "answer"
            found[part] = found.get(part, "") + self._gaps.get(part, "") + text
            self._gaps[part] = ""
