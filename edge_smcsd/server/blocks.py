"""A reply as a series of blocks, for the dialects that open, fill and close one at a time."""

import json
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..api.reply import Chunk, Reply
from .service import Exchange

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    pieces: list[str] = field(default_factory=list)
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    cut: bool = False  # the reply's limit ended it

    @property
    def text(self) -> str:
        """A call's are its arguments, in JSON."""
        return "".join(self.pieces)


def whole_blocks(reply: Reply, several_calls: bool) -> list[Block]:
    blocks: list[Block] = []
    if reply.reasoning:
        blocks.append(Block("reasoning", index=len(blocks), pieces=[reply.reasoning]))
    if reply.text or not reply.tool_calls:
        blocks.append(Block("text", index=len(blocks), pieces=[reply.text], cut=reply.finish_reason == "length"))
    calls = reply.tool_calls if several_calls else reply.tool_calls[:1]
    for call in calls:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        blocks.append(Block("call", index=len(blocks), pieces=[arguments], name=call.name, id=call.id))
    return blocks


class Event(NamedTuple):
    phase: Literal["open", "piece", "close"]  # the piece is the block's last
    block: Block


class _Piece(NamedTuple):
    kind: Kind
    text: str
    name: str = ""  # of a call
    id: str = ""

    def belongs_to(self, block: Block | None) -> bool:
        return block is not None and block.kind == self.kind and (self.kind != "call" or block.id == self.id)

    def new_block(self, index: int) -> Block:
        if self.kind == "call":
            return Block("call", index, name=self.name, id=self.id)
        return Block(self.kind, index)


def _pieces(chunk: Chunk, open_block: Block | None, several_calls: bool) -> Iterator[_Piece]:
    """The end of an open call comes before the prose that follows it."""
    wanted = [call for call in chunk.calls if several_calls or call.number == 0]
    calls = [_Piece("call", call.arguments, name=call.name, id=call.id) for call in wanted]
    yield from (call for call in calls if call.belongs_to(open_block))
    if chunk.reasoning:
        yield _Piece("reasoning", chunk.reasoning)
    if chunk.text and not chunk.repeats_call:
        yield _Piece("text", chunk.text)
    yield from (call for call in calls if not call.belongs_to(open_block))


async def block_events(exchange: Exchange, several_calls: bool) -> AsyncIterator[Event | None]:
    """None stands for a long silence. Even an empty reply has one block."""
    block: Block | None = None
    async for chunk in exchange.chunks(exchange.replies[0]):
        if chunk is None:
            yield None
            continue
        for piece in _pieces(chunk, block, several_calls):
            if block is None or not piece.belongs_to(block):
                if block:
                    yield Event("close", block)
                block = piece.new_block(index=block.index + 1 if block else 0)
                yield Event("open", block)
            if piece.text:
                block.pieces.append(piece.text)
                yield Event("piece", block)
    if block is None:
        block = Block("text", index=0)
        yield Event("open", block)
    block.cut = exchange.replies[0].finish_reason == "length"
    yield Event("close", block)
