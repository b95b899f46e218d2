"""What the text layer needs from a vocabulary."""

from typing import Protocol


class Tokenizer(Protocol):
    controls: dict[str, int]  # by spelling
    ends: frozenset[int]
    start: int | None  # the token that must open every text, if any
    bos_text: str
    eos_text: str
    prefixes_space: bool
    infill: tuple[int, ...] | None  # the prefix, suffix and middle markers

    def encode(self, text: str, controls: bool = False) -> list[int]: ...

    def piece(self, token: int) -> bytes: ...
