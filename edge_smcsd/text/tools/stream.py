"""Give tool calls out while they are written: the name, and then pieces that add up to the arguments in JSON."""

import dataclasses
import json
from typing import NamedTuple

from .formats import CallFormat
from .open_call import AFTER_CALL, LONGEST_HEAD, START, Head, find_head
from .parse import ToolCall, Tools, arguments_so_far, json_call

GROWTH = 1 + 1 / 64  # arguments are read again from their start, so long ones are read ever more seldom


class CallPiece(NamedTuple):
    number: int  # of the call
    id: str
    name: str
    arguments: str
    first: bool


class CallStream:
    def __init__(self, form: CallFormat, tools: Tools) -> None:
        self._form, self._tools = form, tools
        self._text, self._read = START, 0
        self._head: Head | None = None
        self._calls: list[ToolCall] = []
        self._sent: list[str] = []  # of each one's arguments
        self._pieces: list[CallPiece] = []

    def take(self) -> list[CallPiece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _begin(self, call: ToolCall) -> int:
        self._calls.append(call)
        self._sent.append("")
        self._pieces.append(CallPiece(len(self._calls) - 1, call.id, call.name, "", True))
        return len(self._calls) - 1

    def _send(self, number: int, arguments: str) -> None:
        call, sent = self._calls[number], self._sent[number]
        if arguments != sent and arguments.startswith(sent):
            self._sent[number] = arguments
            self._pieces.append(CallPiece(number, call.id, call.name, arguments[len(sent) :], False))

    def push(self, text: str, last: bool = False) -> None:
        self._text += text
        while (head := self._head or self._next_head()) and (last or len(self._text) >= GROWTH * self._read):
            form = self._form if head.tagged else None
            arguments, end = arguments_so_far(self._text, head.name, form, self._tools)
            self._send(len(self._calls) - 1, arguments)
            if end is None:
                self._read = len(self._text)
                return
            self._text, self._head, self._read = AFTER_CALL + self._text[end:], None, 0

    def _next_head(self) -> Head | None:
        if head := find_head(self._text, self._form, self._tools):
            self._begin(ToolCall(head.name, {}))
        self._text, self._head = self._text[head.end if head else -LONGEST_HEAD :], head
        return head

    def finish(self, calls: list[ToolCall]) -> list[ToolCall]:
        """The reply's calls, under the ids that were given out. Any that could not be followed now go out whole."""
        self.push("", last=True)
        unmatched, named = list(range(len(self._calls))), []
        for call in calls:
            whole = json.dumps(call.arguments, ensure_ascii=False)
            number = next((n for n in unmatched if self._leads_to(n, call, whole)), None)
            if number is None:
                number = self._begin(call)
            else:
                unmatched.remove(number)
            self._send(number, whole)
            named.append(dataclasses.replace(call, id=self._calls[number].id))
        return named

    def _leads_to(self, number: int, call: ToolCall, whole: str) -> bool:
        name, sent = self._calls[number].name, self._sent[number]
        return name == call.name and (whole.startswith(sent) or json_call(name, sent, self._tools) == call)
