"""Text to tokens and back."""

import ctypes
import functools
import re
from typing import Any

from .runtime import api

_PADDING = re.compile(r"[\[<].*(pad|unused|dummy).*\d.*[\]>]", re.I)
# std::regex recurses once for each character of a match, so a long run would overflow the stack.
_LONG_RUN = re.compile(r"(?<!\S)\S{1001,}|(?<!\s)\s{1001,}")
_RUN_PIECE = 1000


class Vocabulary:
    def __init__(self, model: Any) -> None:
        self.handle = handle = api.llama_model_get_vocab(model)
        self.stored_size: int = api.llama_vocab_n_tokens(handle)
        attributes = [api.llama_vocab_get_attr(handle, token) for token in range(self.stored_size)]
        unusual = [token for token, kind in enumerate(attributes) if kind != api.LLAMA_TOKEN_ATTR_NORMAL]
        named = (api.llama_vocab_eos(handle), api.llama_vocab_eot(handle))
        self.ends = frozenset(t for t in (*unusual, *named) if t >= 0 and api.llama_vocab_is_eog(handle, t))
        control = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN
        self.controls = {self.spelling(t): t for t in unusual if attributes[t] & control and self.spelling(t)}
        defined = (self.spelling(t) for t in unusual if attributes[t] & api.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self.user_defined = [spelling for spelling in defined if spelling and spelling not in self.controls]
        # Rows that only round the matrices up are never sampled.
        self.size = self.stored_size
        while self.size > 1 and self.size - 1 not in self.ends:
            unused = attributes[self.size - 1] & api.LLAMA_TOKEN_ATTR_UNUSED
            if not (unused or _PADDING.fullmatch(self.spelling(self.size - 1))):
                break
            self.size -= 1
        count = ctypes.c_int32()
        listed = api.llama_vocab_get_suppress_tokens(handle, ctypes.byref(count))
        self.banned = [listed[i] for i in range(count.value) if 0 <= listed[i] < self.size]
        bos = api.llama_vocab_bos(handle)
        self.start: int | None = bos if bos >= 0 and api.llama_vocab_get_add_bos(handle) else None
        self.bos_text, self.eos_text = self.spelling(bos), self.spelling(named[0])
        self.prefixes_space = api.llama_vocab_type(handle) == api.LLAMA_VOCAB_TYPE_SPM
        infill = tuple(getattr(api, f"llama_vocab_fim_{part}")(handle) for part in ("pre", "suf", "mid"))
        self.infill: tuple[int, ...] | None = infill if min(infill) >= 0 else None
        self._pieces: dict[int, bytes] = {}
        self._starting: dict[bytes, list[int]] = {}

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
            tokens += found[: api.llama_tokenize(self.handle, data, len(data), found, room, False, controls)]
        return tokens

    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the model wants before a whole text, and after it."""
        found, inner = (api.llama_token * 16)(), self.encode("a")
        framed = found[: api.llama_tokenize(self.handle, b"a", 1, found, len(found), True, False)]
        start = framed.index(inner[0])
        return framed[:start], framed[start + len(inner) :]

    def _outside_controls(self, text: str, cut: int) -> int:
        starts = (text.find(word, max(0, cut - len(word) + 1), cut + len(word) - 1) for word in self.controls)
        return min((start for start in starts if start >= 0), default=cut)
