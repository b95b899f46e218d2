"""Progress on standard error: a bar on a terminal, and an occasional line elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .system.console import is_terminal

LINE_SECONDS = 15.0
Progress = Callable[[int, int], None]  # is told how much is done, and of how much
# A thread that sets it is told of its own downloads too: the label, and the bytes that are done of how many.
bytes_watcher: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("bytes_watcher", default=None)


@contextmanager
def progress_bar(label: str, in_bytes: bool = False) -> Iterator[Progress]:
    watcher = bytes_watcher.get() if in_bytes else None
    with _shown(label, in_bytes) as show:

        def report(done: int, total: int) -> None:
            show(done, total)
            if watcher:
                watcher(label, done, total)

        yield report


@contextmanager
def _shown(label: str, in_bytes: bool) -> Iterator[Progress]:
    if not is_terminal(sys.stderr):
        yield _lines(label)
        return
    from rich import progress
    from rich.console import Console

    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    if in_bytes:
        columns += [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    else:
        columns.append(progress.MofNCompleteColumn())
    columns.append(progress.TimeRemainingColumn())
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _lines(label: str) -> Progress:
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > LINE_SECONDS:
            last = time.monotonic()
            logging.getLogger("edge_smcsd").info("%s: %d%%", label, 100 * done // max(1, total))

    return report
