"""A reply as a series of blocks, for the dialects that open, fill and close one at a time."""

import json
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from ..api.reply import Reply
from .service import Exchange


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    pieces: list[str] = field(default_factory=list)
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        """A call's are its arguments, in JSON."""
        return "".join(self.pieces)


def whole_blocks(reply: Reply, several_calls: bool) -> list[Block]:
    blocks = [Block("reasoning", 0, [reply.reasoning])] if reply.reasoning else []
    blocks += [Block("text", len(blocks), [reply.text])] if reply.text or not reply.tool_calls else []
    for call in reply.tool_calls[: None if several_calls else 1]:
        blocks.append(Block("call", len(blocks), [json.dumps(call.arguments, ensure_ascii=False)], call.name, call.id))
    return blocks


Event = tuple[Literal["open", "piece", "close"], Block]


async def block_events(exchange: Exchange, several_calls: bool) -> AsyncIterator[Event | None]:
    """The piece is the block's last. None stands for a long silence."""
    block: Block | None = None
    async for chunk in exchange.chunks(exchange.replies[0]):
        if not chunk:
            yield None
            continue
        found = [Block("reasoning", 0, [chunk.reasoning])] * bool(chunk.reasoning)
        found += [Block("text", 0, [chunk.text])] * bool(chunk.text)
        calls = [
            Block("call", 0, [one.arguments], one.name, one.id)
            for one in chunk.calls
            if several_calls or not one.number
        ]
        # The end of an open call comes before the prose that follows it.
        ending = [call for call in calls if block and call.id == block.id]
        for new in (*ending, *found, *calls[len(ending) :]):
            piece = new.pieces.pop()
            if not block or block.kind != new.kind or (new.kind == "call" and block.id != new.id):
                if block:
                    yield "close", block
                new.index, block = block.index + 1 if block else 0, new
                yield "open", block
            if piece:
                block.pieces.append(piece)
                yield "piece", block
    if not block:
        yield "open", (block := Block("text", 0))
    yield "close", block
