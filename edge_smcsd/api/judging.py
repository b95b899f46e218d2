"""Have a search's particles judged on a thread of their own, and tell the caller what came of them."""

import queue
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ..smc.choice import Judgement
from ..smc.node import Node
from ..smc.round import Round, Steps
from ..smc.search import Search, shares_of
from ..text.checks.examiner import Examiner, Text
from ..text.prompt import Prompt
from ..text.stream import Decoder
from ..text.tokenizer import Tokenizer
from .reply import Snapshot
from .selection import Candidate, Selection

SHOWN_TOKENS = 64  # of each particle's end


class _Batch(NamedTuple):
    texts: list[Text]
    judgements: Future[list[Judgement]]


class Judging:
    """One reply's `Potential`. Its thread gets only texts, so a check that hangs holds nothing of the model's."""

    def __init__(self, examiner: Examiner, prompt: Prompt, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.steers = examiner.steers
        self.votes = examiner.votes
        self.end_tokens: Collection[int] = [token for token in tokenizer.ends if token < tokenizer.size]
        self._examiner = examiner
        self._prompt = prompt
        self._decoder = Decoder(tokenizer, stops, prompt.new_parser().markers)
        self._batches: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()  # None ends the thread
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def judge(self, nodes: Sequence[Node]) -> Steps[list[Judgement]]:
        if not nodes:
            return []
        if self._thread is None:
            # An executor's thread would keep Python from exiting.
            work = (self._examiner, self._batches, self._closed)
            self._thread = threading.Thread(target=_examine, args=work, name="edge-smcsd check", daemon=True)
            self._thread.start()
        batch = _Batch(texts=list(map(self._text, nodes)), judgements=Future())
        self._batches.put(batch)
        while not batch.judgements.done():
            yield batch.judgements
        return batch.judgements.result()

    def close(self) -> None:
        self._closed.set()
        self._batches.put(None)

    def _text(self, tip: Node) -> Text:
        tokens = [node.token for node in tip.since(len(self._prompt.tokens))]
        parser = self._prompt.new_parser()
        words = parser.push(self._decoder.whole(tokens, is_finished=tip.final)).answer
        if not tip.final:
            return Text(words, is_finished=False)
        rest = parser.flush()
        return Text(words + rest.answer + rest.broken_call, is_finished=True, calls=parser.tool_calls)

    def snapshot(self, search: Search, verified: Round) -> Snapshot:
        particles = search.particles
        texts = []
        for particle in particles:
            shown = particle.tip.since(max(len(self._prompt.tokens), particle.tip.position - SHOWN_TOKENS))
            texts.append(self._decoder.whole([node.token for node in shown], is_finished=True))
        return Snapshot(
            texts=texts,
            weights=shares_of(particles).tolist(),
            ess=verified.ess,
            resampling=verified.resampled,
            passed=[particle.judgement.passed if particle.tip.final else None for particle in particles],
        )

    def selection(self, search: Search) -> Selection:
        """The reply comes first, and then the other candidates by weight."""
        particles, shares = search.outcome
        ranked = sorted(zip(particles, shares.tolist()), key=lambda pair: (pair[0] is not search.winner, -pair[1]))
        candidates = []
        for particle, share in ranked:
            judgement = particle.judgement
            candidate = Candidate(
                text=self._text(particle.tip).words,
                weight=share,
                passed=judgement.passed,
                answer=None if judgement.ballot is None else self._examiner.answers[judgement.ballot],
                fault="; ".join(judgement.faults) or None,
            )
            candidates.append(candidate)
        winner = search.winner
        if winner is None or not winner.judgement.passed:
            return Selection(passed=False, candidates=candidates)
        if not self.votes:
            return Selection(passed=True, candidates=candidates)
        votes = sum(share for particle, share in ranked if particle.judgement.ballot == winner.judgement.ballot)
        return Selection(passed=True, candidates=candidates, answer=candidates[0].answer, share=round(votes, 9))


def _examine(examiner: Examiner, batches: queue.SimpleQueue[_Batch | None], closed: threading.Event) -> None:
    while batch := batches.get():
        try:
            batch.judgements.set_result([examiner.judge(text) for text in batch.texts if not closed.is_set()])
        except Exception as error:
            batch.judgements.set_exception(error)
