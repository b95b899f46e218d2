"""llguidance's grammars as immutable states, one for each trie node."""

import functools
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ...smc.node import Crossroads
from ..tokenizer import Tokenizer, continued, hidden_controls
from .schema import unusable

# The compiler recurses through a schema, and an overflow would end the process. Python on Windows allows no more.
STACK_BYTES = 255 << 20
MOST_ITEMS = 50_000  # of the parser's, at one place. Each optional property that may come next takes four
_SPECIAL = b"\xff"  # how llguidance marks a token that is no text
_stack_size = threading.Lock()


class _Spelling:
    """A vocabulary as llguidance takes one. Control tokens count as their text, since formats of calls spell them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # It knows one end token, and a model may have several. So it gets one of its own, past the vocabulary.
        self.tokens = [*map(self._text_of, range(tokenizer.size)), _SPECIAL + b"end"]
        self.eos_token_id = tokenizer.size

    def _text_of(self, token: int) -> bytes:
        if token in self._tokenizer.ends:
            return b""
        piece = self._tokenizer.piece(token)
        return b"" if _SPECIAL in piece else piece

    def __call__(self, text: str) -> list[int]:
        return continued(self._tokenizer, "" + text, controls=True)  # bytes must raise: that is how it asks for str


def _on_a_deep_stack(task: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as thread:
        with _stack_size:  # it is set for the whole process
            usual = threading.stack_size(STACK_BYTES)
            try:
                running = thread.submit(task)
            finally:
                threading.stack_size(usual)
        return running.result()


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
        source = f'{lark}\n%llguidance {{"no_forcing": true}}\n'
        make_matcher = functools.partial(llguidance.LLMatcher, self.spelled, source, log_level=0, limits=limits)
        hidden = [token for token in hidden_controls(self.tokenizer, markers) if token < self.tokenizer.size]
        grammar = Grammar(self, _on_a_deep_stack(make_matcher), hidden, field)
        past_white_space = grammar.after_text(b"  ") or grammar
        if not past_white_space.allowed.any():
            raise unusable("it refers to itself before any text, or no token of this model can begin it", field)
        return grammar


def _cause(report: str) -> str:
    """llguidance's error in one line, without its listing of the grammar or its carets."""
    message = re.split(r"\n *\d+ \| ", report)[0]
    message = message.split("compile JSON schema: ")[-1]
    message = re.sub(r"\n *\^+\n", " ", message)
    return " ".join(message.split())


class Grammar:
    def __init__(self, grammars: Grammars, matcher: Any, hidden: list[int], field: str) -> None:
        self._grammars = grammars
        self._matcher = matcher
        self._hidden = hidden
        self._field = field  # of the request, for errors
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise unusable(_cause(self._matcher.get_error()), self._field)

    @functools.cached_property
    def complete(self) -> bool:
        return bool(self._matcher.is_accepting())

    @functools.cached_property
    def allowed(self) -> np.ndarray:
        """It is kept, so the draft and the target share one mask."""
        tokenizer = self._grammars.tokenizer
        complete = self.complete  # first, since a matcher that finds no extension then answers nothing
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if "NoExtension" not in self._matcher.get_error():
            self._check()
        mask = np.unpackbits(bits, count=tokenizer.size, bitorder="little").view(bool)
        mask[self._hidden] = False
        mask[list(tokenizer.ends)] = complete
        return mask

    @functools.cached_property
    def forced(self) -> int | None:
        """Where only one text may follow: its usual first token."""
        text = self._matcher.deep_copy().compute_ff_bytes()
        if not text:
            return None
        tokens, _undecided = self._grammars.spelled.tokenize_partial(text)
        return tokens[0] if tokens else None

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
        following = self._following([token])
        if following is None:
            raise unusable("it grew too complex during the reply", self._field)
        return following


class CallOrAnswer(Crossroads):
    """What either grammar allows. As one grammar they could fail, since the lexer never goes back.

    A model that wants to answer in words means the answer. Were that wish only banned, it would call tools for ever.
    """

    forced = None

    def __init__(self, call: Grammar, answer: Grammar) -> None:
        self._call = call
        self._answer = answer

    @functools.cached_property
    def allowed(self) -> np.ndarray:
        return self._call.allowed | self._answer.allowed

    @property
    def heirs(self) -> np.ndarray:
        return self._answer.allowed

    def after(self, token: int) -> "Grammar | CallOrAnswer":
        if not self._call.allowed[token]:
            return self._answer.after(token)
        if not self._answer.allowed[token]:
            return self._call.after(token)
        return CallOrAnswer(self._call.after(token), self._answer.after(token))
