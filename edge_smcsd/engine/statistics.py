"""A reply's figures."""

import time
from dataclasses import dataclass

from ..caches.spans import Viewer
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
    media_tokens: int = 0
    encoded_tokens: int = 0


@dataclass
class Usage:
    """Of the target, or of the drafts."""

    steps: int = 0  # batches that gave logits
    seconds: float = 0.0  # in all batches since the prompt was read

    def add_batch(self, seconds: float, is_prefill: bool) -> None:
        self.seconds += seconds
        if not is_prefill:
            self.steps += 1


class Tally:
    """Counts while a reply runs."""

    def __init__(self, media_rows: int, viewer: Viewer) -> None:
        self._media_rows = media_rows
        self._viewer = viewer
        self.target = Usage()
        self.drafts = Usage()
        self.cached_tokens = 0
        self.rounds = 0
        self.plain_rounds = 0
        self.target_rows = 0
        self.resamples = 0
        self.outrun = False
        self._particles_sum = 0
        self._ess_sum = 0.0
        self._started_at = 0.0
        self._prefilled_at = 0.0

    def start(self, cached_tokens: int) -> None:
        self.cached_tokens = cached_tokens
        self._started_at = time.perf_counter()

    def end_prefill(self) -> None:
        self._prefilled_at = time.perf_counter()
        self.target.seconds = 0.0
        self.drafts.seconds = 0.0

    def learn(self, verified: Round) -> None:
        self.rounds += 1
        if not verified.drafted:
            self.plain_rounds += 1
        if verified.resampled:
            self.resamples += 1
        self.target_rows += len(verified.rows)
        self._particles_sum += max(len(verified.walks), verified.branches)
        self._ess_sum += verified.ess

    def stats(self, mode: str, prompt_tokens: int, tokens: int, kl_per_token: float) -> Stats:
        if not self._prefilled_at:  # it was cancelled before that
            self.end_prefill()
        seconds = time.perf_counter() - self._prefilled_at
        return Stats(
            mode=mode,
            prompt_tokens=prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=tokens,
            rounds=self.rounds,
            plain_rounds=self.plain_rounds,
            draft_steps=self.drafts.steps,
            target_rows=self.target_rows,
            resamples=self.resamples,
            particles=self._particles_sum / max(1, self.rounds),
            ess=self._ess_sum / max(1, self.rounds),
            kl_per_token=kl_per_token,
            draft_outrun=self.outrun,
            prefill_seconds=self._prefilled_at - self._started_at if self._started_at else 0.0,
            decode_seconds=seconds,
            target_seconds=self.target.seconds,
            draft_seconds=self.drafts.seconds,
            tokens_per_second=tokens / seconds if tokens else 0.0,
            media_tokens=self._media_rows,
            encoded_tokens=self._viewer.encoded_rows,
        )
