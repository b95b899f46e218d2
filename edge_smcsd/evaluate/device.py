"""What `doctor --check` runs. Its report names no path, host or user."""

import dataclasses
import math
import platform
import time
from importlib.metadata import version
from typing import Any

import psutil

from .. import load, machine
from ..api.llm import LLM
from ..engine.thread import engine
from ..llama import runtime
from ..models import fit
from ..models.faults import faults
from ..models.layout import layout_of
from ..progress import progress_bar
from . import speed
from .agreement import divergences
from .samples import Request, Sample, asking, ours, rate

VERSION = 1
MOST_KL = 0.05  # rounding gives about a tenth of this, and a misplaced cell several times more
MEMORY_MARGIN = 1.15
PARTICLES = (1, 4, 16)
RACE_SECONDS = 40
REPLY_SECONDS = 1.5  # of plain decoding


def _speeds(llm: LLM) -> dict[str, dict[str, Any]]:
    modes = ("exact", "smc", "paper") if llm.info.draft else ("exact", "smc")
    entries: dict[str, dict[str, Any]] = {"plain": {"mode": "plain"}, "planned": {}}
    entries |= {f"{mode}/{count}": {"mode": mode, "particles": count} for mode in modes for count in PARTICLES}
    max_tokens = min(96, max(8, round(REPLY_SECONDS / llm.profile.target.batch(1))))
    field = {name: ours(llm, given | {"max_tokens": max_tokens}) for name, given in entries.items()}
    samples: dict[str, list[Sample]] = {name: [] for name in field}
    started = time.monotonic()
    with progress_bar("Timing") as progress:
        for done, text in enumerate(speed.own_prompts(), 1):
            request = Request(asking(text[: llm.info.ctx // 2]), seed=done)
            for name, contender in field.items():
                samples[name].append(contender(request))
                progress(min(RACE_SECONDS, int(time.monotonic() - started)), RACE_SECONDS)
            seconds_a_prompt = (time.monotonic() - started) / done
            if seconds_a_prompt * (done + 1) > RACE_SECONDS:
                break
    return {
        name: {"tokens": sum(sample.tokens for sample in timed), "tokens_per_second": rate(timed)}
        for name, timed in samples.items()
    }


def _memory(llm: LLM, gpus: list[runtime.Device]) -> dict[str, Any]:
    """`gpus` are as they were before loading."""
    estimated = fit.estimate(layout_of(llm.pair.models), gpus)
    on_host = psutil.Process().memory_info().rss
    on_gpus = max(0, sum(gpu.free for gpu in gpus) - sum(gpu.free for gpu in runtime.gpus()))
    # Systems differ on whether a shared pool's pages count as the process's own.
    used = max(on_host, on_gpus) if any(gpu.shares_host_memory for gpu in gpus) else on_host + on_gpus
    return {
        "passed": used <= MEMORY_MARGIN * (estimated.host + estimated.gpu),
        "estimated": estimated._asdict(),
        "used": {"host": on_host, "gpu": on_gpus},
    }


def check(loading: dict[str, Any]) -> dict[str, Any]:
    gpus = runtime.gpus()
    with load(**loading, remeasure=True) as llm:
        speeds = _speeds(llm)
        memory = _memory(llm, gpus)
    models = llm.pair.models
    target = models[0]
    with progress_bar("Comparing with the CPU"):
        found = engine.call(lambda: divergences(target.header, target.placement, llm.profile))
    checks = {name: {"passed": kl < MOST_KL, "kl": kl if math.isfinite(kl) else None} for name, kl in found.items()}
    checks["memory"] = memory
    if failed := faults(target.kernels):  # their texts name files, so only plain `doctor` gives them
        checks["set-up"] = {"passed": False, "faults": len(failed)}
    return {
        "version": VERSION,
        "passed": all(one["passed"] for one in checks.values()),
        "checks": checks,
        "costs": dataclasses.asdict(llm.profile),
        "speeds": speeds,
        "models": [
            {name: getattr(model.header, name) for name in ("architecture", "parameters", "quantization", "size")}
            | {"vocabulary": model.vocabulary.size}
            for model in models
        ],
        "loaded": {
            **{
                name: getattr(llm.info, name)
                for name in ("ctx", "threads", "gpu_layers", "kv_type", "parallel", "head")
            },
            "kernels": target.kernels.instruction_set,
            "cpu_experts": target.placement.cpu_experts,
        },
        "machine": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": machine.cpu_name(),
            "memory": psutil.virtual_memory().total,
            "gpus": [{"name": gpu.name, "description": gpu.description, "memory": gpu.total} for gpu in gpus],
        },
        "build": {
            "edge-smcsd": version("edge-smcsd"),
            "python": platform.python_version(),
            "llama.cpp": runtime.build_id(),
        },
    }
