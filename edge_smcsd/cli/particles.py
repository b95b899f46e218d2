"""Draw a reply's particles."""

import os
from collections import Counter
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from .output import printable

if TYPE_CHECKING:
    from ..api.reply import Snapshot

BAR_CELLS = 12
LABEL_CELLS = 2 * BAR_CELLS  # a branch's bar, weight and count
MOST_BRANCHES = 12
_STATES = {None: ("writing ", "cyan"), True: ("finished", "green"), False: ("failed  ", "red")}


def _branch(text: str, above: str, weight: float, count: int) -> Text:
    """Text that it shares with the line above is dimmed."""
    filled = round(BAR_CELLS * weight)
    shared = len(os.path.commonprefix([text, above]))  # noqa: RUF071 (these are no paths)
    return Text.assemble(
        ("█" * filled, "cyan"),
        ("·" * (BAR_CELLS - filled), "dim"),
        f" {weight:4.0%} ×{count:<2} ",
        (text[:shared], "dim"),
        text[shared:],
        no_wrap=True,
    )


def _in_one_line(text: str) -> str:
    return printable(text).replace("\n", "↵")


def particles(latest: "Snapshot", width: int) -> RenderableType:
    return _candidates(latest, width) if latest.passed else _branches(latest, width)


def _candidates(latest: "Snapshot", width: int) -> RenderableType:
    """One line for each, with the end of its text. Those that are running come first."""
    ended = sum(passed is not None for passed in latest.passed)
    lines = [Text(f"\nCandidates: {len(latest.texts) - ended} running, {ended} ended", "dim")]
    room = max(10, width - BAR_CELLS)
    for text, passed in sorted(zip(latest.texts, latest.passed), key=lambda pair: pair[1] is not None)[:MOST_BRANCHES]:
        lines.append(Text.assemble(_STATES[passed], " ", (_in_one_line(text[-room:]), "dim"), no_wrap=True))
    return Group(*lines)


def _branches(latest: "Snapshot", width: int) -> RenderableType:
    """One line for each distinct one."""
    weights: dict[str, float] = {}
    for text, weight in zip(latest.texts, latest.weights):
        weights[text] = weights.get(text, 0.0) + weight
    counts = Counter(latest.texts)
    title = Text.assemble((f"\nESS {latest.ess:.1f} of {len(latest.texts)}", "dim"))
    if latest.resampling:
        title.append("  resampling", "dim yellow")
    lines = [title]
    room = max(10, width - LABEL_CELLS)
    hidden = max(0, max(map(len, weights)) - room)  # the same for all, so that they line up
    above = ""
    for text in sorted(weights)[:MOST_BRANCHES]:
        shown = _in_one_line(text[hidden:])
        lines.append(_branch(shown, above, weights[text], counts[text]))
        above = shown
    return Group(*lines)
