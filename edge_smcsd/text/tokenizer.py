"""What the text layer needs from a vocabulary."""

from typing import Protocol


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
