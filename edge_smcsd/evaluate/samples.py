"""One timed reply, from us or from a peer."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..api.llm import LLM
from ..api.reply import Reply
from ..proposers.tables import Tables


@dataclass(frozen=True)
class Sample:
    tokens: int
    decode_seconds: float
    seconds: float  # the whole request
    arrivals: list[float]  # of each chunk, since the request
    reply: Reply | None = None

    @property
    def first_token(self) -> float:
        return self.arrivals[0] if self.arrivals else self.seconds


Messages = list[dict[str, str]]


class Request(NamedTuple):
    messages: Messages
    seed: int
    cached: bool = False  # whether the prompt cache may serve it


Contender = Callable[[Request], Sample]


def asking(question: str, system: str | None = None) -> Messages:
    return [{"role": role, "content": text} for role, text in (("system", system), ("user", question)) if text]


def apart(llm: LLM, alone: bool = False) -> LLM:
    """The same models, with proposers that have learnt nothing yet and will learn even from seeded replies."""
    return LLM(llm.pair, llm.defaults, info=llm.info, tables=Tables(), alone=alone)


def ours(llm: LLM, settings: dict[str, Any]) -> Contender:
    """Its proposers keep what its own earlier replies taught them, unless they could have met the answer."""
    model = apart(llm)
    asked: set[str] = set()

    def answer(request: Request) -> Sample:
        nonlocal model
        question = request.messages[-1]["content"]
        if question in asked:
            model = apart(llm)
            asked.clear()
        asked.add(question)
        # A seed makes the planner assume a cold draft, which a run on a warm cache is not meant to measure.
        seed = None if request.cached else request.seed
        started = time.perf_counter()
        reply = model.chat(request.messages, seed=seed, cache=request.cached, **settings)
        arrivals = []
        while reply.read() is not None:
            arrivals.append(time.perf_counter() - started)
        return Sample(
            tokens=len(reply.tokens),
            decode_seconds=reply.stats.decode_seconds,
            seconds=time.perf_counter() - started,
            arrivals=arrivals,
            reply=reply,
        )

    return answer


def rate(samples: Sequence[Sample]) -> float:
    """Tokens a second of decoding."""
    seconds = sum(sample.decode_seconds for sample in samples)
    return sum(sample.tokens for sample in samples) / max(1e-9, seconds)
