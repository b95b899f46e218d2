"""A reply's figures."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..caches.view import CacheView
from ..smc.round import Round


@dataclass(frozen=True)
class Stats:
    """docs/usage.md describes each figure."""

    mode: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    rounds: int
    plain_rounds: int
    draft_steps: int
    target_rows: int
    resamples: int
    particles: float
    ess: float
    kl_per_token: float
    draft_outrun: bool
    prefill_seconds: float
    decode_seconds: float
    target_seconds: float
    draft_seconds: float
    tokens_per_second: float
    reasoning_tokens: int = 0


class Tally:
    def __init__(self, target: CacheView, drafts: Sequence[CacheView]) -> None:
        self._target, self._drafts, self.outrun = target, drafts, False
        self.rounds = self.cached_tokens = self.plain_rounds = self.target_rows = self.resamples = 0
        self._particles = self._ess = self._started = self._prefilled = 0.0

    def start(self) -> None:
        self.cached_tokens, self._started = self._target.cells, time.perf_counter()

    def end_prefill(self) -> None:
        self._prefilled = time.perf_counter()
        for view in (self._target, *self._drafts):
            view.seconds = 0.0

    def learn(self, verified: Round) -> None:
        self.rounds += 1
        self.plain_rounds += not verified.drafted
        self.target_rows += len(verified.rows)
        self.resamples += verified.resampled
        self._particles += max(len(verified.walks), verified.branches)
        self._ess += verified.ess

    def stats(self, mode: str, prompt_tokens: int, tokens: int, kl_per_token: float) -> Stats:
        if not self._prefilled:
            self.end_prefill()
        seconds = time.perf_counter() - self._prefilled
        return Stats(
            mode=mode,
            prompt_tokens=prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=tokens,
            rounds=self.rounds,
            plain_rounds=self.plain_rounds,
            draft_steps=sum(view.steps for view in self._drafts),
            target_rows=self.target_rows,
            resamples=self.resamples,
            particles=self._particles / max(1, self.rounds),
            ess=self._ess / max(1, self.rounds),
            kl_per_token=kl_per_token,
            draft_outrun=self.outrun,
            prefill_seconds=self._prefilled - (self._started or self._prefilled),
            decode_seconds=seconds,
            target_seconds=self._target.seconds,
            draft_seconds=sum((view.seconds for view in self._drafts), 0.0),
            tokens_per_second=tokens / seconds if tokens else 0.0,
        )
