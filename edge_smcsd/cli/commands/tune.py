"""`tune`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import click

from .. import options
from ..grouping import GroupedCommand
from ..output import print_json, print_table

if TYPE_CHECKING:
    from ...api.llm import LLM
    from ...planning.costs import Profile

TEXTS = {"chat": 0.68, "maths": 0.78, "code": 0.88}  # typical shares of drafted tokens that are accepted
CONTEXTS = (200, 1000, 4000)
MOST_CANDIDATES = 6


def _plans(llm: "LLM") -> list[dict[str, Any]]:
    """What the planner would choose for each kind of text, and the gain that it expects."""
    contexts = [context for context in CONTEXTS if context < llm.info.ctx] or [llm.info.ctx // 2]
    plans = []
    for context in contexts:
        for text, acceptance in TEXTS.items():
            preview = llm.pair.preview(context, acceptance)
            shape = preview.shape._asdict()
            particles = shape.pop("branches")  # as the flag that sets them is called
            plans.append({"text": text, "context": context, "particles": particles, **shape, "gain": preview.gain})
    return plans


def _compare_drafts(loading: dict[str, Any], target: Any) -> dict[str, float]:
    from ... import load
    from ...evaluate.samples import asking
    from ...evaluate.speed import own_prompts
    from ...llama.gguf.header import read_header
    from ...models.drafts import candidates

    speeds = {}
    drafts = {found.name: found.path for found in candidates(read_header(target))[:MOST_CANDIDATES]}
    for name, path in {**drafts, "none": "none"}.items():
        loading = {**loading, "draft": path}
        with load(**loading) as llm:
            stats = [llm.chat(asking(text), max_tokens=96, seed=0).stats for text in own_prompts()[:4]]
        speeds[name] = sum(one.completion_tokens for one in stats) / sum(one.decode_seconds for one in stats)
    return dict(sorted(speeds.items(), key=lambda item: -item[1]))


def _bounds(llm: "LLM") -> dict[str, Any] | None:
    """The machine's limits, and by them the least seconds for each entry of the tables. It takes our CPU kernels."""
    from ...llama.kernels.limits import measure_limits

    models = llm.pair.models
    plugin = models[0].kernels.plugin
    if plugin is None or models[0].placement.offloaded:
        return None
    limits = measure_limits(plugin, llm.info.threads)
    bounds: dict[str, Any] = {"bytes_per_second": limits.bytes, "multiply_adds_per_second": limits.multiply_adds}
    for name, model, costs in zip(("target", "draft"), models, (llm.profile.target, llm.profile.draft)):
        if costs and not (name == "draft" and llm.info.head):
            bounds[name] = limits.least_seconds(model.header, costs.rows)
    return bounds


def _print_costs(profile: "Profile", bounds: dict[str, Any] | None) -> None:
    rows = []
    for name, costs in {"target": profile.target, "draft": profile.draft}.items():
        if costs:
            batches = [f"{1e3 * seconds:.1f}" for seconds in costs.seconds]
            context = f"{1e6 * costs.fetch:.1f}, {1e6 * costs.attention:.1f}"
            rows.append([name, *batches, context, f"{1e3 * costs.rebuild:.2f}"])
            if least := (bounds or {}).get(name):
                rows.append(["  its bound", *(f"{1e3 * seconds:.1f}" for seconds in least)])
    print_table(["Rows", *map(str, profile.target.rows), "+ per 1,000 of context: once, a row", "+ a new graph"], rows)
    if bounds:
        reads = f"reads {bounds['bytes_per_second'] / 1e9:.1f} GB"
        multiplies = f"does {bounds['multiply_adds_per_second'] / 1e9:.0f} billion multiply-adds"
        print(f"In a second this machine {reads}, or {multiplies}. A bound is the longer of the two, for the weights.")
    target = profile.target
    if target.sliding_share:
        print(
            f"Past {target.sliding_window} tokens, a sliding window saves {target.sliding_share:.0%} of context's cost."
        )
    host = {name: 1e3 * seconds for name, seconds in dataclasses.asdict(profile.host).items()}
    own = "Our own code: {round:.2f} a round, {step:.2f} a draft step, {row:.2f} a row, {mask:.2f} a grammar's mask."
    print(own.format(**host))


def _print_plans(plans: list[dict[str, Any]]) -> None:
    rows = []
    for plan in plans:
        shape = [plan["particles"], plan["depth"] or "plain"]
        rows.append([plan["text"], plan["context"], *shape, f"{plan['tokens']:.1f}", f"{plan['gain']:.2f}×"])
    print_table(["Text", "Context", "Particles", "Depth", "Tokens a round", "Against plain"], rows)


@click.command(cls=GroupedCommand)
@click.option("--drafts", is_flag=True, help="Also time a few replies with each compatible draft on the disk.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.loading_options
def tune(drafts: bool, as_json: bool, **given: Any) -> None:
    """Measure this device again, and show the cost tables, their bounds and the plan."""
    loading, _ = options.split(given)
    from ... import load

    with load(**loading, remeasure=True) as llm:
        plans = _plans(llm)
        bounds = _bounds(llm)
    info = llm.info
    speeds = _compare_drafts(loading, info.target) if drafts else {}
    if as_json:
        tables = dataclasses.asdict(llm.profile)
        steady = tables.pop("static_shapes")  # its released name
        measured = {"steady": steady, **tables, "bounds": bounds}
        print_json({**measured, "kernels": info.kernels, "plans": plans, "drafts": speeds})
        return
    print(f"Milliseconds a batch, by rows ({info.threads} threads; kernels: {info.kernels})")
    _print_costs(llm.profile, bounds)
    print("\nThe plan, as projected from these tables; each reply adapts it round by round")
    _print_plans(plans)
    if speeds:
        print()
        print_table(["--draft", "Tokens/s"], ([name, f"{speed:.1f}"] for name, speed in speeds.items()))
