"""`ps` and `stop`."""

from typing import Any

import click

from ...errors import InputError
from ...files import size_text
from ..client import Client
from ..conversations import remote
from ..output import print_json, print_table, printable

_SERVER = click.option(
    "--server",
    metavar="HOST:PORT",
    envvar="EDGE_SMCSD_SERVER",
    show_envvar=True,
    default=f"127.0.0.1:{remote.USUAL_PORT}",
    show_default=True,
    help="Where `edge-smcsd serve` runs.",
)


def _loaded(server: str) -> list[dict[str, Any]]:
    models = list(Client(server).ask("GET", "/api/ps", needs="models"))
    if not all("requests" in model for model in models):
        raise remote.foreign(server)
    return models


def _name(model: dict[str, Any]) -> str:
    return str(model["name"].removesuffix(":latest"))


def _until(model: dict[str, Any]) -> str:
    seconds = model["expires_in"]
    if seconds is None:
        return "forever"
    if model["requests"]:
        return "some time after its requests" if seconds else "its requests end"
    return f"{seconds / 60:.0f} min from now" if seconds >= 120 else f"{seconds:.0f} s from now"


def _row(model: dict[str, Any]) -> list[object]:
    twin = model["shares_memory_with"]
    layers = model["gpu_layers"]
    reading = [f"reading {one['processed']} of {one['total']}" for one in model["reading"]]
    return [
        _name(model),
        f"shared with {twin}" if twin else size_text(model["memory"]),
        {0: "CPU", -1: "GPU"}.get(layers, f"{layers} layers on the GPU"),
        model["context_length"],
        ", ".join([str(model["requests"]), *reading]),
        _until(model),
    ]


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
@_SERVER
def ps(as_json: bool, server: str) -> None:
    """Show the models that a server has in memory, and what they are doing."""
    models = _loaded(server)
    if as_json:
        print_json(models)
        return
    headings = ["Name", "Memory", "Runs on", "Context", "Requests", "Until"]
    print_table(headings, map(_row, models), left=len(headings))


@click.command()
@click.argument("name")
@_SERVER
def stop(name: str, server: str) -> None:
    """Have a server unload NAME, as soon as its requests have ended. The next request loads it again."""
    if not name:
        raise InputError("stop needs the name of a model; `edge-smcsd ps` shows them")
    client = Client(server)
    asked = {"model": remote.served_name(name)}
    served = client.ask("POST", "/api/show", asked, needs="description")["name"].removesuffix(":latest")
    if served not in map(_name, _loaded(server)):
        print(printable(f"{served} is not loaded."))
        return
    client.ask("POST", "/api/generate", {**asked, "keep_alive": 0})
    is_busy = served in map(_name, _loaded(server))
    print(printable(f"{served} will stop when its requests have ended." if is_busy else f"Stopped {served}."))
