"""`chat`."""

import itertools
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from ...errors import InputError
from ..commands import history
from ..conversations import store, talk
from ..output import print_table


def _picked() -> Path:
    found = list(itertools.islice(store.readable(), history.LISTED))
    if not found or not sys.stdin.isatty():
        raise InputError(
            "--resume needs a name when input is piped" if found else "there is no conversation to resume yet"
        )
    print_table(["", *history.HEADINGS], ([number, *history.row(*one)] for number, one in enumerate(found, 1)), left=6)
    return found[click.prompt("Which", 1, type=click.IntRange(1, len(found)), err=True) - 1][0]


@click.command()
@click.option(
    "--resume", is_flag=False, flag_value="", metavar="[NAME]", help="Go on with this conversation, or pick one."
)
@click.option("--markdown/--no-markdown", default=True, help="Show bold text and code in colour, or the bare text.")
@click.option("--show-particles", is_flag=True, help="Draw the particles live; runs 4 unless --particles is given.")
@talk.talk_options
def chat(continues: bool, resume: str | None, markdown: bool, show_particles: bool, **given: Any) -> None:
    """Talk to a model. With piped input, print one reply and leave."""
    if show_particles and given["server"]:
        raise InputError("--show-particles needs a model of its own, not --server")
    source = store.find(resume) if resume else _picked() if resume == "" else store.last() if continues else None
    begun = talk.Talk.begin(source, **given)
    if not sys.stdin.isatty():
        return begun.answer_once(talk.joined([talk.piped_text().rstrip("\n")]))
    from .session import Session
    from .slash import Commands

    with closing(Session(begun, markdown, show_particles)) as session:
        Commands(session).run()
