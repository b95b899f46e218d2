"""`bench`'s report as text."""

from typing import Any

from ...files import size_text
from ..output import print_table, printable, with_error

Row = dict[str, Any]


def _against_peer(row: Row, key: str = "against_peer") -> str:
    return f"{row[key]:.2f}" if key in row else ""


def _speed(row: Row) -> list[str]:
    return [
        f"{row['tokens_per_second']:.1f}",
        with_error(row.get("ratio"), row.get("ratio_se"), ".2f"),
        f"{row['ratio_lowest']:.2f}–{row['ratio_highest']:.2f}" if "ratio" in row else "",
        _against_peer(row),
        f"{row['first_token_seconds']:.2f} s",
        f"{row['request_seconds']:.2f} s",
    ]


def _reading(row: Row) -> list[str]:
    return [f"{row['prompt_tokens_per_second']:.1f}", _against_peer(row, "prompt_against_peer")]


def _rounds(row: Row) -> list[str]:
    return [
        f"{row['tokens_per_round']:.2f}, {row['rows_per_round']:.1f}",
        f"{row['particles']:.1f}",
        "{target:.0%}, {draft:.0%}, {other:.1%}".format(**row["time_shares"]),
        f"{row['kl_per_token']:.3f}",
        with_error(row["excess_surprise"], row["excess_surprise_se"], "+.3f"),
        with_error(row["tail_rate"], row["tail_rate_se"], ".1%"),
    ]


def _crowd(row: Row) -> list[str]:
    return [
        f"{row['tokens_per_second']:.1f}",
        _against_peer(row),
        f"{row['first_token_p50']:.2f}, {row['first_token_p95']:.2f} s",
        f"{1e3 * row['gap_p50']:.0f}, {1e3 * row['gap_p95']:.0f} ms",
    ]


def _print_race(race: dict[str, Any]) -> None:
    modes = race["modes"]
    headings = ["Mode", "Tokens/s", f"× {race['baseline']}", "Range", "× peer", "First token", "Request"]
    print_table(headings, ([name, *_speed(row)] for name, row in modes.items()))
    if "prompt_tokens_per_second" in modes[race["baseline"]]:
        print()
        headings = ["Mode", "Reading the context: tokens/s", "× peer"]
        print_table(headings, ([name, *_reading(row)] for name, row in modes.items()))
    print()
    ours = {name: row for name, row in modes.items() if "particles" in row}
    headings = [
        "Mode",
        "Tokens, rows a round",
        "Particles",
        "Target, draft, other",
        "KL",
        "Excess surprise",
        "Tail rate",
    ]
    print_table(headings, ([name, *_rounds(row)] for name, row in ours.items()))
    peak = size_text(race["peak_memory"])
    print(f"\nPeak memory {peak}; the files and KV caches are {size_text(race['files_and_caches'])}.")


def _simulated_speed(row: Row) -> list[str]:
    return [
        f"{row['tokens_per_second']:.1f}",
        with_error(row["against_free_plain"], row["against_free_plain_se"], ".2f"),
        with_error(row["against_free_ordinary"], None, ".2f"),
        with_error(row.get("ratio"), row.get("ratio_se"), ".2f"),
        f"{row['kl_per_token']:.3f}",
        with_error(row["excess_surprise"], row["excess_surprise_se"], "+.3f"),
    ]


def _simulated_round(row: Row) -> list[str]:
    return [
        f"{row['tokens_per_round']:.2f}, {row['rows_per_round']:.1f}, {row['steps_per_round']:.1f}",
        f"{row['particles']:.1f}",
        *(f"{1e3 * seconds:.2f}" for seconds in row["seconds_per_round"].values()),
        f"{row['graphs_reused']:.0%}",
    ]


def _print_simulation(report: dict[str, Any]) -> None:
    simulated = report["simulated"]
    modes = report["modes"]
    print(printable("Simulated, not measured: {device}, with the costs of {source}.\n".format(**simulated)))
    headings = ["Mode", "Simulated tokens/s", "× plain*", "× ordinary*", "× our plain", "KL", "Excess surprise"]
    print_table(headings, ([name, *_simulated_speed(row)] for name, row in modes.items()))
    print()
    headings = [
        "Simulated round",
        "Tokens, rows, steps",
        "Particles",
        "Device ms",
        "Rebuilds",
        "Ours",
        "Of that hidden",
    ]
    print_table([*headings, "Graphs reused"], ([name, *_simulated_round(row)] for name, row in modes.items()))
    free = report["free_host"]
    print(
        "\n* With a host that costs nothing. Plain decoding: {tokens_per_second:.1f} tokens/s.".format(**free["plain"])
    )
    if ordinary := free["ordinary"]:
        print("  Ordinary speculation at its best depth, {depth}: {tokens_per_second:.1f} tokens/s.".format(**ordinary))
    else:
        print("  Ordinary speculation needs a draft model, and no head, whose context holds each reply.")
    print(f"Assumed: {'; '.join(simulated['assumed'])}.")


def _print_crowds(crowds: dict[int, dict[str, Row]]) -> None:
    headings = ["Clients", "Mode", "Tokens/s in all", "× peer", "First token: median, 95%", "Gaps: median, 95%"]
    rows = ([clients, name, *_crowd(row)] for clients, modes in crowds.items() for name, row in modes.items())
    print_table(headings, rows, left=2)


def _print_results(results: dict[str, Any]) -> None:
    if "simulated" in results:
        _print_simulation(results)
    elif "clients" in results:
        _print_crowds(results["clients"])
    else:
        _print_race(results)


def print_report(report: dict[str, Any]) -> None:
    print("{model} on {cpu}, {threads} threads; kernels: {kernels}; {prompts} prompts".format(**report))
    if "contexts" in report:
        for length, results in report["contexts"].items():
            print(f"\nAt {length:,} tokens of context\n")
            _print_results(results)
    else:
        print()
        _print_results(report)
    if report["peer_draft"]:
        print(f"The peer's draft flags: {report['peer_draft']}")
