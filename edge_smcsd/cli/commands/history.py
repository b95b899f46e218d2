"""`history`."""

import itertools
import time
from collections.abc import Iterable
from pathlib import Path

import click

from ..conversations import store
from ..conversations.saved import VERSION, Conversation
from ..output import print_json, print_table, printable

LISTED = 20
HEADINGS = ("Name", "Last used", "Model", "Messages", "Begins")


def row(path: Path, conversation: Conversation) -> list[object]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(path.stat().st_mtime))
    opening = " ".join(conversation.messages[0]["content"][:200].split())[:40]
    return [path.stem, when, Path(conversation.model or "").name, len(conversation.messages), opening]


def _list(found: Iterable[tuple[Path, Conversation]]) -> None:
    print_table(HEADINGS, itertools.starmap(row, found), left=len(HEADINGS))


@click.group(invoke_without_command=True)
@click.pass_context
def history(context: click.Context) -> None:
    """List, search, show, export and delete conversations. A NAME may be `last`, or a name's last four characters."""
    if not context.invoked_subcommand:
        context.invoke(list_conversations)


@history.command("list")
@click.option("-n", "--limit", default=LISTED, type=click.IntRange(0), show_default=True, help="0 lists all.")
def list_conversations(limit: int) -> None:
    """The newest first."""
    _list(itertools.islice(store.readable(), limit or None))


@history.command()
@click.argument("words", nargs=-1, required=True)
def search(words: tuple[str, ...]) -> None:
    """List those that hold all the WORDS."""

    def holds(conversation: Conversation) -> bool:
        text = "\n".join(message["content"] for message in conversation.messages).casefold()
        return all(word.casefold() in text for word in words)

    _list(found for found in store.readable() if holds(found[1]))


@history.command()
@click.argument("name", default="last")
def show(name: str) -> None:
    """Print one, in Markdown."""
    print(printable(Conversation.read(store.find(name)).transcript()))


@history.command()
@click.argument("name", default="last")
def export(name: str) -> None:
    """Print one as JSON, with its model and settings; `chat --resume FILE` opens that."""
    print_json({"version": VERSION, **vars(Conversation.read(store.find(name)))})


@history.command("rm")
@click.argument("names", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Delete them."""
    paths = dict.fromkeys(map(store.find, names))
    for path in (path for path in paths if path.parent != store.folder()):
        Conversation.read(path)  # or a mistyped path would cost some other file
    for path in paths:
        path.unlink()
        print(printable(f"Deleted {path.stem}."))


history.add_command(delete, "delete")
