"""`bench`."""

import shlex
from pathlib import Path
from typing import Any

import click

from ...errors import InputError
from ...files import size_text
from .. import options
from ..output import print_json, print_table, with_error


def _print_race(report: dict[str, Any]) -> None:
    modes = report["modes"]
    print_table(
        ["Mode", "Tokens/s", f"× {report['baseline']}", "Range", "× peer", "First token", "Request"],
        (
            [
                name,
                f"{row['tokens_per_second']:.1f}",
                with_error(row.get("ratio"), row.get("ratio_se"), ".2f"),
                f"{row['ratio_lowest']:.2f}–{row['ratio_highest']:.2f}" if "ratio" in row else "",
                with_error(row.get("against_peer"), None, ".2f"),
                f"{row['first_token_seconds']:.2f} s",
                f"{row['request_seconds']:.2f} s",
            ]
            for name, row in modes.items()
        ),
    )
    if "prompt_tokens_per_second" in modes[report["baseline"]]:
        print()
        print_table(
            ["Mode", "Reading the context: tokens/s", "× peer"],
            (
                [
                    name,
                    f"{row['prompt_tokens_per_second']:.1f}",
                    with_error(row.get("prompt_against_peer"), None, ".2f"),
                ]
                for name, row in modes.items()
            ),
        )
    print()
    print_table(
        ["Mode", "Tokens, rows a round", "Particles", "Target, draft, other", "KL", "Excess surprise", "Tail rate"],
        (
            [
                name,
                f"{row['tokens_per_round']:.2f}, {row['rows_per_round']:.1f}",
                f"{row['particles']:.1f}",
                "{target:.0%}, {draft:.0%}, {other:.1%}".format(**row["time_shares"]),
                f"{row['kl_per_token']:.3f}",
                with_error(row["excess_surprise"], row["excess_surprise_se"], "+.3f"),
                with_error(row["tail_rate"], row["tail_rate_se"], ".1%"),
            ]
            for name, row in modes.items()
            if "particles" in row
        ),
    )
    peak, expected = size_text(report["peak_memory"]), size_text(report["files_and_caches"])
    print(f"\nPeak memory {peak}; the files and KV caches are {expected}.")


def _print_crowds(report: dict[str, Any]) -> None:
    print_table(
        ["Clients", "Mode", "Tokens/s in all", "× peer", "First token: median, 95%", "Gaps: median, 95%"],
        (
            [
                count,
                name,
                f"{row['tokens_per_second']:.1f}",
                with_error(row.get("against_peer"), None, ".2f"),
                f"{row['first_token_p50']:.2f}, {row['first_token_p95']:.2f} s",
                f"{1e3 * row['gap_p50']:.0f}, {1e3 * row['gap_p95']:.0f} ms",
            ]
            for count, rows in report["clients"].items()
            for name, row in rows.items()
        ),
        left=2,
    )


def _lengths(_: click.Context, __: click.Parameter, text: str | None) -> list[int]:
    return sorted({click.IntRange(1)(part.strip()) for part in text.split(",")}) if text is not None else []


@click.command()
@click.option("--data", type=click.Path(path_type=Path), help="Prompts as JSON Lines. [default: our own mix]")
@click.option("--limit", type=click.IntRange(1), default=12, show_default=True, help="The most prompts to run.")
@click.option(
    "--modes",
    help="As in smc@0.01,smc/4,smc:off: @ sets a budget, / the particles, and :off uses llama.cpp's kernels. "
    "[default: plain,exact,smc]",
)
@click.option("--cached", is_flag=True, help="Time each prompt's second sending, on a warm cache.")
@click.option("--schema", metavar="FILE|JSON", help="Hold our replies to a JSON Schema.")
@click.option("--clients", type=click.IntRange(1, 64), help="Measure 1, 2, 4 ... up to this many clients at once.")
@click.option(
    "--contexts",
    metavar="N,...",
    callback=_lengths,
    help="Measure after a system prompt that fills each of these many tokens. With --clients, only that many run.",
)
@click.option(
    "--peer",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    help="A llama-server to race.",
)
@click.option("--peer-draft", metavar="FLAGS", help="Its draft flags, or 'none'. [default: the best of a sweep]")
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the results into a PNG, SVG or PDF."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.model_options
def bench(
    data: Path | None,
    limit: int,
    modes: str | None,
    cached: bool,
    schema: str | None,
    clients: int | None,
    contexts: list[int],
    peer: Path | None,
    peer_draft: str | None,
    plot: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure speed and error side by side, with the modes interleaved."""
    loading, settings = options.split(given)
    from ...evaluate import plot as plotting
    from ...evaluate import speed
    from ...evaluate.benchmark import Benchmark

    if plot and (plot.suffix not in plotting.FORMATS or clients):
        raise InputError(f"--plot takes a file that ends in {', '.join(plotting.FORMATS)}, and does not draw --clients")
    if plot:
        options.require("matplotlib", "--plot")
    if schema:
        settings["schema"] = options.read_schema(schema)
    usual = f"plain,{settings['mode']}" if "mode" in settings else "plain,smc" if clients else "plain,exact,smc"
    entries = [entry.strip() for entry in (modes or usual).split(",")]
    prompts = speed.read_prompts(data, limit) if data else speed.own_prompts()[:limit]
    drafting = [] if peer_draft == "none" else shlex.split(peer_draft or "") or None
    report = Benchmark(loading, settings, entries, prompts, cached, peer, drafting).run(clients, contexts)
    if as_json:
        print_json(report)
    else:
        print("{model} on {cpu}, {threads} threads; kernels: {kernels}; {prompts} prompts\n".format(**report))
        for i, (length, results) in enumerate(report.get("contexts", {0: report}).items()):
            if length:
                print("\n" * bool(i) + f"At {length:,} tokens of context\n")
            (_print_crowds if clients else _print_race)(results)
        if report["peer_draft"]:
            print(f"The peer's draft flags: {report['peer_draft']}")
    if plot:
        plotting.plot(report, plot)
