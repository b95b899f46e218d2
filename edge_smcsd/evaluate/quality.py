"""Run a task in several modes, saving each reply as it comes."""

import dataclasses
import hashlib
import json
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import files, load, machine
from ..api.llm import LLM
from ..api.reply import Reply, Surprise
from ..errors import InputError
from ..progress import Progress
from ..settings import DEFAULT_ERROR_BUDGET, Settings, Speculation, has_rules, pick
from ..smc.method import resolve
from ..system.waiting import SLICE_SECONDS
from .samples import apart
from .statistics import error_summary, paired_difference, ratio_of_sums
from .tasks import Problem, Task

VERSION = 1
DRAFT_ALONE = "draft"
APPROXIMATE = ("smc", "paper")
DEFAULT_MAX_TOKENS = 512
_RECORDED = {"correct", "stats", "surprise", "finish_reason"}
# The baselines stay baselines, and their saved replies stay valid, whatever smc is asked to do.
_SPECULATION_OF_BASELINES = {"plain": {"mode"}, "exact": {"mode", "particles", "draft_tokens"}}
Record = dict[str, Any]


class Arm(NamedTuple):
    """One way to answer every problem."""

    mode: str
    sample: int = 0  # it is added to the seed
    greedy: bool = False
    chooses: Literal["", "afterwards", "steering"] = ""
    particles: int | None = None  # among which it chooses; None leaves that to the product


class Turn(NamedTuple):
    """One problem in one arm."""

    number: int
    problem: Problem
    arm: Arm
    path: Path


class Records(NamedTuple):
    by_arm: dict[Arm, list[Record]]  # in the problems' order
    resumed: int  # that were saved already


class Timing(NamedTuple):
    seconds: float
    correct: bool


class _Running(NamedTuple):
    turn: Turn
    reply: Reply
    later: list[Turn]  # of the same problem


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _file_facts(path: Path | None) -> object:
    return [path.name, path.stat().st_size, path.stat().st_mtime_ns] if path else None


def _approximation() -> object:
    """An upgrade may change what the approximate modes sample, under the same settings."""
    package = Path(files.__file__).parent
    sources = [path for folder in ("smc", "planning", "proposers") for path in sorted(package.glob(f"{folder}/*.py"))]
    return [DEFAULT_ERROR_BUDGET, [path.read_bytes() for path in sources]]


class Evaluation:
    def __init__(self, task: Task, llm: LLM, load_options: dict[str, Any], settings: dict[str, Any]) -> None:
        self.task = task
        self._llm = llm
        self._load_options = load_options
        self._settings = {"max_tokens": DEFAULT_MAX_TOKENS, "seed": 0, **llm.defaults, **settings}
        self._draft: LLM | None = None
        self._closing = ExitStack()

    def _settings_for(self, arm: Arm) -> dict[str, Any]:
        settings = {**self._settings, "mode": "plain" if arm.mode == DRAFT_ALONE else arm.mode}
        speculation = set(Speculation.__annotations__)
        unused = speculation - _SPECULATION_OF_BASELINES.get(settings["mode"], speculation)
        settings = {name: value for name, value in settings.items() if name not in unused}
        settings["seed"] += arm.sample
        if arm.greedy:
            settings["temperature"] = 0.0
        if arm.chooses:
            settings["particles"] = arm.particles
        return settings

    def folder(self, arm: Arm) -> Path:
        """Everything that shapes a reply is in the name, so replies made under other settings are never mixed in."""
        info = self._llm.info
        settings = self._settings_for(arm)
        loaded = [_file_facts(info.target), _file_facts(info.draft), info.ctx, info.kv_type, info.kernels, info.threads]
        shaping = [info.gpu_layers, info.chat_template, info.system, settings.get("think"), settings.get("schema")]
        loaded += [[_file_facts(adapter.path), adapter.scale] for adapter in info.adapters]
        shaping.append(info.think)
        sampling = resolve(pick(Settings, settings))
        rests_on_source = arm.mode in APPROXIMATE or arm.chooses or has_rules(sampling)
        key = _digest([loaded, shaping, sampling, arm.chooses, _approximation() if rests_on_source else None])
        return files.cache_folder() / "evaluations" / f"{self.task.name}-{arm.mode}-{key}"

    def _file_name(self, number: int, problem: Problem) -> str:
        return f"{number}-{_digest([self.task.question, problem])}.json"

    def _start(self, turn: Turn, **options: Any) -> Reply:
        arm = turn.arm
        settings = self._settings_for(arm) | options
        # Each problem and mode has a seed of its own, so that modes are compared as independent samples.
        settings["seed"] = int(_digest([settings["seed"], turn.number, arm.mode]), 16)
        if arm.chooses:
            settings |= self.task.chooser(turn.problem).arguments(steered=arm.chooses == "steering")
        messages = [{"role": "user", "content": self.task.question.format(**turn.problem)}]
        if arm.mode == DRAFT_ALONE:
            return self._draft_alone().chat(messages, **settings)
        # Under load the planner drafts less, which would flatter an approximate mode, and a search has other waves.
        alone = arm.mode in APPROXIMATE or bool(arm.chooses)
        return apart(self._llm, alone).chat(messages, **{"logprobs": 0, **settings})

    def _draft_alone(self) -> LLM:
        """As a target, with the real target's template. It loads only if a reply of its own is missing."""
        if self._draft is None:
            info = self._llm.info
            options = dict(self._load_options)
            options.update(model=info.draft, draft="none", rpc=None, lora=None)
            options.update(chat_template=info.chat_template, system=info.system)
            self._draft = self._closing.enter_context(load(**options))
        return self._draft

    def _replies(self, problems: deque[list[Turn]]) -> Generator[_Running, None, None]:
        """As they end. A problem's arms run one after another, so the later ones find its prompt cached."""
        most = self._load_options.get("parallel") or 1
        running: dict[Future[str], _Running] = {}
        with ThreadPoolExecutor(most) as waiters:
            try:
                while problems or running:
                    while problems and len(running) < most:
                        turn, *later = problems.popleft()
                        reply = self._start(turn)
                        running[waiters.submit(str, reply)] = _Running(turn, reply, later)  # its text, once it ends
                    for waiter in wait(running, SLICE_SECONDS, FIRST_COMPLETED).done:
                        ended = running.pop(waiter)
                        yield ended
                        if ended.later:
                            problems.appendleft(ended.later)
            finally:
                for unfinished in running.values():
                    unfinished.reply.cancel()

    def _record(self, problem: Problem, reply: Reply) -> Record:
        return {
            "text": reply.text,
            "finish_reason": reply.finish_reason,
            "stats": dataclasses.asdict(reply.stats),
            "surprise": list(self._llm.surprise(reply)),
            "correct": self.task.correct(problem, reply.text),
        }

    def records(self, problems: Sequence[Problem], arms: Sequence[Arm], progress: Progress) -> Records:
        """Only the replies that are not saved yet are made."""
        folders = {arm: self.folder(arm) for arm in arms}
        saved: dict[tuple[int, Arm], Record] = {}
        missing: deque[list[Turn]] = deque()
        for number, problem in enumerate(problems):
            turns = []
            for arm, folder in folders.items():
                path = folder / self._file_name(number, problem)
                record = files.read_versioned(path, VERSION)
                if record and record.keys() >= _RECORDED:
                    saved[number, arm] = record
                else:
                    turns.append(Turn(number=number, problem=problem, arm=arm, path=path))
            if turns:
                missing.append(turns)

        resumed = len(saved)
        total = len(problems) * len(arms)
        progress(resumed, total)
        with self._closing, closing(self._replies(missing)) as replies:
            for turn, reply, _ in replies:
                record = self._record(turn.problem, reply)
                files.write_versioned(turn.path, VERSION, record)
                saved[turn.number, turn.arm] = record
                progress(len(saved), total)
        return Records({arm: [saved[number, arm] for number in range(len(problems))] for arm in arms}, resumed)

    def timed(self, number: int, problem: Problem, arm: Arm) -> Timing:
        """One reply by itself, with its prompt and its checks. It is saved for this kind of processor."""
        path = self.folder(arm) / f"timed-{_digest(machine.cpu_name())}" / self._file_name(number, problem)
        record = files.read_versioned(path, VERSION)
        if not record or not record.keys() >= set(Timing._fields):
            started = time.perf_counter()
            text = self._start(Turn(number, problem, arm, path), cache=False, logprobs=None).text
            record = {"seconds": time.perf_counter() - started, "correct": self.task.correct(problem, text)}
            files.write_versioned(path, VERSION, record)
        return Timing(seconds=record["seconds"], correct=record["correct"])

    def run(self, problems: Sequence[Problem], modes: Sequence[str], progress: Progress) -> dict[str, Any]:
        if DRAFT_ALONE in modes and (self._llm.info.head or not self._llm.info.draft):
            raise InputError("mode draft needs a draft model; give one with --draft")
        arms = [Arm(mode) for mode in modes]
        records, resumed = self.records(problems, arms, progress)
        baseline = records[arms[0]]
        summaries = {arm.mode: {**summarise(records[arm], baseline), "saved_in": str(self.folder(arm))} for arm in arms}
        return {"task": self.task.name, "model": self._llm.info.name, "resumed": resumed, "modes": summaries}


def summarise(records: Sequence[Record], baseline: Sequence[Record]) -> dict[str, Any]:
    correct = [record["correct"] for record in records]
    paired = paired_difference([record["correct"] for record in baseline], correct)
    stats = [record["stats"] for record in records]
    tokens = [one["completion_tokens"] for one in stats]
    seconds = [one["decode_seconds"] for one in stats]
    errors = [one["kl_per_token"] * one["completion_tokens"] for one in stats]
    is_baseline = records is baseline
    return {
        "total": len(records),
        "correct": sum(correct),
        "accuracy": sum(correct) / len(records),
        "difference": None if is_baseline else paired.difference,
        "interval": None if is_baseline else [paired.lowest, paired.highest],
        "tokens_per_second": ratio_of_sums(tokens, seconds).value,
        "kl_per_token": ratio_of_sums(errors, tokens).value,
        "cut_short": sum(record["finish_reason"] == "length" for record in records),
        **error_summary([Surprise(*record["surprise"]) for record in records]),
    }
