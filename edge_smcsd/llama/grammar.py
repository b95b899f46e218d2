"""llama.cpp's grammars as immutable states, one for each trie node."""

import codecs
import ctypes
from collections.abc import Collection
from typing import Any

import numpy as np

from ..errors import InputError
from . import runtime
from .runtime import api
from .vocabulary import Vocabulary

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_UNKNOWN, _ALLOWED, _FORBIDDEN = 0, 1, 2


class Grammar:
    """A state remembers each token that it was asked about, so the draft and the target share one mask."""

    def __init__(self, vocabulary: Vocabulary, handle: Any, controls: np.ndarray, unfinished: bytes = b"") -> None:
        self._vocabulary, self._handle, self._controls = vocabulary, handle, controls
        self._unfinished = unfinished  # the bytes so far of a character
        self._mask = np.zeros(vocabulary.stored_size, np.uint8)
        # llama.cpp would let a control token's spelling pass as part of a string.
        self._mask[controls] = _FORBIDDEN

    @classmethod
    def parse(cls, vocabulary: Vocabulary, gbnf: str, markers: Collection[str] = ()) -> "Grammar":
        """A control token is allowed only if it is part of these markers."""
        runtime.forget_errors()
        handle = api.llama_sampler_init_grammar(vocabulary.handle, gbnf.encode(), b"root")
        if not handle:
            raise InputError("the schema is too large, or refers to itself before any text", "schema")
        shown = {token for word, token in vocabulary.controls.items() if any(word in marker for marker in markers)}
        controls = list(set(vocabulary.controls.values()) - vocabulary.ends - shown)
        return cls(vocabulary, handle, np.array(controls, np.int64))

    def allows(self, tokens: np.ndarray) -> np.ndarray:
        unknown = tokens[self._mask[tokens] == _UNKNOWN]
        if len(unknown):
            candidates = np.zeros(len(unknown), _CANDIDATE)
            candidates["id"] = unknown
            data = ctypes.cast(candidates.ctypes.data, api.llama_token_data_p)
            api.llama_sampler_apply(
                self._handle, ctypes.byref(api.llama_token_data_array(data, len(unknown), -1, False))
            )
            self._mask[unknown] = np.where(candidates["logit"] == 0, _ALLOWED, _FORBIDDEN)
            # llama.cpp reads overlong forms as characters, which a client then cannot.
            for token in unknown[self._vocabulary.fragments[unknown] & (candidates["logit"] == 0)].tolist():
                if self._unfinished_after(token) is None:
                    self._mask[token] = _FORBIDDEN
        return np.asarray(self._mask[tokens] == _ALLOWED)

    def _unfinished_after(self, token: int) -> bytes | None:
        data = self._unfinished + self._vocabulary.piece(token)
        try:
            rest = data[codecs.utf_8_decode(data, "strict", False)[1] :]
        except UnicodeDecodeError:
            return None
        return None if rest[:1] == b"\xed" and rest[1:2] >= b"\xa0" else rest  # half a surrogate leads nowhere

    def after(self, token: int) -> "Grammar":
        if token in self._vocabulary.ends:
            return self
        if self._mask[token] != _ALLOWED and not self.allows(np.array([token]))[0]:
            raise ValueError(f"the grammar forbids token {token}")  # llama.cpp would abort
        clone = api.llama_sampler_clone(self._handle)
        following = Grammar(self._vocabulary, clone, self._controls, self._unfinished_after(token) or b"")
        api.llama_sampler_accept(following._handle, token)
        return following

    def __del__(self, free: Any = api.llama_sampler_free) -> None:
        free(self._handle)
