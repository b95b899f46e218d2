"""A benchmark's report as a picture: speed against error, and cost against rows."""

from pathlib import Path
from typing import Any

from ..files import replacing

FORMATS = (".png", ".svg", ".pdf")


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    speed, cost = figure.subplots(1, 2)
    for name, row in report.get("modes", {}).items():
        if "excess_surprise" in row:
            speed.errorbar(
                row["excess_surprise"], row["tokens_per_second"], xerr=row["excess_surprise_se"], fmt="o", label=name
            )
        else:
            speed.axhline(
                row["tokens_per_second"], color="grey", linestyle="--" if "draft" in name else ":", label=name
            )
    speed.set(
        xlabel="Excess surprise (nats a token, ± standard error)", ylabel="Tokens a second", title="Speed against error"
    )
    for name, table in report["costs"].items():
        cost.plot(table["rows"], [1e3 * seconds for seconds in table["seconds"]], ".-", label=name)
    cost.set(xlabel="Rows in a batch", ylabel="Milliseconds", title="The target's cost against rows")
    for axes in (speed, cost):
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    speed.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    cost.legend(fontsize="small", title="Kernels")
    with replacing(path) as unfinished:
        figure.savefig(unfinished, format=path.suffix[1:], dpi=110)
