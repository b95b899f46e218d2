"""`list`, `pull`, `rm` and `cache`."""

import click

from ...files import size_text
from ...settings import DEFAULT_MODEL
from ..output import note, print_json, print_table, printable


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def list_models(as_json: bool) -> None:
    """Show our pairs, and every GGUF that Ollama, LM Studio, llama.cpp and the Hugging Face cache hold."""
    from ...models import resolve
    from ...models.finder import on_disk
    from ...models.inventory import inventory
    from ...models.pairs import all_pairs

    skipped: list[str] = []
    entries, disk, absent = inventory(skipped), on_disk(), []
    here = {entry.name for entry in entries if entry.owner == "pair"}
    for pair in (pair for pair in all_pairs().values() if pair.name not in here):
        problem = resolve.fault(pair, resolve.members(pair), disk)
        skipped.append(problem) if problem else absent.append(pair)
    if as_json:
        described: list[dict[str, object]] = [
            {
                "name": e.name,
                "owner": e.owner,
                "on_disk": True,
                "size": e.size,
                "files": [str(h.path) for h in e.headers],
            }
            for e in entries
        ]
        print_json(
            described + [{"name": p.name, "owner": "pair", "on_disk": False, "size": None, "files": []} for p in absent]
        )
    else:
        rows = [[e.name, e.owner, " + ".join(h.quantization for h in e.headers), size_text(e.size)] for e in entries]
        rows += [[pair.name, "pair, not pulled", "", pair.note] for pair in absent]
        print_table(["Name", "Owner", "Quantization", "Size"], rows, left=4)
    for text in skipped:
        note(f"Skipped: {text}")


@click.command()
@click.argument("name", default=DEFAULT_MODEL)
def pull(name: str) -> None:
    """Download a pair from models.txt, or owner/repo:QUANT from the Hugging Face Hub. It resumes if interrupted."""
    from ...models import resolve

    for model in filter(None, resolve.pair(name, None, download=True)):
        print(printable(str(model.path)))


@click.command("rm")
@click.argument("name")
def remove(name: str) -> None:
    """Delete the files that edge-smcsd downloaded for NAME, except those that another pair uses."""
    from ...models import inventory

    print(printable("\n".join(inventory.remove(name))))


@click.command()
@click.option("--clear", is_flag=True, help="Delete them all.")
def cache(clear: bool) -> None:
    """Show where long prompts are kept between runs. They hold what users wrote; --disk-cache 0 keeps none."""
    from ...caches import disk

    size = size_text(sum(file.size for file in disk.stored()))
    if clear:
        disk.clear()
    print(printable(f"Deleted {size} from {disk.folder()}." if clear else f"{size} in {disk.folder()}"))
