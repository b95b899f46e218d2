"""Time contenders against each other, interleaved, so that a noisy machine slows them alike."""

import itertools
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..api.llm import LLM
from ..errors import InputError
from ..progress import Progress
from .samples import Contender, Request, Sample, rate
from .statistics import error_summary, percentile, ratio_of_sums


def read_prompts(path: Path, limit: int | None = None) -> list[str]:
    """With a limit, the categories take turns, since public sets come grouped by category."""
    groups: dict[str, list[str]] = {}
    for number, row in enumerate(files.read_json_lines(path), 1):
        text = row.get("prompt") or row.get("question") or row.get("turns")
        text = text[0] if isinstance(text, list) else text
        if not isinstance(text, str):
            raise InputError(f"{path}, entry {number}: expected a text under 'prompt', 'question' or 'turns'")
        groups.setdefault(str(row.get("category")), []).append(text)
    return [text for turn in itertools.zip_longest(*groups.values()) for text in turn if text][:limit]


def own_prompts() -> list[str]:
    return read_prompts(Path(__file__).with_name("prompts.jsonl"))


def race(
    contenders: Mapping[str, Contender], requests: Sequence[Request], progress: Progress
) -> dict[str, list[Sample]]:
    """Each request has another contender go first."""
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    names = list(contenders)
    for number, request in enumerate(requests):
        for turn in range(len(names)):
            progress(number * len(names) + turn, len(requests) * len(names))
            name = names[(number + turn) % len(names)]
            samples[name].append(contenders[name](request))
    return samples


def repeating(contender: Contender) -> Contender:
    """Times a request's second sending."""

    def answer(request: Request) -> Sample:
        contender(request)
        return contender(request)

    return answer


def _against(samples: Sequence[Sample], baseline: Sequence[Sample]) -> dict[str, float | None]:
    """The ratio of the overall speeds, its standard error, and its range over the prompts."""
    ratios = [rate([ours]) / rate([theirs]) for ours, theirs in zip(samples, baseline) if ours.tokens and theirs.tokens]
    if not ratios:
        return {}
    ratio = rate(samples) / rate(baseline)
    error = None
    if len(ratios) > 1:
        error = ratio * statistics.stdev(map(math.log, ratios)) / math.sqrt(len(ratios))
    return {"ratio": ratio, "ratio_se": error, "ratio_lowest": min(ratios), "ratio_highest": max(ratios)}


def summarise(samples: Sequence[Sample], baseline: Sequence[Sample], judge: LLM) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "tokens": sum(sample.tokens for sample in samples),
        "tokens_per_second": rate(samples),
        **_against(samples, baseline),
        "first_token_seconds": statistics.median(sample.first_token for sample in samples),
        "request_seconds": statistics.mean(sample.seconds for sample in samples),
    }
    replies = [sample.reply for sample in samples if sample.reply]
    if not replies:
        return summary

    def each(name: str) -> list[float]:
        return [getattr(reply.stats, name) for reply in replies]

    def per(name: str, unit: str) -> float:
        return ratio_of_sums(each(name), each(unit)).value

    def mean(name: str, weight: str) -> float:
        totals = [value * count for value, count in zip(each(name), each(weight))]
        return ratio_of_sums(totals, each(weight)).value

    target = per("target_seconds", "decode_seconds")
    draft = per("draft_seconds", "decode_seconds")
    return summary | {
        "tokens_per_round": per("completion_tokens", "rounds"),
        "rows_per_round": per("target_rows", "rounds"),
        "particles": mean("particles", "rounds"),
        "time_shares": {"target": target, "draft": draft, "other": 1 - target - draft},
        "kl_per_token": mean("kl_per_token", "completion_tokens"),
        **error_summary([judge.surprise(reply) for reply in replies]),
    }


class Crowd(NamedTuple):
    samples: list[Sample]
    seconds: float  # for all


def crowd(contender: Contender, requests: Sequence[Request], clients: int) -> Crowd:
    """Each client sends the next request as soon as its last reply ends."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        samples = list(pool.map(contender, requests))
        return Crowd(samples, seconds=time.perf_counter() - started)


def summarise_crowds(crowds: Sequence[Crowd]) -> dict[str, float]:
    """The speed includes reading whatever the prompt cache lacked."""
    samples = [sample for one in crowds for sample in one.samples]
    first_tokens = [sample.first_token for sample in samples]
    gaps = [later - earlier for sample in samples for earlier, later in itertools.pairwise(sample.arrivals)]
    return {
        "tokens_per_second": sum(sample.tokens for sample in samples) / sum(one.seconds for one in crowds),
        "first_token_p50": percentile(first_tokens, 0.5),
        "first_token_p95": percentile(first_tokens, 0.95),
        "gap_p50": percentile(gaps, 0.5),
        "gap_p95": percentile(gaps, 0.95),
    }
