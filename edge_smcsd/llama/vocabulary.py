"""Text to tokens and back."""

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import Any

from .runtime import api

_PADDING = re.compile(r"[\[<].*(pad|unused|dummy).*\d.*[\]>]", re.I)
# std::regex recurses once for each character of a match, so a long run would overflow the stack.
_LONG_RUN = re.compile(r"(?<!\S)\S{1001,}|(?<!\s)\s{1001,}")
_RUN_PIECE = 1000


class Vocabulary:
    def __init__(self, model: Any) -> None:
        handle = api.llama_model_get_vocab(model)
        self.handle = handle
        self.stored_size: int = api.llama_vocab_n_tokens(handle)
        attributes = (api.llama_vocab_get_attr(handle, token) for token in range(self.stored_size))
        unusual = {token: kind for token, kind in enumerate(attributes) if kind != api.LLAMA_TOKEN_ATTR_NORMAL}
        bos = api.llama_vocab_bos(handle)
        eos = api.llama_vocab_eos(handle)

        may_end = [*unusual, eos, api.llama_vocab_eot(handle)]
        self.ends = frozenset(token for token in may_end if token >= 0 and api.llama_vocab_is_eog(handle, token))
        self.controls = self._spelled(unusual, api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN)
        user_defined = self._spelled(unusual, api.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self.user_defined = [spelling for spelling in user_defined if spelling not in self.controls]
        self.size = self._size_without_padding(unusual)
        self.banned = self._suppressed()
        self.start: int | None = bos if bos >= 0 and api.llama_vocab_get_add_bos(handle) else None
        self.bos_text = self.spelling(bos)
        self.eos_text = self.spelling(eos)
        self.prefixes_space = api.llama_vocab_type(handle) == api.LLAMA_VOCAB_TYPE_SPM
        infill = (api.llama_vocab_fim_pre(handle), api.llama_vocab_fim_suf(handle), api.llama_vocab_fim_mid(handle))
        self.infill: tuple[int, ...] | None = infill if min(infill) >= 0 else None
        self._pieces: dict[int, bytes] = {}
        self._starting: dict[bytes, list[int]] = {}

    def _spelled(self, attributes: dict[int, int], wanted: int) -> dict[str, int]:
        """The tokens with any of the wanted attributes, by their spelling, if they have one."""
        tokens = {self.spelling(token): token for token, kind in attributes.items() if kind & wanted}
        tokens.pop("", None)
        return tokens

    def _size_without_padding(self, attributes: dict[int, int]) -> int:
        """Rows that only round the matrices up are never sampled."""
        for last in range(self.stored_size - 1, 0, -1):
            unused = attributes.get(last, 0) & api.LLAMA_TOKEN_ATTR_UNUSED
            is_padding = unused or _PADDING.fullmatch(self.spelling(last))
            if last in self.ends or not is_padding:
                return last + 1
        return min(1, self.stored_size)

    def _suppressed(self) -> list[int]:
        count = ctypes.c_int32()
        listed = api.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(count))
        return [listed[i] for i in range(count.value) if 0 <= listed[i] < self.size]

    def spelling(self, token: int) -> str:
        return str(api.llama_vocab_get_text(self.handle, token).decode(errors="replace")) if token >= 0 else ""

    @functools.cached_property
    def longest_token(self) -> int:
        return max(len(api.llama_vocab_get_text(self.handle, token)) for token in range(self.stored_size))

    def tokens_starting(self, text: bytes) -> list[int]:
        if text not in self._starting:
            self._starting[text] = [token for token in range(self.size) if self.piece(token).startswith(text)]
        return self._starting[text]

    def piece(self, token: int) -> bytes:
        """A token's bytes; a control token gives its spelling."""
        if token not in self._pieces:
            if not 0 <= token < self.stored_size:
                raise IndexError(f"no token {token}")
            size = abs(api.llama_token_to_piece(self.handle, token, None, 0, 0, True))
            buffer = ctypes.create_string_buffer(size)
            api.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def encode(self, text: str, controls: bool = False) -> list[int]:
        """Tokens with no start token added. Control spellings stay text unless `controls`."""
        runs = [] if self.prefixes_space else _LONG_RUN.finditer(text)
        cuts = [cut for run in runs for cut in range(run.start() + _RUN_PIECE, run.end(), _RUN_PIECE)]
        if controls and cuts:
            cuts = [self._outside_controls(text, cut) for cut in cuts]
        tokens: list[int] = []
        for start, stop in zip([0, *cuts], [*cuts, len(text)]):
            data = text[start:stop].encode(errors="replace")
            room = 3 * len(data) + 4  # a space may become three byte tokens
            found = (api.llama_token * room)()
            count = api.llama_tokenize(self.handle, data, len(data), found, room, False, controls)
            tokens += found[:count]
        return tokens

    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the model wants before a whole text, and after it."""
        inner = self.encode("a")
        found = (api.llama_token * 16)()
        count = api.llama_tokenize(self.handle, b"a", 1, found, len(found), True, False)
        framed = found[:count]
        start = framed.index(inner[0])
        return framed[:start], framed[start + len(inner) :]

    def separator(self) -> list[int]:
        """What comes between two texts, after the first one's closing. In WordPiece the closing is all."""
        is_wordpiece = api.llama_vocab_type(self.handle) == api.LLAMA_VOCAB_TYPE_WPM
        token = api.llama_vocab_sep(self.handle)
        return [token] if token >= 0 and api.llama_vocab_get_add_sep(self.handle) and not is_wordpiece else []

    def decode(self, tokens: Sequence[int]) -> str:
        """Without the space that some tokenizers put before a text."""
        data = b"".join(map(self.piece, tokens))
        adds_space = b"".join(map(self.piece, self.encode("a"))).startswith(b" ")
        return (data.removeprefix(b" ") if adds_space else data).decode(errors="replace")

    def _outside_controls(self, text: str, cut: int) -> int:
        """A cut that would split a control token's spelling moves to its start."""
        starts = (text.find(word, max(0, cut - len(word) + 1), cut + len(word) - 1) for word in self.controls)
        return min((start for start in starts if start >= 0), default=cut)
