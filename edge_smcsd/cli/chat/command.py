"""`chat`."""

import itertools
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from ...errors import InputError
from ...system.console import is_terminal
from ..command_check import command_check
from ..commands import history
from ..conversations import store, talk
from ..conversations.question import question
from ..grouping import GroupedCommand
from ..output import print_table


def _picked() -> Path:
    found = list(itertools.islice(store.readable(), history.LISTED))
    if not found:
        raise InputError("there is no conversation to resume yet")
    if not is_terminal(sys.stdin):
        raise InputError("--resume needs a name when input is piped")
    headings = ["", *history.HEADINGS]
    rows = ([number, *history.row(listed)] for number, listed in enumerate(found, 1))
    print_table(headings, rows, left=len(headings))
    number = click.prompt("Which", default=1, type=click.IntRange(1, len(found)), err=True)
    return found[number - 1].path


def _source(continues: bool, resume: str | None) -> Path | None:
    """The conversation to go on with. --resume without a name is an empty one."""
    if resume:
        return store.find(resume)
    if resume == "":
        return _picked()
    return store.last() if continues else None


@click.command(cls=GroupedCommand)
@talk.talk_options
@click.option(
    "--resume", is_flag=False, flag_value="", metavar="[NAME]", help="Go on with this conversation, or pick one."
)
@click.option("--markdown/--no-markdown", default=True, help="Show bold text and code in colour, or the bare text.")
@click.option("--show-particles", is_flag=True, help="Draw the particles live; runs 4 unless --particles is given.")
def chat(continues: bool, resume: str | None, markdown: bool, show_particles: bool, **given: Any) -> None:
    """Talk to a model. With piped input, print one reply and leave."""
    if show_particles and given["server"]:
        raise InputError("--show-particles needs a model of its own, not --server")
    is_piped = not is_terminal(sys.stdin)
    with command_check(given) as check:
        begun = talk.Talk.begin(_source(continues, resume), check=check, once=is_piped, **given)
        if is_piped:
            begun.answer_once(question([talk.piped_text().rstrip("\n")]))
            return
        from .session import Session
        from .slash import Commands

        with closing(Session(begun, markdown, show_particles)) as session:
            Commands(session).run()
