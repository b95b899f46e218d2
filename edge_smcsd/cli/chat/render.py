"""Draw a reply as it streams: Markdown, the prompt's progress, and the particles."""

import re
import time
from collections import Counter

from markdown_it import MarkdownIt
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.progress_bar import ProgressBar
from rich.segment import Segment, SegmentLines
from rich.table import Table
from rich.text import Text

from ...api.reply import Reply, Snapshot, Stats
from ..output import printable

FRAME_SECONDS = 0.1  # drawing takes a core from the models
LONG_PROMPT = 200
BAR_CELLS = 12
# Without HTML, so that `vector<int>` is not taken for a tag and dropped.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_FENCE = re.compile(r"\s*(```|~~~)")


def markdown(text: str) -> Markdown:
    rendered = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    rendered.parsed = _PARSER.parse(text)
    for token in (child for block in rendered.parsed for child in block.children or ()):
        token.content = printable(token.content)  # an entity can spell a control character
        if token.type == "softbreak":
            token.type = "hardbreak"  # verse and addresses keep their lines
    return rendered


def settled_length(text: str) -> int:
    """How much of the text is whole blocks, which nothing that follows can change."""
    settled = position = 0
    fenced = after_blank = False
    for line in text.split("\n"):
        if after_blank and not fenced and line[:1].strip():
            settled = position
        fenced ^= bool(_FENCE.match(line))
        after_blank, position = not line.strip(), position + len(line) + 1
    return settled


def particles(latest: Snapshot, width: int) -> RenderableType:
    """One line for each distinct branch. Text that it shares with the line above is dimmed."""
    weights: dict[str, float] = {}
    for text, weight in zip(latest.texts, latest.weights):
        weights[text] = weights.get(text, 0.0) + weight
    counts, above = Counter(latest.texts), ""
    lines = [
        Text(f"\nESS {latest.ess:.1f} of {len(latest.texts)}", "dim")
        + Text("  resampling" * latest.resampling, "yellow")
    ]
    hidden = max(0, max(map(len, weights)) - max(10, width - 24))  # the same for all, so that they line up
    for text in sorted(weights)[:12]:
        shown, filled = printable(text[hidden:]).replace("\n", "↵"), round(BAR_CELLS * weights[text])
        shared = next((i for i, (a, b) in enumerate(zip(shown, above)) if a != b), min(len(shown), len(above)))
        bar: list[str | tuple[str, str]] = [
            ("█" * filled, "cyan"),
            ("·" * (BAR_CELLS - filled), "dim"),
            f" {weights[text]:4.0%} ×{counts[text]:<2} ",
        ]
        lines.append(Text.assemble(*bar, (shown[:shared], "dim"), shown[shared:], no_wrap=True))
        above = shown
    return Group(*lines)


def _reading(done: int, total: int) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_row(Text("Reading", "dim"), ProgressBar(total, done, width=30), Text(f"{done}/{total} tokens", "dim"))
    return grid


def speed_line(stats: Stats) -> str:
    line = f"{stats.completion_tokens} tokens, {stats.tokens_per_second:.1f} tokens/s, {stats.mode}"
    if stats.mode != "plain" and stats.rounds:
        line += f", {stats.completion_tokens / stats.rounds:.1f} a round"
    return line + (f", approximate (KL {stats.kl_per_token:.3f})" if stats.kl_per_token else "")


class Screen:
    """Whole blocks are printed for good; only the last one is redrawn."""

    def __init__(self, console: Console) -> None:
        self._console, self._reasoning, self._text = console, "", ""

    def show(self, reply: Reply) -> None:
        """Until the reply ends. After an interruption, it may be called again for the rest."""
        if not self._console.is_terminal:
            for piece in reply:
                print(printable(piece), end="", flush=True)
            return print()
        with Live(console=self._console, auto_refresh=False, transient=True) as live:
            while (chunks := reply.read(FRAME_SECONDS)) is not None:
                self._reasoning += printable("".join(chunk.reasoning for chunk in chunks))
                self._text += printable("".join(chunk.text for chunk in chunks))
                self._settle(settled_length(self._text))
                live.update(self._frame(reply), refresh=True)
                time.sleep(FRAME_SECONDS if chunks else 0)
            live.update("")
        self._settle(len(self._text), last=True)

    def _settle(self, length: int, last: bool = False) -> None:
        if self._reasoning and (self._text or last):
            reasoning, self._reasoning = self._reasoning, ""
            self._console.print(Text(reasoning + "\n", "dim italic"))
        if length:
            block, self._text = self._text[:length], self._text[length:]
            self._console.print(SegmentLines(self._lines(markdown(block)) + [[]] * (not last), new_lines=True))

    def _lines(self, renderable: RenderableType) -> list[list[Segment]]:
        lines = self._console.render_lines(renderable, pad=False)
        while lines and not "".join(segment.text for segment in lines[0]).strip():
            del lines[0]
        return lines

    def _frame(self, reply: Reply) -> RenderableType:
        done, total = reply.progress
        if total - done > 1 and total > LONG_PROMPT:
            return _reading(done, total)
        lines = self._lines(Text(self._reasoning, "dim italic") if self._reasoning else markdown(self._text))
        if reply.latest_round:
            lines += self._console.render_lines(particles(reply.latest_round, self._console.width), pad=False)
        # What scrolls off the screen could not be redrawn.
        return SegmentLines(lines[-max(1, self._console.height - 2) :], new_lines=True)
