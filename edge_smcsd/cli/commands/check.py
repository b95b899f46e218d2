"""`doctor --check`."""

from typing import Any

from ...errors import EdgeError
from ...files import size_text
from ..output import print_json, print_table

TITLES = {
    "logits": "Logits against the CPU's",
    "forks": "Forks and rollbacks against a fresh read",
    "memory": "Memory",
    "set-up": "The checks of first use",
}


def _finding(result: dict[str, Any]) -> str:
    if "kl" in result:
        return "the logits are not finite" if result["kl"] is None else f"KL {result['kl']:.4f}"
    if "faults" in result:
        return f"{result['faults']} failed; `edge-smcsd doctor` says how to mend that"
    places = [place for place, size in result["estimated"].items() if size]
    return "; ".join(
        f"{place}: {size_text(result['used'][place])} used, {size_text(result['estimated'][place])} estimated"
        for place in places
    )


def _print(report: dict[str, Any]) -> None:
    checks = (
        [TITLES[name], "passed" if one["passed"] else "FAILED", _finding(one)] for name, one in report["checks"].items()
    )
    print_table(["Check", "Result", "Found"], checks, left=3)
    print()
    tables = {name: report["costs"][name] for name in ("target", "draft") if report["costs"][name]}
    print_table(
        ["Milliseconds by rows", *map(str, tables["target"]["rows"])],
        ([name, *(f"{1e3 * seconds:.1f}" for seconds in table["seconds"])] for name, table in tables.items()),
    )
    print()
    speeds = {name: row["tokens_per_second"] for name, row in report["speeds"].items()}
    print_table(
        ["Mode/particles", "Tokens", "Tokens/s", "× plain"],
        (
            [
                name,
                report["speeds"][name]["tokens"],
                f"{speed:.1f}",
                f"{speed / speeds['plain']:.2f}" if speeds["plain"] else "",
            ]
            for name, speed in speeds.items()
        ),
    )
    if report["passed"]:
        print("\nThis device passed. So few tokens give only rough speeds; `edge-smcsd bench` gives better ones.")


def check_device(loading: dict[str, Any], as_json: bool) -> None:
    from ...evaluate.device import check

    report = check(loading)
    (print_json if as_json else _print)(report)
    if failed := [name for name, one in report["checks"].items() if not one["passed"]]:
        raise EdgeError(f"this device failed the check of {' and '.join(failed)}; attach the --json report to a bug")
