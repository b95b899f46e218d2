"""Progress on standard error: a bar on a terminal, and an occasional line elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LINE_SECONDS = 15.0
Progress = Callable[[int, int], None]  # is told how much is done, and of how much


@contextmanager
def progress_bar(label: str, in_bytes: bool = False) -> Iterator[Progress]:
    if not sys.stderr.isatty():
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
