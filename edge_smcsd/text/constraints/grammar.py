"""llguidance's grammars as immutable states, one for each trie node."""

import functools
import re
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..templates.markers import continued
from ..tokenizer import Tokenizer
from .schema import unusable

STACK_BYTES = 256 << 20  # the compiler recurses through a schema, and an overflow would end the process
MOST_ITEMS = 50_000  # of the parser's, at one place. Each optional property that may come next takes four
_SPECIAL = b"\xff"  # how llguidance marks a token that is no text
_stack_size = threading.Lock()


class _Spelling:
    """A vocabulary as llguidance takes one. Control tokens count as their text, since formats of calls spell them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = (b"" if token in tokenizer.ends else tokenizer.piece(token) for token in range(tokenizer.size))
        self.tokens = [*(piece * (_SPECIAL not in piece) for piece in pieces), _SPECIAL + b"end"]
        self.eos_token_id, self._tokenizer = tokenizer.size, tokenizer

    def __call__(self, text: str) -> list[int]:
        return continued(self._tokenizer, "" + text, controls=True)  # bytes must raise: that is how it asks for str


class Grammars:
    """Compiles for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @functools.cached_property
    def spelled(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Spelling(self.tokenizer)))

    def compile(self, lark: str, markers: Collection[str], field: str) -> "Grammar":
        """A control token is allowed only if it is part of these markers."""
        import llguidance

        limits = llguidance.LLParserLimits(
            max_items_in_row=MOST_ITEMS, step_max_items=50 * MOST_ITEMS, verbose_errors=False
        )
        # With forcing, a fixed text would allow only one way to split it, and a model may know it by another.
        source, spelled = f'%llguidance {{"no_forcing": true}}\n{lark}', self.spelled
        with ThreadPoolExecutor(1) as deep:
            with _stack_size:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    compiling = deep.submit(llguidance.LLMatcher, spelled, source, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            matcher = compiling.result()
        hidden = [token for word, token in self.tokenizer.controls.items() if not any(word in one for one in markers)]
        grammar = Grammar(self, matcher, [token for token in hidden if token < self.tokenizer.size], field)
        if not (grammar.after_text(b"  ") or grammar).allowed.any():
            raise unusable("it refers to itself before any text, or no token of this model can begin it", field)
        return grammar


class Grammar:
    def __init__(self, grammars: Grammars, matcher: Any, hidden: list[int], field: str) -> None:
        self._grammars, self._matcher, self._hidden, self._field = grammars, matcher, hidden, field
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = re.split(r"\n *\d+ \| ", self._matcher.get_error())[0].split("compile JSON schema: ")[-1]
            raise unusable(" ".join(re.sub(r"\n *\^+\n", " ", cause).split()), self._field)

    @functools.cached_property
    def complete(self) -> bool:
        return bool(self._matcher.is_accepting())

    @functools.cached_property
    def allowed(self) -> np.ndarray:
        """It is kept, so the draft and the target share one mask."""
        tokenizer, complete = self._grammars.tokenizer, self.complete
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if "NoExtension" not in self._matcher.get_error():
            self._check()
        mask = np.unpackbits(bits, count=tokenizer.size, bitorder="little").view(bool)
        mask[self._hidden] = False
        mask[list(tokenizer.ends)] = complete
        return mask

    @functools.cached_property
    def forced(self) -> int | None:
        text = self._matcher.deep_copy().compute_ff_bytes()
        return next(iter(self._grammars.spelled.tokenize_partial(text)[0]), None) if text else None

    def _following(self, tokens: list[int]) -> "Grammar | None":
        matcher = self._matcher.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens):
            return None
        return Grammar(self._grammars, matcher, self._hidden, self._field)

    def after_text(self, text: bytes) -> "Grammar | None":
        """None if the grammar forbids it."""
        return self._following(self._grammars.spelled.tokenize_bytes(text)) if text else self

    def after(self, token: int) -> "Grammar":
        if token in self._grammars.tokenizer.ends:
            return self
        if not (following := self._following([token])):
            raise unusable("it grew too complex during the reply", self._field)
        return following
