"""`eval`."""

from pathlib import Path
from typing import Any

import click

from ...errors import InputError
from ...settings import MODES
from .. import options
from ..grouping import GroupedCommand
from ..output import note, print_json, print_table, with_error


def _modes(text: str) -> list[str]:
    modes = list(dict.fromkeys(mode.strip() for mode in text.split(",")))
    for mode in modes:
        if mode not in (*MODES, "draft"):
            raise InputError(f"each of --modes must be one of {', '.join(MODES)}, draft, not {mode!r:.40}")
    return modes


def _cells(row: dict[str, Any]) -> list[str]:
    difference = ""
    if row["interval"]:
        lowest, highest = row["interval"]
        difference = f"{row['difference']:+.1%} ({lowest:+.1%} to {highest:+.1%})"
    return [
        f"{row['correct']}/{row['total']}",
        f"{row['accuracy']:.1%}",
        difference,
        f"{row['tokens_per_second']:.1f}",
        with_error(row["excess_surprise"], row["excess_surprise_se"], "+.3f"),
    ]


@click.command("eval", cls=GroupedCommand)
@click.argument("task", type=click.Choice(["gsm8k", "humaneval", "ifeval"]))
@click.option("--data", type=click.Path(path_type=Path), help="The problems, as JSON Lines. [default: downloaded once]")
@click.option("--limit", type=click.IntRange(1), help="Only the first N problems.")
@click.option(
    "--modes", help="Any of smc, exact, paper, plain and draft; the first is the baseline. [default: exact,smc]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.model_options
def evaluate(task: str, data: Path | None, limit: int | None, modes: str | None, as_json: bool, **given: Any) -> None:
    """Measure answer quality, mode beside mode. Replies are saved, so an interrupted run resumes.

    They run one at a time unless --parallel is given, which ends sooner and lowers each reply's own speed.
    """
    loading, settings = options.split(given)
    chosen = _modes(modes or settings.get("mode") or "exact,smc")
    if task == "ifeval":
        options.require("langdetect", "eval ifeval")
    from ... import load
    from ...evaluate import execution
    from ...evaluate.quality import Evaluation
    from ...evaluate.tasks import TASKS
    from ...progress import progress_bar

    problems = TASKS[task].problems(data)[:limit]
    if task == "humaneval":
        note(
            "HumanEval runs code that the model writes: in a child process, in a temporary folder, for at most "
            f"{execution.SECONDS} s and {execution.MEMORY_BYTES >> 30} GB. That is no sandbox; Ctrl-C stops."
        )
    loading = {"disk_cache": 0, **loading}
    with load(**loading) as llm, progress_bar(task) as progress:
        report = Evaluation(TASKS[task], llm, loading, settings).run(problems, chosen, progress)
    if as_json:
        print_json(report)
        return
    headings = ["Mode", "Correct", "Accuracy", f"Against {chosen[0]} (95%)", "Tokens/s", "Excess surprise"]
    print_table(headings, ([mode, *_cells(row)] for mode, row in report["modes"].items()))
