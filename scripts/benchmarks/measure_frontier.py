"""Chart simulated speed against measured error, over budget, guard, particles, depth and lag.

The rounds and their errors are real. Their time is what `edge-smcsd bench --simulate` charges.
"""

import math
from pathlib import Path
from typing import Any

import click
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge_smcsd.api.loading import load_with
from edge_smcsd.evaluate import speed
from edge_smcsd.evaluate.samples import Request, asking, ours
from edge_smcsd.evaluate.simulation.devices import device_named
from edge_smcsd.evaluate.simulation.race import PLAIN, simulated_race
from edge_smcsd.evaluate.simulation.simulator import Simulator
from edge_smcsd.files import replacing
from edge_smcsd.settings import DEFAULT_ERROR_BUDGET, DEFAULT_MODEL

Results = dict[str, Any]
MARKERS = {"error_budget": "o", "guard": "s", "mode": "^"}  # by a point's first setting
POINTS: dict[str, dict[str, Any]] = {
    "exact": {"error_budget": 0},
    "default": {"error_budget": DEFAULT_ERROR_BUDGET},
    "default, 8 × 8": {"error_budget": DEFAULT_ERROR_BUDGET, "particles": 8, "draft_tokens": 8},
    "default, 8 × 8, lag 16": {"error_budget": DEFAULT_ERROR_BUDGET, "particles": 8, "draft_tokens": 8, "lag": 16},
    "budget 1": {"error_budget": 1},
    "guard 4": {"guard": 4},
    "guard 16": {"guard": 16},
    "guard 16, 8 × 8, lag 16": {"guard": 16, "particles": 8, "draft_tokens": 8, "lag": 16},
    "no guard, 1 × 16": {"guard": math.inf, "particles": 1, "draft_tokens": 16},
    "no guard, 8 × 8": {"guard": math.inf, "particles": 8, "draft_tokens": 8},
    "paper, 4 × 8": {"mode": "paper", "particles": 4, "draft_tokens": 8},
    "paper, 8 × 8": {"mode": "paper", "particles": 8, "draft_tokens": 8},
    "paper, 16 × 4": {"mode": "paper", "particles": 16, "draft_tokens": 4},
}


def measure(model: str, device: str, requests: list[Request], max_tokens: int) -> Results:
    simulator = Simulator(device_named(device))
    with load_with(model, None, {"disk_cache": 0}, device=simulator) as llm:
        settings = {PLAIN: {"mode": "plain"}, **POINTS}
        contenders = {name: ours(llm, {"max_tokens": max_tokens, **given}) for name, given in settings.items()}
        return simulated_race(llm, simulator, contenders, requests)


def report(device: str, results: Results) -> None:
    print(f"Simulated: {device}. Assumed: {'; '.join(results['simulated']['assumed'])}.")
    for name in POINTS:
        print(
            "{:>24}: {against_free_plain:.2f} ± {against_free_plain_se:.2f} × plain, {against_free_ordinary:.2f} × "
            "ordinary; {tokens_per_round:.1f} tokens and {rows_per_round:.0f} rows a round; KL {kl_per_token:.3f}, "
            "excess surprise {excess_surprise:+.3f} ± {excess_surprise_se:.3f}".format(name, **results["modes"][name]),
            flush=True,
        )


def draw(axes: Axes, device: str, results: Results) -> None:
    for name, settings in POINTS.items():
        row = results["modes"][name]
        errors = {"xerr": row["excess_surprise_se"], "yerr": row["against_free_plain_se"]}
        marker = MARKERS[next(iter(settings))]
        axes.errorbar(row["excess_surprise"], row["against_free_plain"], fmt=marker, label=name, lw=0.7, **errors)
    free = results["free_host"]
    ordinary = free["ordinary"]["tokens_per_second"] / free["plain"]["tokens_per_second"]
    axes.axhline(ordinary, color="grey", linestyle="--", label="ordinary speculation, free host")
    axes.set(xlabel="Excess surprise (nats a token, ± standard error)", title=f"Simulated: {device}")
    axes.grid(alpha=0.3)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("plot", type=click.Path(path_type=Path))
@click.option("-m", "--model", default=DEFAULT_MODEL, help="A pair with a draft model.")
@click.option("--simulate", "devices", multiple=True, default=["dgx-spark", "orin-nano"], show_default=True)
@click.option("--limit", default=11, type=click.IntRange(2))
@click.option("--max-tokens", default=64)
def main(data: Path, plot: Path, model: str, devices: list[str], limit: int, max_tokens: int) -> None:
    requests = [Request(asking(text), seed) for seed, text in enumerate(speed.read_prompts(data, limit))]
    figure = Figure(figsize=(3 + 4.5 * len(devices), 4.5), layout="constrained")
    (panels,) = figure.subplots(1, len(devices), sharex=True, sharey=True, squeeze=False)
    for axes, device in zip(panels, devices):
        results = measure(model, device, requests, max_tokens)
        if results["free_host"]["ordinary"] is None:
            raise click.UsageError("this needs a draft model, and no head")
        report(device, results)
        draw(axes, device, results)
    panels[0].set_ylabel("Simulated speed, × plain decoding with a free host")
    panels[-1].legend(fontsize="small", title="Particles × depth", loc="center left", bbox_to_anchor=(1, 0.5))
    with replacing(plot) as unfinished:
        figure.savefig(unfinished, format=plot.suffix[1:], dpi=100)


if __name__ == "__main__":
    main()
