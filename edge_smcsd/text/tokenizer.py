"""What the text layer needs from a vocabulary."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from ..errors import InputError


class Tokenizer(Protocol):
    size: int
    controls: dict[str, int]  # by spelling
    user_defined: list[str]  # spellings that become one token wherever they stand
    ends: frozenset[int]
    start: int | None  # the token that must open every text, if any
    bos_text: str
    eos_text: str
    prefixes_space: bool
    infill: tuple[int, ...] | None  # the prefix, suffix and middle markers

    @property
    def longest_token(self) -> int: ...

    def tokens_starting(self, text: bytes) -> list[int]: ...

    def encode(self, text: str, controls: bool = False) -> list[int]: ...

    def piece(self, token: int) -> bytes: ...


def check_tokens(tokens: Sequence[object], tokenizer: Tokenizer, field: str, advice: str = "") -> None:
    if not all(type(token) is int and 0 <= token < tokenizer.size for token in tokens):
        raise InputError(f"{field} must hold this model's tokens, 0 to {tokenizer.size - 1}{advice}", field)


def continued(tokenizer: Tokenizer, text: str, controls: bool = False) -> list[int]:
    """Without the space that some tokenizers put before a text."""
    lead = "\n" if tokenizer.prefixes_space else ""
    lead_tokens = len(tokenizer.encode(lead))
    return tokenizer.encode(lead + text, controls)[lead_tokens:]


def by_token(biases: Mapping[int | str, float], tokenizer: Tokenizer) -> dict[int, float]:
    """A text stands for each of its tokens. A token that is named by its id has that bias."""
    by_id = {key: bias for key, bias in biases.items() if isinstance(key, int)}
    highest = max(by_id, default=0)
    if highest >= tokenizer.size:
        raise InputError(f"logit_bias names token {highest}, and the last is {tokenizer.size - 1}", "logit_bias")
    texts = {key: bias for key, bias in biases.items() if isinstance(key, str)}
    return {token: bias for text, bias in texts.items() for token in continued(tokenizer, text)} | by_id


def with_start(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """Exactly one start token if the model wants one, whether or not the text wrote it."""
    if tokenizer.start is None or tokens[:1] == [tokenizer.start]:
        return tokens
    return [tokenizer.start, *tokens]


def hidden_controls(tokenizer: Tokenizer, markers: Collection[str]) -> list[int]:
    """The control tokens that are part of none of these markers."""
    return [token for spelling, token in tokenizer.controls.items() if not any(spelling in one for one in markers)]
