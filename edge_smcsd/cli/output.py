"""Writing to the terminal. Standard output carries results alone, and nobody's text becomes an escape or markup."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else "\ufffd", text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def show_notices() -> None:
    log = logging.getLogger("edge_smcsd")
    log.handlers = [_Notes()]
    log.propagate = False
    log.setLevel(logging.INFO)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are aligned left. Nothing is wrapped or cut, so that names can be copied."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, heading in enumerate(headings):
        table.add_column(Text(heading), justify="left" if i < left else "right")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=400).print(table)


def with_error(value: float | None, error: float | None, form: str) -> str:
    """A figure and its standard error, either of which may be unknown."""
    if value is None:
        return ""
    if error is None:
        return format(value, form)
    unsigned = form.lstrip("+")
    return f"{value:{form}} ± {error:{unsigned}}"
