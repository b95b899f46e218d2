"""`serve`."""

import signal
import sys
from typing import Any

import click

from ...errors import InputError
from ...settings import DEFAULTS
from .. import options
from ..grouping import GroupedCommand
from ..output import note


def _aliases(given: tuple[str, ...]) -> dict[str, str]:
    aliases = {}
    for text in given:
        alias, _, name = text.partition("=")
        if not alias or not name:
            raise InputError("--alias takes ALIAS=NAME")
        aliases[alias] = name
    return aliases


@click.command(cls=GroupedCommand)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=11435, type=click.IntRange(0, 65535), show_default=True, help="Ollama's own is 11434.")
@click.option("--api-key", envvar="EDGE_SMCSD_API_KEY", show_envvar=True, help="Require this key.")
@click.option("--alias", multiple=True, metavar="ALIAS=NAME", help="Offer a model under another name too.")
@click.option(
    "--idle-unload", type=float, metavar="SECONDS", help="Free a model after this long unused. [default: never]"
)
@click.option("--queue", default=64, type=click.IntRange(0, 1024), show_default=True, help="Requests that may wait.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="Let pages of this origin in, beside local ones.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Accept this Host header, as from a reverse proxy.")
@click.option("--allow-pull", is_flag=True, help="Let requests pull listed models, and create or delete names.")
@options.model_options
def serve(
    *,
    host: str,
    port: int,
    api_key: str | None,
    alias: tuple[str, ...],
    idle_unload: float | None,
    queue: int,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    allow_pull: bool,
    **given: Any,
) -> None:
    """Serve every model on the disk through OpenAI's, Anthropic's and Ollama's routes."""
    loading, settings = options.split(given)
    aliases = _aliases(alias)
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty")
    if idle_unload is not None and not idle_unload >= 0:  # or is NaN
        raise InputError(f"--idle-unload must be a number of at least 0, not {idle_unload}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from ...server import app
    from ...server.gate import Access
    from ...server.registry import ModelRegistry
    from ...server.service import Service

    bound, loopback = app.bind(host, port)
    if not loopback and not api_key:
        note(f"Warning: anyone who can reach {host} can use this server; set --api-key or EDGE_SMCSD_API_KEY.")
    capacity = (DEFAULTS | loading)["parallel"] + queue
    service = Service(ModelRegistry(loading, aliases, idle_unload), settings, capacity, allow_pull)
    access = Access(loopback=loopback, api_key=api_key, origins=allow_origin, hosts=allow_host)
    app.run(service, access, bound)
