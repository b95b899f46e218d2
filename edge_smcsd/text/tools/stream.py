"""Give tool calls out while they are written: the name, and then pieces that add up to the arguments in JSON."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple

from .formats import CallFormat
from .open_call import AFTER_CALL, LONGEST_OPENING, START, OpenCall, find_open_call
from .parse import SoFar, ToolCall, Tools, json_call, json_so_far, tagged_so_far

GROWTH = 1 + 1 / 64  # arguments are read again from their start, so long ones are read ever more seldom


class CallPiece(NamedTuple):
    number: int  # of the call
    id: str
    name: str
    arguments: str
    first: bool


@dataclass
class _Outgoing:
    number: int
    id: str
    name: str
    sent: str = ""  # of its arguments


class CallStream:
    def __init__(self, form: CallFormat, tools: Tools) -> None:
        self._form = form
        self._tools = tools
        self._text = START  # from the start of the open call's arguments, if there is one
        self._read = 0  # its length when they were last read
        self._open: OpenCall | None = None
        self._outgoing: list[_Outgoing] = []
        self._pieces: list[CallPiece] = []
        self.broke_off = False  # the last call that it began to give out came to nothing

    def take(self) -> list[CallPiece]:
        """The pieces since the last time."""
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _begin(self, call: ToolCall) -> _Outgoing:
        outgoing = _Outgoing(number=len(self._outgoing), id=call.id, name=call.name)
        self._outgoing.append(outgoing)
        self._pieces.append(CallPiece(outgoing.number, outgoing.id, outgoing.name, arguments="", first=True))
        return outgoing

    def _send(self, call: _Outgoing, arguments: str) -> None:
        """What has gone out cannot be taken back, so only what goes on from it is sent."""
        if arguments != call.sent and arguments.startswith(call.sent):
            new = arguments[len(call.sent) :]
            self._pieces.append(CallPiece(call.number, call.id, call.name, arguments=new, first=False))
            call.sent = arguments

    def push(self, text: str, last: bool = False) -> None:
        self._text += text
        while call := self._open or self._open_next():
            if not last and len(self._text) < GROWTH * self._read:
                return
            so_far = self._so_far(call)
            self._send(self._outgoing[-1], so_far.arguments)
            if so_far.end is None:
                self._read = len(self._text)
                return
            self._text = AFTER_CALL + self._text[so_far.end :]
            self._open = None
            self._read = 0

    def _so_far(self, call: OpenCall) -> SoFar:
        if call.spelling.tagged:
            return tagged_so_far(self._text, call.name, self._form, self._tools)
        return json_so_far(self._text)

    def _open_next(self) -> OpenCall | None:
        self._open = find_open_call(self._text, self._form, self._tools)
        if self._open:
            self._begin(ToolCall(self._open.name, {}))
            self._text = self._text[self._open.end :]
        else:
            self._text = self._text[-LONGEST_OPENING:]
        return self._open

    def finish(self, calls: list[ToolCall]) -> list[ToolCall]:
        """The reply's calls, under the ids that were given out. Any that could not be followed now go out whole."""
        self.push("", last=True)
        unmatched = list(self._outgoing)
        named = []
        for call in calls:
            whole = json.dumps(call.arguments, ensure_ascii=False)
            outgoing = next((one for one in unmatched if self._leads_to(one, call, whole)), None)
            if outgoing is None:
                outgoing = self._begin(call)
            else:
                unmatched.remove(outgoing)
            self._send(outgoing, whole)
            named.append(replace(call, id=outgoing.id))
        self.broke_off = bool(unmatched) and unmatched[-1] is self._outgoing[-1]
        return named

    def _leads_to(self, outgoing: _Outgoing, call: ToolCall, whole: str) -> bool:
        """What was sent begins these arguments, or spells them all with other white space."""
        if outgoing.name != call.name:
            return False
        return whole.startswith(outgoing.sent) or json_call(call.name, outgoing.sent, self._tools) == call
