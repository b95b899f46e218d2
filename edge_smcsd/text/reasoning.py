"""Reasoning blocks: which markers a model uses, and a grammar that waits for the block to end."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..smc.node import Constraint
from .tokenizer import Tokenizer


class ReasoningBlock(NamedTuple):
    opening: str
    closing: str
    resuming: str = ""  # what follows the block
    answering: str = ""  # and then precedes an answer in words


THINK = ReasoningBlock("<think>", "</think>")
BLOCKS = (THINK, ReasoningBlock("[THINK]", "[/THINK]"), ReasoningBlock("<|channel>thought", "<channel|>"))
# gpt-oss's reasoning is a message of its own.
ANALYSIS = ReasoningBlock(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    resuming="<|start|>assistant",
    answering="<|channel|>final<|message|>",
)


def block_in(rendered: str) -> ReasoningBlock | None:
    if ANALYSIS.opening in rendered:
        return ANALYSIS
    return next((block for block in BLOCKS if block.opening in rendered or block.closing in rendered), None)


class Steered(NamedTuple):
    text: str
    within_block: bool


def steered(rendered: str, block: ReasoningBlock, think: bool | None, constrained: bool) -> Steered:
    """A reasoning model's prompt, amended where its template ignores the switch."""
    opened = rendered.rstrip().endswith(block.opening)
    closed = rendered.rstrip().endswith(block.closing)
    gap = "" if block.resuming else "\n"
    opening = block.opening + gap
    if think is False and not closed:
        closing = gap + block.closing + (block.resuming or "\n\n")
        empty_block = closing if opened else opening + closing
        return Steered(rendered + empty_block, within_block=False)
    if constrained and not opened and not closed:
        # A grammar must know whether reasoning comes first, so the choice is not left to the model.
        return Steered(rendered + opening, within_block=True)
    return Steered(rendered, within_block=opened)


class AfterReasoning:
    """Allows any text up to one of the markers that end the reasoning, and hands over to that one's grammar."""

    forced = None

    def __init__(self, exits: Mapping[bytes, Constraint], tokenizer: Tokenizer, tail: bytes = b"") -> None:
        self._exits = exits
        self._tokenizer = tokenizer
        self._tail = tail  # the last bytes so far, which may have begun a marker

    @property
    def allowed(self) -> np.ndarray:
        tokenizer = self._tokenizer
        allowed = np.ones(tokenizer.size, bool)
        allowed[list(tokenizer.ends)] = False
        rests = [one[begun:] for one in self._exits for begun in range(1, len(one)) if self._tail.endswith(one[:begun])]
        for rest in rests:
            # Text in the token that ends the marker would escape the grammar.
            for token in tokenizer.tokens_starting(rest):
                after_marker = tokenizer.piece(token)[len(rest) :]
                allowed[token] = not after_marker.strip()
        return allowed

    def after(self, token: int) -> Constraint:
        text = self._tail + self._tokenizer.piece(token)
        for marker, answer in self._exits.items():
            if marker in text:
                return answer
        return AfterReasoning(self._exits, self._tokenizer, tail=text[-max(map(len, self._exits)) :])
