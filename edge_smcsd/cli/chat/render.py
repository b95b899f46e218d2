"""Draw a reply as it streams: its text, the prompt's progress, and the particles."""

import time
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from ..conversations.backend import Answer
from ..output import printable
from ..particles import particles
from .markdown import Styler

if TYPE_CHECKING:
    from ...api.reply import Stats

FRAME_SECONDS = 0.1  # drawing takes a core from the models
LONG_PROMPT = 200
PATIENCE_SECONDS = 0.5  # before the reading of a shorter one is shown, as when it holds a picture


def _reading(done: int, total: int) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_row(Text("Reading", "dim"), ProgressBar(total, done, width=30), Text(f"{done}/{total} tokens", "dim"))
    return grid


def speed_line(stats: "Stats") -> str:
    line = f"{stats.completion_tokens} tokens, {stats.tokens_per_second:.1f} tokens/s, {stats.mode}"
    if stats.mode != "plain" and stats.rounds:
        line += f", {stats.completion_tokens / stats.rounds:.1f} a round"
    if stats.kl_per_token:
        line += f", approximate (KL {stats.kl_per_token:.3f})"
    return line


class Screen:
    """Whole lines are printed for good; only the last one is redrawn."""

    def __init__(self, console: Console, markdown: bool, wraps: bool) -> None:
        self._console = console
        self._styler = Styler(markdown)
        self._wraps = wraps
        self._started = time.monotonic()
        # What is not printed for good yet.
        self._reasoning = ""
        self._text = ""

    def show(self, reply: Answer) -> None:
        """Until the reply ends. After an interruption, it may be called again for the rest."""
        if not self._console.is_terminal:
            for piece in reply:
                print(printable(piece), end="", flush=True)
            print()
            return
        with Live(console=self._console, auto_refresh=False, transient=True) as live:
            while (chunks := reply.read(FRAME_SECONDS)) is not None:
                self._reasoning += printable("".join(chunk.reasoning for chunk in chunks))
                self._text += printable("".join(chunk.text for chunk in chunks))
                self._settle()
                live.update(self._frame(reply), refresh=True)
                if chunks:
                    time.sleep(FRAME_SECONDS)
            live.update("")
        self._settle(last=True)

    def _settle(self, last: bool = False) -> None:
        """Print what can no longer change."""
        if self._reasoning and (self._text or last):
            reasoning = self._reasoning
            self._reasoning = ""  # first, so that Ctrl-C cannot have it printed twice
            self._console.print(Text(reasoning + "\n", "dim italic"), soft_wrap=not self._wraps)
        if last and self._text:
            self._text += "\n"
        *lines, self._text = self._text.split("\n")
        for line in lines:
            # The terminal itself wraps code, so that a copy of it has no new line breaks.
            self._console.print(self._styler.styled(line), soft_wrap=self._styler.is_code(line) or not self._wraps)
            self._styler.move_past(line)

    def _frame(self, reply: Answer) -> RenderableType:
        done, total = reply.progress
        takes_long = total > LONG_PROMPT or time.monotonic() - self._started > PATIENCE_SECONDS
        if total - done > 1 and takes_long:
            return _reading(done, total)
        shown = Text(self._reasoning, "dim italic") if self._reasoning else self._styler.styled(self._text)
        lines = self._console.render_lines(shown, pad=False)
        if reply.latest_round:
            lines += self._console.render_lines(particles(reply.latest_round, self._console.width), pad=False)
        # What scrolls off the screen could not be redrawn.
        most_lines = max(1, self._console.height - 2)
        return SegmentLines(lines[-most_lines:], new_lines=True)
