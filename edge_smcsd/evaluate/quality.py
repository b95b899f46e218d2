"""Run a task in several modes, saving each reply as it comes."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .. import files, load
from ..api.llm import LLM
from ..api.reply import Surprise
from ..errors import InputError
from ..settings import DEFAULT_ERROR_BUDGET, Settings, Speculation, pick, resolve
from .statistics import error_summary, paired_difference, ratio_of_sums
from .tasks import Problem, Task

VERSION = 1
DRAFT_ALONE = "draft"
DEFAULT_MAX_TOKENS = 512


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _file_facts(path: Path | None) -> object:
    return path and [path.name, path.stat().st_size, path.stat().st_mtime_ns]


def _approximation() -> object:
    """An upgrade may change what the approximate modes sample, under the same settings."""
    package = Path(files.__file__).parent
    sources = [path for folder in ("smc", "planning", "proposers") for path in sorted(package.glob(f"{folder}/*.py"))]
    return [DEFAULT_ERROR_BUDGET, [path.read_bytes() for path in sources]]


class Evaluation:
    def __init__(self, task: Task, llm: LLM, load_options: dict[str, Any], settings: dict[str, Any]) -> None:
        self._task, self._llm, self._load_options = task, llm, load_options
        self._settings = {"max_tokens": DEFAULT_MAX_TOKENS, "seed": 0, **llm.defaults, **settings}
        self._draft: LLM | None = None

    def _settings_for(self, mode: str) -> dict[str, Any]:
        settings = {**self._settings, "mode": "plain" if mode == DRAFT_ALONE else mode}
        # The baselines stay baselines, and their saved replies stay valid, whatever smc is asked to do.
        used = {"plain": {"mode"}, "exact": {"mode", "particles", "draft_tokens"}}.get(settings["mode"], settings)
        return {name: settings[name] for name in settings if name in used or name not in Speculation.__annotations__}

    def _folder(self, mode: str) -> Path:
        """Everything that shapes a reply is in the name, so replies made under other settings are never mixed in."""
        info, settings = self._llm.info, self._settings_for(mode)
        loaded = [_file_facts(info.target), _file_facts(info.draft), info.ctx, info.kv_type, info.kernels, info.threads]
        shaping = [info.gpu_layers, info.chat_template, info.system, settings.get("think"), settings.get("schema")]
        sampling = resolve(pick(Settings, settings))
        key = _digest([loaded, shaping, sampling, _approximation() if mode in ("smc", "paper") else None])
        return files.cache_folder() / "evaluations" / f"{self._task.name}-{mode}-{key}"

    def _answer(self, mode: str, number: int, problem: Problem, closing: ExitStack) -> dict[str, Any]:
        settings = self._settings_for(mode)
        # Each problem and mode has a seed of its own, so that modes are compared as independent samples.
        settings["seed"] = int(_digest([settings["seed"], number, mode]), 16)
        messages = [{"role": "user", "content": self._task.question.format(**problem)}]
        if mode == DRAFT_ALONE:
            info, options = self._llm.info, self._load_options.copy()
            options.update(
                model=info.draft, draft="none", rpc=None, chat_template=info.chat_template, system=info.system
            )
            self._draft = self._draft or closing.enter_context(load(**options))
            reply = self._draft.chat(messages, **settings)
        else:
            reply = self._llm.chat(messages, logprobs=0, **settings)
        surprise = self._llm.surprise(reply)
        record = {"text": reply.text, "finish_reason": reply.finish_reason, "stats": dataclasses.asdict(reply.stats)}
        return {**record, "surprise": list(surprise), "correct": self._task.correct(problem, reply.text)}

    def run(
        self, problems: Sequence[Problem], modes: Sequence[str], progress: Callable[[int, int], None]
    ) -> dict[str, Any]:
        if DRAFT_ALONE in modes and not self._llm.info.draft:
            raise InputError("mode draft needs a draft model; give one with --draft")
        folders = {mode: self._folder(mode) for mode in modes}
        records: dict[str, list[dict[str, Any]]] = {mode: [] for mode in modes}
        resumed = 0
        with ExitStack() as closing:
            for number, problem in enumerate(problems):
                for done, mode in enumerate(modes):
                    progress(number * len(modes) + done, len(problems) * len(modes))
                    path = folders[mode] / f"{number}-{_digest([self._task.question, problem])}.json"
                    record = files.read_versioned(path, VERSION)
                    if record and {"correct", "stats", "surprise", "finish_reason"} <= record.keys():
                        resumed += 1
                    else:
                        files.write_versioned(path, VERSION, record := self._answer(mode, number, problem, closing))
                    records[mode].append(record)
        summaries = {m: {**summarise(records[m], records[modes[0]]), "saved_in": str(folders[m])} for m in modes}
        return {"task": self._task.name, "model": self._llm.info.name, "resumed": resumed, "modes": summaries}


def summarise(records: Sequence[dict[str, Any]], baseline: Sequence[dict[str, Any]]) -> dict[str, Any]:
    correct, stats = [record["correct"] for record in records], [record["stats"] for record in records]
    difference, *interval = paired_difference([record["correct"] for record in baseline], correct)
    tokens = [one["completion_tokens"] for one in stats]
    return {
        "total": len(records),
        "correct": sum(correct),
        "accuracy": sum(correct) / len(records),
        "difference": None if records is baseline else difference,
        "interval": None if records is baseline else interval,
        "tokens_per_second": ratio_of_sums(tokens, [one["decode_seconds"] for one in stats])[0],
        "kl_per_token": ratio_of_sums([one["kl_per_token"] * n for one, n in zip(stats, tokens)], tokens)[0],
        "cut_short": sum(record["finish_reason"] == "length" for record in records),
        **error_summary([Surprise(*record["surprise"]) for record in records]),
    }
