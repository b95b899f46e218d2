"""`--server`, and the backend that it chooses."""

from typing import Any

import click

from ...errors import InputError
from .backend import Backend
from .local import LocalBackend
from .remote import RemoteBackend

_SENT_TO_A_SERVER = {"model", "system", "ctx"}  # of the loading options

server_option = click.option(
    "--server",
    metavar="HOST:PORT",
    envvar="EDGE_SMCSD_SERVER",
    show_envvar=True,
    help="Ask a running `edge-smcsd serve`, and load nothing.",
)


def check_remote(server: str | None, loading: dict[str, Any]) -> None:
    local_only = loading.keys() - _SENT_TO_A_SERVER
    if loading.get("disk_cache") == 0:  # as --no-save has it; this process does keep nothing
        local_only.remove("disk_cache")
    if server and local_only:
        flag = min(local_only).replace("_", "-")
        raise InputError(f"--{flag} is the server's to choose; drop it, or give --server ''")


def open_backend(server: str | None, loading: dict[str, Any]) -> Backend:
    if server:
        return RemoteBackend(server, loading.get("model"), loading.get("ctx"))
    return LocalBackend(loading)
