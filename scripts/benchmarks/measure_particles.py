"""Speed against error by the number of particles: measured on this device, and projected for one with nearly free rows.

A projection is planned for the other device and really run on this one. Its time is that device's cost for the batches
that ran, plus the time that our own code took here.
"""

import dataclasses
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure

from edge_smcsd import LLM, load, machine
from edge_smcsd.api.loading import load_with
from edge_smcsd.evaluate import speed
from edge_smcsd.evaluate.samples import Request, Sample, asking, ours
from edge_smcsd.files import replacing
from edge_smcsd.planning.costs import Costs, Profile
from edge_smcsd.progress import progress_bar
from edge_smcsd.settings import DEFAULT_MODEL

# The projected device's seconds.
BATCH = 25e-3
ROW = 2e-5
DRAFT_STEP = 2.5e-3
SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128)
FREE_ROWS = Profile(
    target=Costs(rows=SIZES, seconds=tuple(BATCH + ROW * rows for rows in SIZES)),
    draft=Costs(rows=(1, 2), seconds=(DRAFT_STEP, DRAFT_STEP)),
)
CONTENDERS: dict[str, dict[str, Any]] = {
    "plain": {"mode": "plain"},
    "planned": {},
    **{str(count): {"particles": count} for count in (1, 2, 4, 8, 16, 32)},
}


def projected(sample: Sample) -> Sample:
    assert sample.reply
    stats = sample.reply.stats
    own = stats.decode_seconds - stats.target_seconds - stats.draft_seconds
    models = BATCH * stats.rounds + ROW * stats.target_rows + DRAFT_STEP * stats.draft_steps
    return dataclasses.replace(sample, decode_seconds=own + models)


def measure(llm: LLM, prompts: list[str], max_tokens: int, project: bool) -> dict[str, dict[str, Any]]:
    field = {name: ours(llm, {"max_tokens": max_tokens, **given}) for name, given in CONTENDERS.items()}
    with progress_bar("Timing") as progress:
        samples = speed.race(field, [Request(asking(text), seed) for seed, text in enumerate(prompts)], progress)
    if project:
        samples = {name: list(map(projected, timed)) for name, timed in samples.items()}
    return {name: speed.summarise(timed, samples["plain"], llm) for name, timed in samples.items() if name != "plain"}


def draw(results: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, 2, sharex=True, sharey=True), results.items()):
        for name, row in rows.items():
            errors = {"xerr": row["excess_surprise_se"], "yerr": row["ratio_se"]}
            style = "k*" if name == "planned" else "o"
            label = f"planned: {row['particles']:.1f}" if name == "planned" else name
            axes.errorbar(row["excess_surprise"], row["ratio"], fmt=style, label=label, elinewidth=0.7, **errors)
        axes.set(xlabel="Excess surprise (nats a token, ± standard error)", ylabel="Speed, × plain", title=title)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", title="Particles")
    with replacing(path) as unfinished:
        figure.savefig(unfinished, format=path.suffix[1:], dpi=110)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("plot", type=click.Path(path_type=Path))
@click.option("-m", "--model", default=DEFAULT_MODEL)
@click.option("--limit", default=11)
@click.option("--max-tokens", default=96)
def main(data: Path, plot: Path, model: str, limit: int, max_tokens: int) -> None:
    prompts = speed.read_prompts(data, limit)
    results = {}
    with load(model) as llm:
        results[f"Measured: {machine.cpu_name()}"] = measure(llm, prompts, max_tokens, project=False)
    with load_with(model, None, {}, profile=FREE_ROWS) as llm:
        results["Projected: rows nearly free"] = measure(llm, prompts, max_tokens, project=True)
    for title, rows in results.items():
        print(title)
        for name, row in rows.items():
            print(
                "{:>8}: {ratio:.2f} ± {ratio_se:.2f} × plain; {particles:.1f} particles, {tokens_per_round:.2f} tokens "
                "and {rows_per_round:.1f} rows a round; KL {kl_per_token:.3f}, excess surprise "
                "{excess_surprise:+.3f} ± {excess_surprise_se:.3f}".format(name, **row)
            )
    draw(results, plot)


if __name__ == "__main__":
    main()
