"""Reports as pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")
_WAYS = {"greedy": ("ks", "Greedy"), "afterwards": ("o-", "Independent samples"), "steering": ("^-", "Steered")}


def _is_ours(row: dict[str, Any]) -> bool:
    """Of a peer only the speed is known."""
    return "excess_surprise" in row


def _draw_contexts(report: dict[str, Any], decoding: "Axes", reading: "Axes") -> None:
    sweep = {length: race["modes"] for length, race in sorted(report["contexts"].items())}

    def draw(axes: "Axes", figure: str, title: str) -> None:
        for name, row in next(iter(sweep.values())).items():
            style = "o-" if _is_ours(row) else ".--"
            axes.plot(list(sweep), [modes[name][figure] for modes in sweep.values()], style, label=name)
        axes.set(xlabel="Tokens of context", ylabel="Tokens a second", title=title)

    draw(decoding, "tokens_per_second", "Decoding")
    draw(reading, "prompt_tokens_per_second", "Reading the prompt")


def _draw_race(report: dict[str, Any], speed: "Axes", cost: "Axes") -> None:
    for name, row in report.get("modes", {}).items():
        if _is_ours(row):
            speed.errorbar(
                row["excess_surprise"], row["tokens_per_second"], xerr=row["excess_surprise_se"], fmt="o", label=name
            )
        else:
            speed.axhline(
                row["tokens_per_second"], color="grey", linestyle="--" if "draft" in name else ":", label=name
            )
    title = "Speed against error"
    if "simulated" in report:
        title = f"Simulated speed against error: {report['simulated']['device']}".replace("$", r"\$")
        for (name, baseline), style in zip(report["free_host"].items(), (":", "--")):
            if baseline:
                speed.axhline(baseline["tokens_per_second"], color="grey", linestyle=style, label=f"{name}, free host")
    speed.set(xlabel="Excess surprise (nats a token, ± standard error)", ylabel="Tokens a second", title=title)
    for name, table in report["costs"].items():
        cost.plot(table["rows"], [1e3 * seconds for seconds in table["seconds"]], ".-", label=name)
    cost.set(xlabel="Rows in a batch", ylabel="Milliseconds", title="The target's cost against rows")
    cost.legend(fontsize="small", title="Partly assumed" if "simulated" in report else "Kernels")


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw = _draw_contexts if "contexts" in report else _draw_race
    draw(report, left, right)
    for axes in (left, right):
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    left.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    _save(figure, path)


def _draw_worth(ways: dict[str, Any], axes: "Axes") -> None:
    for kind, (style, label) in _WAYS.items():
        points = {name: row for name, row in ways.items() if row["kind"] == kind and row["times_greedy"]}
        times = [row["times_greedy"] for row in points.values()]
        percents = [100 * row["accuracy"] for row in points.values()]
        if points:
            axes.errorbar(
                times,
                percents,
                xerr=[row["times_greedy_se"] or 0 for row in points.values()],
                fmt=style,
                label=label,
                elinewidth=0.6,
            )
        for name, place in zip(points, zip(times, percents)):
            count = name.partition(",")[0]
            axes.annotate(count if count.isdigit() else "", place, xytext=(4, -12), textcoords="offset points")
    axes.set(xlabel="Seconds, in times greedy decoding's", ylabel="Solved, %", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def plot_worth(reports: Sequence[dict[str, Any]], path: Path) -> None:
    """Accuracy against time, with a panel for each set of problems in these reports of `eval --samples`."""
    from matplotlib.figure import Figure

    panels = [(report["task"], name, table) for report in reports for name, table in report["sets"].items()]
    figure = Figure(figsize=(3.6 * len(panels), 3.6), layout="constrained")
    for axes, (task, name, table) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels):
        _draw_worth(table["ways"], axes)
        axes.set_title(f"{task}, {table['problems']} problems" if name == "all" else f"{table['problems']} that {name}")
    _save(figure, path)


def _save(figure: "Figure", path: Path) -> None:
    with replacing(path) as unfinished:
        figure.savefig(unfinished, format=path.suffix[1:], dpi=110)
