"""The evaluation sets: where they come from, what the model is asked, and how a reply is scored."""

import gzip
import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..errors import InputError, ModelError
from ..text.checks.votes import final_number
from . import examples, execution, ifeval

Problem = Mapping[str, Any]
EXAMPLE_SECONDS = 2
_GZIP_MAGIC = b"\x1f\x8b"


def _solves_sum(problem: Problem, reply: str) -> bool:
    expected = final_number(problem["answer"])
    if expected is None:
        raise ValueError("its answer holds no number")
    return final_number(reply) == expected


def _passes(tests: str, problem: Problem, reply: str, seconds: int = execution.SECONDS) -> bool:
    name = problem["entry_point"]
    blocks = re.findall(r"```[^\n]*\n(.*?)(?:```|\Z)", reply, re.S) or [reply]
    code = next((block for block in blocks if f"def {name}" in block), blocks[0])
    # The problem's own text comes first, for its imports and helpers; a bare body continues its last function.
    return bool(reply.strip()) and execution.runs_to_the_end(f"{problem['prompt']}\n{code}\n\n{tests}\n", seconds)


def _passes_hidden_tests(problem: Problem, reply: str) -> bool:
    return _passes(f"{problem['test']}\n\ncheck({problem['entry_point']})", problem, reply)


class Chooser(NamedTuple):
    """What a user could choose among a problem's candidates by."""

    vote: str | None = None
    complete: Callable[[str], bool] | None = None
    prefix: Callable[[str], bool] | None = None

    def arguments(self, steered: bool) -> dict[str, Any]:
        """For `LLM.chat`."""
        return {"vote": self.vote, "check": self if steered and self.prefix else self.complete}


def _by_examples(problem: Problem) -> Chooser:
    tests = examples.tests_of(problem["prompt"], problem["entry_point"])
    return Chooser(complete=partial(_passes, tests, problem, seconds=EXAMPLE_SECONDS))


def _by_instructions(problem: Problem) -> Chooser:
    can_break = any(ifeval.prefix_checks(problem))
    prefix = partial(ifeval.may_yet_follow, problem) if can_break else None
    return Chooser(complete=partial(ifeval.follows, problem), prefix=prefix)


@dataclass(frozen=True)
class Task:
    name: str
    fields: dict[str, type]
    question: str  # with the problem's fields in braces
    correct: Callable[[Problem, str], bool]
    chooser: Callable[[Problem], Chooser]
    source: str  # on GitHub
    sha256: str

    def problems(self, path: Path | None) -> list[dict[str, Any]]:
        path = path or self._downloaded()
        problems = files.read_json_lines(path)
        for number, problem in enumerate(problems, 1):
            if missing := [name for name, kind in self.fields.items() if not isinstance(problem.get(name), kind)]:
                raise InputError(f"{path}, problem {number}: {self.name} needs the field {missing[0]!r}")
            try:
                self.correct(problem, "")
            except (LookupError, ValueError, TypeError, AttributeError) as error:
                raise InputError(f"{path}, problem {number} cannot be scored: {error!r}") from None
        return problems

    def _downloaded(self) -> Path:
        from huggingface_hub.utils import http_backoff

        path = files.cache_folder() / "data" / f"{self.name}.jsonl"
        if not path.exists():
            try:
                data = http_backoff("GET", self.source, timeout=60).raise_for_status().content
                if data.startswith(_GZIP_MAGIC):
                    data = gzip.decompress(data)
            except Exception as error:  # the client's error classes change with its HTTP library
                problem = f"cannot download {self.source} ({type(error).__name__})"
                raise ModelError(f"{problem}; give a copy with --data") from None
            if hashlib.sha256(data).hexdigest() != self.sha256:
                raise ModelError(f"{self.source} is not the expected file; give a copy with --data")
            with files.replacing(path) as unfinished:
                unfinished.write_bytes(data)
        return path


_GITHUB = "https://raw.githubusercontent.com"
TASKS = {
    task.name: task
    for task in (
        Task(
            name="gsm8k",
            fields={"question": str, "answer": str},
            question='{question}\nThink step by step, and end with "The answer is" and the number.',
            correct=_solves_sum,
            chooser=lambda _: Chooser(vote="number"),
            source=f"{_GITHUB}/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/test.jsonl",
            sha256="3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
        ),
        Task(
            name="humaneval",
            fields={"prompt": str, "entry_point": str, "test": str},
            question="Complete this Python function. "
            "Reply with the whole function in one code block, without the docstring.\n\n"
            "```python\n{prompt}```",
            correct=_passes_hidden_tests,
            chooser=_by_examples,
            source=f"{_GITHUB}/openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d/data/HumanEval.jsonl.gz",
            sha256="1d49078ba3e2b196b9344535bef34a43021f038fad9561d6ee7c53450609a6a2",
        ),
        Task(
            name="ifeval",
            fields={"prompt": str, "instruction_id_list": list, "kwargs": list},
            question="{prompt}",
            correct=ifeval.follows,
            chooser=_by_instructions,
            source=f"{_GITHUB}/lightblue-tech/M-IFEval/b912f62084bb3952c3a25a9ab73dc1d7b4b4911c/data/input_data.jsonl",
            sha256="67ffeee0fcb87c317c5b08a2de85557b4a7e96ada6178aa645b4954fe4b53d49",
        ),
    )
}
