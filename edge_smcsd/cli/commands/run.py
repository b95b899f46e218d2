"""`run`."""

from pathlib import Path
from typing import Any

import click

from ...errors import InputError
from .. import options
from ..command_check import command_check
from ..conversations import store, talk
from ..conversations.question import attachment, question
from ..grouping import GroupedCommand


@click.command(cls=GroupedCommand)
@click.argument("prompt", nargs=-1)
@talk.talk_options
@click.option(
    "-f",
    "--file",
    "attached",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Add a text, a picture or a sound; may be repeated.",
)
@click.option("-n", "--no-stdin", is_flag=True, help="Leave standard input alone, as in a `while read` loop.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object with the text, tokens and statistics.")
@click.option(
    "--schema", "--format", metavar="FILE|JSON", help="Hold the reply to a JSON Schema; 'json' allows any object."
)
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
def run(
    *,
    prompt: tuple[str, ...],
    attached: tuple[Path, ...],
    no_stdin: bool,
    as_json: bool,
    schema: str | None,
    raw: bool,
    continues: bool,
    **given: Any,
) -> None:
    """Print one reply. Files and piped input come before the PROMPT."""
    if raw and continues:
        raise InputError("--raw has no conversation to continue")
    with command_check(given) as check:
        begun = talk.Talk.begin(store.last() if continues else None, check=check, once=True, **given)
        wanted = options.read_schema(schema) if schema else None
        piped = "" if no_stdin else talk.piped_text().rstrip("\n")
        asked = question([*map(attachment, attached), piped, " ".join(prompt)])
        if raw and "images" in asked:
            raise InputError("a picture or a sound must go through the chat template, and so not with --raw")
        begun.answer_once(asked, schema=wanted, raw=raw, as_json=as_json)
