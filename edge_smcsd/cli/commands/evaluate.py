"""`eval`."""

from pathlib import Path
from typing import Any

import click

from ...errors import InputError
from ...settings import MODES, has_rules
from .. import options
from ..grouping import GroupedCommand
from ..output import note, print_json, print_table, with_error

TIMED = 12  # problems


def _modes(text: str) -> list[str]:
    modes = list(dict.fromkeys(mode.strip() for mode in text.split(",")))
    for mode in modes:
        if mode not in (*MODES, "draft"):
            raise InputError(f"each of --modes must be one of {', '.join(MODES)}, draft, not {mode!r:.40}")
    return modes


def _difference(row: dict[str, Any]) -> str:
    if not row["interval"]:
        return ""
    lowest, highest = row["interval"]
    return f"{row['difference']:+.1%} ({lowest:+.1%} to {highest:+.1%})"


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        f"{row['correct']}/{row['total']}",
        f"{row['accuracy']:.1%}",
        _difference(row),
        f"{row['tokens_per_second']:.1f}",
        with_error(row["excess_surprise"], row["excess_surprise_se"], "+.3f"),
    ]


def _print_modes(report: dict[str, Any]) -> None:
    baseline = next(iter(report["modes"]))
    headings = ["Mode", "Correct", "Accuracy", f"Against {baseline} (95%)", "Tokens/s", "Excess surprise"]
    print_table(headings, ([mode, *_cells(row)] for mode, row in report["modes"].items()))


def _worth_cells(row: dict[str, Any]) -> list[str]:
    return [
        f"{row['accuracy']:.1%}",
        "" if row["kind"] == "greedy" else _difference(row),
        with_error(row["times_greedy"], row["times_greedy_se"], ".2f"),
        f"{row['cut_short']:.0%}",
        with_error(row["excess_surprise"], row["excess_surprise_se"], "+.3f"),
    ]


def _print_worth(report: dict[str, Any]) -> None:
    for name, table in report["sets"].items():
        which = "" if name == "all" else f" that {name}"
        print(f"{table['problems']} problems{which}, of which {table['timed']} were timed:")
        headings = ["Way", "Accuracy", "Against greedy (95%)", "Times its seconds", "Cut", "Excess surprise"]
        print_table(headings, ([way, *_worth_cells(row)] for way, row in table["ways"].items()))
        for way, row in table["ways"].items():
            if rival := row.get("against_afterwards"):
                print(f'"{way}" against "{rival["way"]}": {_difference(rival)}')
    if compared := report["smc_against_exact"]:
        counts = "; ".join(f"{mode} solved {row['correct']} of {row['total']}" for mode, row in report["modes"].items())
        print(f"Of the samples, {counts}. smc against exact: {_difference(compared)}")


def _check_samples(samples: int | None, modes: list[str], settings: dict[str, Any], given: dict[str, Any]) -> None:
    """`given` are the command's own options that bear on it, by their flags."""
    if samples is None:
        for flag in ("--timed", "--plot"):
            if given[flag] is not None:
                raise InputError(f"{flag} needs --samples")
        return
    if set(modes) - {"smc"} != {"exact"}:
        raise InputError("--samples draws in --modes exact,smc or, which ends sooner, in --modes exact")
    if samples % len(modes):
        raise InputError("--samples must be even, since half are drawn in exact and half in smc")
    if "particles" in settings or has_rules(settings):
        raise InputError("--samples sets the particles and what chooses among them; give neither")
    if plot := given["--plot"]:
        options.check_plot(plot)


@click.command("eval", cls=GroupedCommand)
@click.argument("task", type=click.Choice(["gsm8k", "humaneval", "ifeval"]))
@click.option("--data", type=click.Path(path_type=Path), help="The problems, as JSON Lines. [default: downloaded once]")
@click.option("--limit", type=click.IntRange(1), help="Only the first N problems.")
@click.option(
    "--modes", help="Any of smc, exact, paper, plain and draft; the first is the baseline. [default: exact,smc]"
)
@click.option(
    "--samples",
    type=click.IntRange(2, 64),
    help="Measure what choosing among up to so many gains over greedy decoding.",
)
@click.option("--timed", type=click.IntRange(0), help=f"With --samples, time so many problems. [default: {TIMED}]")
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="With --samples, draw accuracy against time."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.model_options
def evaluate(
    *,
    task: str,
    data: Path | None,
    limit: int | None,
    modes: str | None,
    samples: int | None,
    timed: int | None,
    plot: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure answer quality, mode beside mode. Replies are saved, so an interrupted run resumes.

    They run one at a time unless --parallel is given, which ends sooner and lowers each reply's own speed.
    """
    loading, settings = options.split(given)
    chosen = _modes(modes or settings.get("mode") or "exact,smc")
    _check_samples(samples, chosen, settings, {"--timed": timed, "--plot": plot})
    if task == "ifeval":
        options.require("langdetect", "eval ifeval")
    from ... import load
    from ...evaluate import execution
    from ...evaluate.plot import plot_worth
    from ...evaluate.quality import Evaluation
    from ...evaluate.tasks import TASKS
    from ...evaluate.worth import Worth
    from ...progress import progress_bar

    problems = TASKS[task].problems(data)[:limit]
    if task == "humaneval":
        note(
            "HumanEval runs code that the model writes: in a child process, in a temporary folder, for at most "
            f"{execution.SECONDS} s and {execution.MEMORY_BYTES >> 30} GB. That is no sandbox; Ctrl-C stops."
        )
    loading = {"disk_cache": 0, **loading}
    with load(**loading) as llm, progress_bar(task) as progress:
        evaluation = Evaluation(TASKS[task], llm, loading, settings)
        if samples:
            worth = Worth(evaluation, problems, samples, chosen, progress)
            report = worth.report(TIMED if timed is None else timed, progress)
        else:
            report = evaluation.run(problems, chosen, progress)
    if as_json:
        print_json(report)
    elif samples:
        _print_worth(report)
    else:
        _print_modes(report)
    if plot:
        plot_worth([report], plot)
