"""Run a task in several modes, saving each reply as it comes."""

import dataclasses
import hashlib
import json
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from .. import files, load
from ..api.llm import LLM
from ..api.reply import Reply, Surprise
from ..errors import InputError
from ..settings import DEFAULT_ERROR_BUDGET, Settings, Speculation, pick
from ..smc.method import resolve
from .samples import apart
from .statistics import error_summary, paired_difference, ratio_of_sums
from .tasks import Problem, Task

VERSION = 1
DRAFT_ALONE = "draft"
APPROXIMATE = ("smc", "paper")
DEFAULT_MAX_TOKENS = 512


class Turn(NamedTuple):
    """One problem in one mode."""

    number: int
    problem: Problem
    mode: str
    path: Path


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
        self._closing = ExitStack()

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
        key = _digest([loaded, shaping, sampling, _approximation() if mode in APPROXIMATE else None])
        return files.cache_folder() / "evaluations" / f"{self._task.name}-{mode}-{key}"

    def _start(self, turn: Turn) -> Reply:
        settings = self._settings_for(turn.mode)
        # Each problem and mode has a seed of its own, so that modes are compared as independent samples.
        settings["seed"] = int(_digest([settings["seed"], turn.number, turn.mode]), 16)
        messages = [{"role": "user", "content": self._task.question.format(**turn.problem)}]
        if turn.mode == DRAFT_ALONE:
            info, options = self._llm.info, self._load_options.copy()
            options.update(
                model=info.draft, draft="none", rpc=None, chat_template=info.chat_template, system=info.system
            )
            self._draft = self._draft or self._closing.enter_context(load(**options))
            return self._draft.chat(messages, **settings)
        # Under load the planner drafts less, which would flatter an approximate mode.
        return apart(self._llm, alone=turn.mode in APPROXIMATE).chat(messages, logprobs=0, **settings)

    def _replies(self, problems: deque[list[Turn]]) -> Generator[tuple[Turn, Reply], None, None]:
        """As they end. A problem's modes run one after another, so the later ones find its prompt cached."""
        most, running = self._load_options.get("parallel") or 1, dict[Future[str], tuple[list[Turn], Reply]]()
        with ThreadPoolExecutor(most) as waiters:
            try:
                while problems or running:
                    while problems and len(running) < most:
                        turns = problems.popleft()
                        reply = self._start(turns[0])
                        running[waiters.submit(getattr, reply, "text")] = turns, reply
                    for ended in wait(running, return_when=FIRST_COMPLETED).done:
                        (turn, *later), reply = running.pop(ended)
                        yield turn, reply
                        if later:
                            problems.appendleft(later)
            finally:
                for _, reply in running.values():
                    reply.cancel()

    def _record(self, problem: Problem, reply: Reply) -> dict[str, Any]:
        record = {"text": reply.text, "finish_reason": reply.finish_reason, "stats": dataclasses.asdict(reply.stats)}
        return record | {
            "surprise": list(self._llm.surprise(reply)),
            "correct": self._task.correct(problem, reply.text),
        }

    def run(
        self, problems: Sequence[Problem], modes: Sequence[str], progress: Callable[[int, int], None]
    ) -> dict[str, Any]:
        if DRAFT_ALONE in modes and (self._llm.info.head or not self._llm.info.draft):
            raise InputError("mode draft needs a draft model; give one with --draft")
        folders = {mode: self._folder(mode) for mode in modes}
        saved, missing = dict[tuple[int, str], dict[str, Any]](), deque[list[Turn]]()
        for number, problem in enumerate(problems):
            name, turns = f"{number}-{_digest([self._task.question, problem])}.json", []
            for mode, folder in folders.items():
                record = files.read_versioned(folder / name, VERSION)
                if record and {"correct", "stats", "surprise", "finish_reason"} <= record.keys():
                    saved[number, mode] = record
                else:
                    turns.append(Turn(number, problem, mode, folder / name))
            if turns:
                missing.append(turns)
        resumed, total = len(saved), len(problems) * len(modes)
        progress(resumed, total)
        with self._closing, closing(self._replies(missing)) as replies:
            for turn, reply in replies:
                saved[turn.number, turn.mode] = record = self._record(turn.problem, reply)
                files.write_versioned(turn.path, VERSION, record)
                progress(len(saved), total)
        records = {mode: [saved[number, mode] for number in range(len(problems))] for mode in modes}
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
