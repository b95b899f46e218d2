"""`create` and `show`."""

import json
import os
from pathlib import Path
from typing import Any

import click

from ...files import size_text
from ...settings import DEFAULT_MODEL, Loading
from .. import options
from ..client import Client, refuse_beside_server, server_option
from ..conversations.remote import served_name
from ..grouping import GroupedCommand
from ..output import note, print_json, printable


def _create_there(client: Client, name: str, values: dict[str, Any]) -> None:
    loading = {key: values.pop(key) for key in ("model", "draft", *Loading.__annotations__) if key in values}
    refuse_beside_server(loading, sent=["model", "system", "ctx"])
    body = {
        "model": name,
        "from": served_name(loading.get("model")) or name,
        "system": loading.get("system"),
        "think": values.pop("think", None),
        "parameters": {**values, "num_ctx": loading.get("ctx")},
    }
    for event in client.stream("/api/create", body):
        note(event["status"])
    print(printable(f"Created {name}."))


@click.command(cls=GroupedCommand)
@click.argument("name")
@click.option(
    "-f", "--file", "modelfile", type=click.Path(path_type=Path), help="Start from this Modelfile of Ollama's."
)
@options.set_up_options
@server_option
def create(name: str, modelfile: Path | None, server: str | None, **given: Any) -> None:
    """Give NAME a model and these options, for -m NAME, Python and the server.

    With -m or -f it replaces a set-up of that name. Without, it changes only the options that are given.
    """
    from ...models import creation, names_file
    from ...models.modelfile import read_modelfile
    from ...models.pairs import with_whole_paths

    loading, settings = options.split(given)
    for key in ("model", "draft"):
        if os.path.isfile(loading.get(key, "")):  # or it would be sought beside the Modelfile
            loading[key] = os.path.abspath(loading[key])
    values = with_whole_paths(loading, Path()) | settings
    if modelfile:
        recipe = read_modelfile(modelfile)
        values = recipe.values | values
        for notice in recipe.notices:
            note(notice)
    if server:
        _create_there(Client(server), name, values)
        return
    done = creation.create(name, values, modelfile.parent if modelfile else Path())
    print(printable(f"{done} It is in {names_file.path()}"))


def _described_here(name: str) -> dict[str, Any]:
    from ...models import resolve
    from ...models.description import description
    from ...models.inventory import describe
    from ...models.layout import wanted_layout

    models = list(filter(None, resolve.pair(name, None, download=False)))
    entry = describe(models[0].name, models[0].owner, models)
    described = description(entry, wanted_layout(entry.headers, entry.found.ctx).window)
    return described | {"files": [str(model.path) for model in models]}


def _lines(described: dict[str, Any]) -> dict[str, object]:
    set_up = described["set_up"]
    return {
        "name": described["name"],
        **dict(zip(("target", "draft"), described["files"])),
        **({"projector": described["projector"]} if described.get("projector") else {}),
        "model": "{architecture}, {parameters} parameters, {quantization}".format(**described),
        "size": size_text(described["size"]),
        "context": "{context} tokens; it was trained on {trained_context}".format(**described),
        "can do": ", ".join(described["capabilities"]),
        **{key: json.dumps(value, ensure_ascii=False) for key, value in set_up.items()},
    }


@click.command()
@click.argument("name", default=DEFAULT_MODEL)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@server_option
def show(name: str, as_json: bool, server: str | None) -> None:
    """Show a model's files, what it can do, and the set-up that its name carries."""
    if server:
        described = Client(server).ask("POST", "/api/show", {"model": served_name(name)}, needs="description")
    else:
        described = _described_here(name)
    if as_json:
        print_json(described)
        return
    for label, value in _lines(described).items():
        print(printable(f"{label:<17} {value}"))
