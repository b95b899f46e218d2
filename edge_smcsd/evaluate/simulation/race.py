"""A simulated race, and its report."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...api.llm import LLM
from ...api.reply import Reply
from ...progress import progress_bar
from .. import speed
from ..samples import Contender, Request, Sample
from ..statistics import ratio_of_sums
from .baselines import Ordinary, acceptances, ordinary
from .simulator import Ledger, Simulator

PLAIN = "plain"
# What a race on this machine reports, and a simulated one has no figure for.
_REAL_TIMES = ("first_token_seconds", "request_seconds", "time_shares")


class _Baselines(NamedTuple):
    plain: float  # tokens a second
    ordinary: Ordinary | None


def _charged(contender: Contender, simulator: Simulator, ledgers: list[Ledger]) -> Contender:
    def answer(request: Request) -> Sample:
        simulator.begin()
        sample = contender(request)
        simulator.pause()
        ledgers.append(simulator.ledger)
        simulator.begin()
        return dataclasses.replace(sample, decode_seconds=ledgers[-1].seconds)

    return answer


def _baselines(llm: LLM, replies: Sequence[Reply]) -> _Baselines:
    """A head cannot read a text without the target, nor a draft one beyond its context: then there is only one."""
    lengths = [reply.stats.prompt_tokens + len(reply.tokens) / 2 for reply in replies]
    context = round(sum(lengths) / len(lengths))
    plain = 1 / llm.profile.target.unpadded(1, context)
    drafts = llm.pair.models[1:]
    if not drafts or llm.info.head or any(len(reply.context) >= drafts[0].window for reply in replies):
        return _Baselines(plain, ordinary=None)
    return _Baselines(plain, ordinary([acceptances(llm, reply) for reply in replies], llm.profile, context))


def _simulated(samples: Sequence[Sample], ledgers: Sequence[Ledger], baselines: _Baselines) -> dict[str, Any]:
    rate = ratio_of_sums([sample.tokens for sample in samples], [ledger.seconds for ledger in ledgers])
    stats = [sample.reply.stats for sample in samples if sample.reply]
    rounds = sum(one.rounds for one in stats)

    def total(name: str) -> float:
        return float(sum(getattr(ledger, name) for ledger in ledgers))

    return {
        "against_free_plain": rate.value / baselines.plain,
        "against_free_plain_se": None if rate.standard_error is None else rate.standard_error / baselines.plain,
        "against_free_ordinary": rate.value / baselines.ordinary.tokens_per_second if baselines.ordinary else None,
        "steps_per_round": sum(one.draft_steps for one in stats) / rounds,
        "seconds_per_round": {
            part: total(f"{part}_seconds") / rounds for part in ("device", "rebuild", "own", "hidden")
        },
        "graphs_reused": 1 - total("rebuilds") / total("batches"),
    }


def simulated_race(
    llm: LLM, simulator: Simulator, contenders: Mapping[str, Contender], requests: Sequence[Request]
) -> dict[str, Any]:
    """One contender must be `plain`, whose replies the baselines are worked out on."""
    ledgers: dict[str, list[Ledger]] = {name: [] for name in contenders}
    field = {name: _charged(contender, simulator, ledgers[name]) for name, contender in contenders.items()}
    with progress_bar("Simulating") as progress:
        samples = speed.race(field, requests, progress)
    modes = {}
    with progress_bar("Rescoring") as progress:
        baselines = _baselines(llm, [sample.reply for sample in samples[PLAIN] if sample.reply])
        for done, (name, timed) in enumerate(samples.items()):
            progress(done, len(samples))
            summary = speed.summarise(timed, samples[PLAIN], llm)
            kept = {figure: value for figure, value in summary.items() if figure not in _REAL_TIMES}
            modes[name] = kept | _simulated(timed, ledgers[name], baselines)
    device = simulator.device
    return {
        "simulated": {"device": device.name, "source": device.source, "assumed": list(device.assumed)},
        "baseline": PLAIN,
        "free_host": {
            "plain": {"tokens_per_second": baselines.plain},
            "ordinary": baselines.ordinary._asdict() if baselines.ordinary else None,
        },
        "modes": modes,
    }
