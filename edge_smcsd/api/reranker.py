"""A loaded reranker."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import ContextError, InputError
from ..llama.encoder import Encoder
from ..progress import Progress
from ..text.ranking import Frame, Framed, Template
from .loaded import Info
from .pooling import Pooling


@dataclass(frozen=True)
class Ranked:
    index: int  # among the texts as they were given
    text: str
    score: float  # higher is more relevant
    tokens: int  # that were read, the query's included


class Reranker(Pooling):
    def __init__(self, info: Info, encoder: Encoder) -> None:
        super().__init__(info, encoder)
        vocabulary = encoder.vocabulary
        template = encoder.header.metadata.get("tokenizer.chat_template.rerank")
        opening, closing = vocabulary.frame()
        self._framed: Frame | Template = Frame(opening, middle=closing + vocabulary.separator(), closing=closing)
        if isinstance(template, str):
            self._framed = Template(template, vocabulary)

    def rerank(self, query: str, texts: Sequence[str], *, truncate: bool, progress: Progress | None) -> list[Ranked]:
        if not isinstance(query, str):
            raise InputError("the query must be a text", "query")
        if isinstance(texts, str) or not isinstance(texts, Sequence) or not all(isinstance(t, str) for t in texts):
            raise InputError("the texts to rank must be a list of strings", "documents")
        with self.held():
            asked = self._first_tokens(query).tokens
            if len(self._framed(asked, []).tokens) >= self.info.ctx:
                raise ContextError(f"{self._limit}, and the query leaves no room for a text; shorten it", "query")
            inputs = [self._input(asked, number, text, truncate) for number, text in enumerate(texts)]
        tokens = [one.tokens for one in inputs]
        # Where there are several classes, the first is the relevant one.
        scores = self._pooled(tokens, progress, seconds=[one.second for one in inputs])[:, 0].tolist()
        ranked = [Ranked(index, text, scores[index], len(tokens[index])) for index, text in enumerate(texts)]
        return sorted(ranked, key=lambda one: -one.score)

    def _input(self, query: list[int], number: int, text: str, truncate: bool) -> Framed:
        tokens, is_whole = self._first_tokens(text)
        framed = self._framed(query, tokens)
        if not truncate and (len(framed.tokens) > self.info.ctx or not is_whole):
            problem = f"{self._limit}, and text {number} has more with the query"
            raise ContextError(f"{problem}; shorten it or set truncate", "documents")
        while len(framed.tokens) > self.info.ctx:
            excess = len(framed.tokens) - self.info.ctx
            tokens = tokens[:-excess]
            framed = self._framed(query, tokens)
        return framed
