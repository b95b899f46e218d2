"""What `run`, `chat` and `batch` talk to: a model that they load, or a running server."""

from typing import TYPE_CHECKING, Any, TypeAlias

import click

from ...errors import InputError
from ..options import Command
from .remote import Remote, RemoteReply

if TYPE_CHECKING:
    from ... import LLM, Reply

Model: TypeAlias = "LLM | Remote"
Answer: TypeAlias = "Reply | RemoteReply"


def server_option(command: Command) -> Command:
    text = "Ask a running `edge-smcsd serve`, and load nothing."
    return click.option("--server", metavar="HOST:PORT", envvar="EDGE_SMCSD_SERVER", show_envvar=True, help=text)(
        command
    )


def check_remote(server: str | None, loading: dict[str, Any]) -> None:
    if server and (local := sorted(loading.keys() - {"model", "system", "ctx"})):
        raise InputError(f"--{local[0].replace('_', '-')} is the server's to choose; drop it, or give --server ''")


def open_model(server: str | None, loading: dict[str, Any]) -> Model:
    if server:
        return Remote(server, loading.get("model"), loading.get("ctx"))
    from ... import load

    return load(**loading)
