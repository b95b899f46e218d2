"""`bench`."""

from pathlib import Path
from typing import Any

import click

from ...errors import InputError
from ...system import shell
from .. import options
from ..grouping import GroupedCommand
from ..output import print_json
from .bench_tables import print_report


def _lengths(_: click.Context, __: click.Parameter, text: str | None) -> list[int]:
    if text is None:
        return []
    return sorted({click.IntRange(1)(part.strip()) for part in text.split(",")})


def _usual_modes(settings: dict[str, Any], clients: int | None) -> str:
    if "mode" in settings:
        return f"plain,{settings['mode']}"
    return "plain,smc" if clients else "plain,exact,smc"


def _peer_drafting(flags: str | None) -> list[str] | None:
    """None asks for a sweep."""
    if flags == "none":
        return []
    return shell.split(flags or "") or None


def _refuse_beside_simulate(options: dict[str, Any]) -> None:
    for flag, value in options.items():
        if value:
            raise InputError(f"--simulate times lone, free replies on a cold cache, so it takes no {flag}")


@click.command(cls=GroupedCommand)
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
    "--simulate",
    metavar="NAME|FILE",
    help="Charge another device's costs: rtx3090, m2-ultra, dgx-spark, orin-nano, or doctor --check --json's report.",
)
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the results into a PNG, SVG or PDF."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.model_options
def bench(
    *,
    data: Path | None,
    limit: int,
    modes: str | None,
    cached: bool,
    schema: str | None,
    clients: int | None,
    contexts: list[int],
    peer: Path | None,
    peer_draft: str | None,
    simulate: str | None,
    plot: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure speed and error side by side, with the modes interleaved."""
    loading, settings = options.split(given)
    from ...evaluate import plot as plotting
    from ...evaluate import speed
    from ...evaluate.benchmark import Benchmark
    from ...evaluate.simulation.devices import device_named

    if simulate is not None:
        crowding = {"--clients": clients, "--contexts": contexts, "--cached": cached, "--schema": schema}
        _refuse_beside_simulate(crowding | {"--peer": peer, "--peer-draft": peer_draft})
    if plot:
        if clients:
            raise InputError("--plot does not draw --clients")
        options.check_plot(plot)
    if schema:
        settings["schema"] = options.read_schema(schema)
    benchmark = Benchmark(
        loading=loading,
        settings=settings,
        entries=[entry.strip() for entry in (modes or _usual_modes(settings, clients)).split(",")],
        prompts=speed.read_prompts(data, limit) if data else speed.own_prompts()[:limit],
        cached=cached,
        peer_program=peer,
        peer_drafting=_peer_drafting(peer_draft),
    )
    report = benchmark.run(clients, contexts) if simulate is None else benchmark.simulate(device_named(simulate))
    if as_json:
        print_json(report)
    else:
        print_report(report)
    if plot:
        plotting.plot(report, plot)
