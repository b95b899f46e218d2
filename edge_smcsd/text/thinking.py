"""A budget for reasoning: once it is spent, the only tokens left are those that end the block."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ..smc.node import Constraint
from .reasoning import ReasoningBlock
from .tokenizer import Tokenizer, continued


class Markers:
    """Of one reply's reasoning."""

    def __init__(self, block: ReasoningBlock, tokenizer: Tokenizer, of_calls: Collection[str] | None = None) -> None:
        """`of_calls` are those that open a call, and so end the reasoning too. None if no tool is offered."""
        self.tokenizer = tokenizer
        self.opening = block.opening.encode()
        self.exits = [marker.encode() for marker in (block.closing, *(of_calls or ()))]
        # Where it can only answer, gpt-oss is led past the point at which it could reason again.
        ending = block.closing + block.resuming + (block.answering if of_calls is None else "")
        self.closing = continued(tokenizer, ending, controls=True)


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """A `Constraint` around whichever one the reply has anyway. It hands over to that when the reasoning ends."""

    markers: Markers
    inner: Constraint | None
    inside: bool  # otherwise the model has yet to show whether it reasons at all
    left: int  # tokens. Below 0 it counts those of the closing
    tail: bytes = b""

    @property
    def forced(self) -> int | None:
        return self.markers.closing[-self.left] if self.inside and self.left <= 0 else None

    @property
    def allowed(self) -> np.ndarray | None:
        if self.forced is None:
            return self.inner.allowed if self.inner else None
        only = np.zeros(self.markers.tokenizer.size, bool)
        only[self.forced] = True
        return only

    def after(self, token: int) -> Constraint | None:
        markers = self.markers
        inner = self.inner.after(token) if self.inner else None
        text = self.tail + markers.tokenizer.piece(token)
        if not self.inside:
            begun = text.lstrip()
            if begun.startswith(markers.opening):
                return replace(self, inner=inner, inside=True, tail=b"")
            return replace(self, inner=inner, tail=begun) if markers.opening.startswith(begun) else inner
        if self.left > 0:
            is_over = any(marker in text for marker in markers.exits)
        else:
            is_over = -self.left == len(markers.closing) - 1
        if is_over:
            return inner
        return replace(self, inner=inner, left=self.left - 1, tail=text[-max(map(len, markers.exits)) :])
