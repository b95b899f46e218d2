"""One timed reply, from us or from a peer."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..llm import LLM
from ..reply import Reply


@dataclass(frozen=True)
class Sample:
    tokens: int
    decode_seconds: float
    seconds: float  # the whole request
    arrivals: list[float]  # of each chunk, since the request
    reply: Reply | None = None


Contender = Callable[[str, int], Sample]  # from a prompt and a seed


def ours(llm: LLM, settings: dict[str, Any]) -> Contender:
    def answer(text: str, seed: int) -> Sample:
        started, arrivals = time.perf_counter(), []
        # A seed makes the planner assume a cold draft, which a run on a warm cache is not meant to measure.
        reply = llm.chat([{"role": "user", "content": text}], seed=None if settings["cache"] else seed, **settings)
        while reply.read() is not None:
            arrivals.append(time.perf_counter() - started)
        return Sample(len(reply.tokens), reply.stats.decode_seconds, time.perf_counter() - started, arrivals, reply)

    return answer


def rate(samples: Sequence[Sample]) -> float:
    return sum(sample.tokens for sample in samples) / max(1e-9, sum(sample.decode_seconds for sample in samples))
