"""`list`, `pull`, `rm` and `cache`."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ...files import size_text
from ...progress import progress_bar
from ...settings import DEFAULT_MODEL
from ..client import Client, server_option
from ..output import note, print_json, print_table, printable

if TYPE_CHECKING:
    from ...models.inventory import Entry
    from ...models.pairs import NamedPair

_SENSES = {"image": "sees pictures", "audio": "hears sounds"}


def _absent_pairs(entries: "list[Entry]", skipped: list[str]) -> "list[NamedPair]":
    """Those that could be pulled. Notes on the others are added to `skipped`."""
    from ...models import resolve
    from ...models.finder import on_disk
    from ...models.pairs import all_pairs

    disk = on_disk()
    present = {entry.name for entry in entries if entry.owner == "pair"}
    absent = []
    for pair in all_pairs().values():
        if pair.name in present:
            continue
        if problem := resolve.fault(pair, resolve.members(pair), disk):
            skipped.append(problem)
        else:
            absent.append(pair)
    return absent


def _print_as_json(entries: "list[Entry]", absent: "list[NamedPair]") -> None:
    described: list[dict[str, object]] = []
    for entry in entries:
        paths = [str(header.path) for header in entry.headers]
        described.append(
            {
                "name": entry.name,
                "owner": entry.owner,
                "on_disk": True,
                "size": entry.size,
                "files": paths,
                "inputs": entry.inputs,
            }
        )
    described += [{"name": pair.name, "owner": "pair", "on_disk": False, "size": None, "files": []} for pair in absent]
    print_json(described)


def _size_and_senses(size: int, inputs: Sequence[str]) -> str:
    """As the notes in models.txt have them."""
    return ", ".join([size_text(size), *(_SENSES[kind] for kind in inputs if kind in _SENSES)])


def _print_as_table(entries: "list[Entry]", absent: "list[NamedPair]") -> None:
    rows = []
    for entry in entries:
        quantizations = " + ".join(header.quantization for header in entry.headers)
        owner = "set-up" if entry.found.set_up else entry.owner
        rows.append([entry.name, owner, quantizations, _size_and_senses(entry.size, entry.inputs)])
    rows += [[pair.name, "pair, not pulled", "", pair.note] for pair in absent]
    print_table(["Name", "Owner", "Quantization", "Size"], rows, left=4)


def _list_served(client: Client, as_json: bool) -> None:
    served = client.ask("GET", "/api/tags", needs="models")
    names = [model["name"].removesuffix(":latest") for model in served]
    rows = []
    described = []
    for name, model in zip(names, served):
        inputs = model.get("input_modalities", ["text"])
        rows.append([name, model["details"]["quantization_level"], _size_and_senses(model["size"], inputs)])
        described.append(
            {"name": name, "size": model["size"], "owner": "server", "on_disk": True, "files": [], "inputs": inputs}
        )
    if as_json:
        print_json(described)
        return
    print_table(["Name", "Quantization", "Size"], rows, left=3)


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
@server_option
def list_models(as_json: bool, server: str | None) -> None:
    """Show our pairs, your set-ups, and every GGUF that Ollama, LM Studio, llama.cpp and Hugging Face hold."""
    if server:
        _list_served(Client(server), as_json)
        return
    from ...models.inventory import inventory, repeats_a_pair

    skipped: list[str] = []
    found = inventory(skipped)
    entries = [entry for entry in found if not repeats_a_pair(entry, found)]
    absent = _absent_pairs(entries, skipped)
    if as_json:
        _print_as_json(entries, absent)
    else:
        _print_as_table(entries, absent)
    for text in skipped:
        note(f"Skipped: {text}")


def _pull_there(client: Client, name: str) -> None:
    events = client.stream("/api/pull", {"model": name})
    for (status, digest), group in itertools.groupby(events, lambda event: (event["status"], event.get("digest"))):
        if digest:
            with progress_bar(printable(status), in_bytes=True) as progress:
                for event in group:
                    progress(event["completed"], event["total"])
    print(printable(f"Pulled {name}."))


@click.command()
@click.argument("name", default=DEFAULT_MODEL)
@server_option
def pull(name: str, server: str | None) -> None:
    """Download a pair from models.txt, or owner/repo:QUANT from the Hugging Face Hub. It resumes if interrupted."""
    if server:
        _pull_there(Client(server), name)
        return
    from ...models import resolve

    for model in filter(None, resolve.pair(name, None, download=True)):
        print(printable(str(model.path)))


@click.command("rm")
@click.argument("name")
@server_option
def remove(name: str, server: str | None) -> None:
    """Delete a named set-up, or the files that edge-smcsd downloaded for NAME, but those that another name uses."""
    if server:
        Client(server).ask("DELETE", "/api/delete", {"model": name})
        print(printable(f"Removed the set-up {name}. Its model's files stay."))
        return
    from ...models import removal

    print(printable("\n".join(removal.remove(name))))


@click.command()
@click.option("--clear", is_flag=True, help="Delete them all.")
def cache(clear: bool) -> None:
    """Show where long prompts are kept between runs. They hold what users wrote; --disk-cache 0 keeps none."""
    from ...caches import disk

    size = size_text(sum(file.size for file in disk.stored()))
    if clear:
        disk.clear()
        print(printable(f"Deleted {size} from {disk.folder()}."))
    else:
        print(printable(f"{size} in {disk.folder()}"))
