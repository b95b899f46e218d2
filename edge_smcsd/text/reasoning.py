"""Reasoning blocks: which markers a model uses, and a grammar that waits for the block to end."""

from typing import NamedTuple

import numpy as np

from ..smc.node import Constraint
from .tokenizer import Tokenizer


class Block(NamedTuple):
    opening: str
    closing: str
    resuming: str = ""  # what follows the block
    answering: str = ""  # and then precedes an answer in words


ANALYSIS = Block("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>")
BLOCKS = (Block("<think>", "</think>"), Block("[THINK]", "[/THINK]"), Block("<|channel>thought", "<channel|>"))


def block_in(rendered: str) -> Block | None:
    if ANALYSIS.opening in rendered:
        return ANALYSIS
    return next((block for block in BLOCKS if block.opening in rendered or block.closing in rendered), None)


def steered(rendered: str, block: Block, think: bool | None, constrained: bool) -> tuple[str, bool]:
    """A reasoning model's prompt, amended where its template ignores the switch, and whether it ends inside a block."""
    opened, closed = (rendered.rstrip().endswith(marker) for marker in block[:2])
    gap = "" if block.resuming else "\n"
    if think is False and not closed:
        return rendered + ("" if opened else block.opening + gap) + gap + block.closing + (
            block.resuming or 2 * gap
        ), False
    if constrained and not opened and not closed:
        # A grammar must know whether reasoning comes first, so the choice is not left to the model.
        return rendered + block.opening + gap, True
    return rendered, opened


class AfterReasoning:
    """Allows any text up to the closing marker, and hands over to `answer` there."""

    forced = None

    def __init__(self, answer: Constraint, closing: bytes, tokenizer: Tokenizer, tail: bytes = b"") -> None:
        self._answer, self._closing, self._tokenizer, self._tail = answer, closing, tokenizer, tail

    @property
    def allowed(self) -> np.ndarray:
        tokenizer, allowed = self._tokenizer, np.ones(self._tokenizer.size, bool)
        allowed[list(tokenizer.ends)] = False
        for length in range(1, len(self._closing)):
            rest = self._closing[length:]
            # Text in the token that ends the marker would escape the grammar.
            for token in tokenizer.tokens_starting(rest) if self._tail.endswith(self._closing[:length]) else ():
                allowed[token] = not tokenizer.piece(token)[len(rest) :].strip()
        return allowed

    def after(self, token: int) -> Constraint:
        text = self._tail + self._tokenizer.piece(token)
        if self._closing in text:
            return self._answer
        return AfterReasoning(self._answer, self._closing, self._tokenizer, text[-len(self._closing) :])
