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


def _print_checks(checks: dict[str, Any]) -> None:
    rows = []
    for name, result in checks.items():
        rows.append([TITLES[name], "passed" if result["passed"] else "FAILED", _finding(result)])
    print_table(["Check", "Result", "Found"], rows, left=3)


def _print_costs(costs: dict[str, Any]) -> None:
    rows = []
    for name in ("target", "draft"):
        if table := costs[name]:
            rows.append([name, *(f"{1e3 * seconds:.1f}" for seconds in table["seconds"])])
    print_table(["Milliseconds by rows", *map(str, costs["target"]["rows"])], rows)


def _print_speeds(speeds: dict[str, Any]) -> None:
    plain = speeds["plain"]["tokens_per_second"]
    rows = []
    for name, result in speeds.items():
        speed = result["tokens_per_second"]
        rows.append([name, result["tokens"], f"{speed:.1f}", f"{speed / plain:.2f}" if plain else ""])
    print_table(["Mode/particles", "Tokens", "Tokens/s", "× plain"], rows)


def _print(report: dict[str, Any]) -> None:
    _print_checks(report["checks"])
    print()
    _print_costs(report["costs"])
    print()
    _print_speeds(report["speeds"])
    if report["passed"]:
        print("\nThis device passed. So few tokens give only rough speeds; `edge-smcsd bench` gives better ones.")


def check_device(loading: dict[str, Any], as_json: bool) -> None:
    from ...evaluate.device import check

    report = check(loading)
    if as_json:
        print_json(report)
    else:
        _print(report)
    if failed := [name for name, one in report["checks"].items() if not one["passed"]]:
        raise EdgeError(f"this device failed the check of {' and '.join(failed)}; attach the --json report to a bug")
