"""`history`."""

import itertools
import time
from collections.abc import Iterable
from pathlib import Path

import click

from ..conversations import store
from ..conversations.saved import VERSION, SavedConversation
from ..output import print_json, print_table, printable

LISTED = 20
HEADINGS = ("Name", "Last used", "Model", "Messages", "Begins")


def row(listed: store.Listed) -> list[object]:
    path, conversation = listed
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(path.stat().st_mtime))
    first_words = conversation.messages[0]["content"][:200].split()
    model = Path(conversation.model or "").name
    return [path.stem, when, model, len(conversation.messages), " ".join(first_words)[:40]]


def _list(found: Iterable[store.Listed]) -> None:
    print_table(HEADINGS, map(row, found), left=len(HEADINGS))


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

    def holds(conversation: SavedConversation) -> bool:
        text = "\n".join(message["content"] for message in conversation.messages).casefold()
        return all(word.casefold() in text for word in words)

    _list(listed for listed in store.readable() if holds(listed.conversation))


@history.command()
@click.argument("name", default="last")
def show(name: str) -> None:
    """Print one, in Markdown."""
    print(printable(SavedConversation.read(store.find(name)).transcript()))


@history.command()
@click.argument("name", default="last")
def export(name: str) -> None:
    """Print one as JSON, with its model and settings; `chat --resume FILE` opens that."""
    print_json({"version": VERSION, **vars(SavedConversation.read(store.find(name)))})


@history.command("rm")
@click.argument("names", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Delete them, and their cached prompts."""
    paths = dict.fromkeys(map(store.find, names))
    for path in paths:
        if path.parent != store.folder():
            SavedConversation.read(path)  # or a mistyped path would cost some other file
    for path in paths:
        store.delete(path)
        print(printable(f"Deleted {path.stem}."))


history.add_command(delete, "delete")
