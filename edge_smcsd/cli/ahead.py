"""While scripts/run compiles llama.cpp, do what the coming command needs and can have without it.

The arguments are that command's. Whatever fails here fails again there, and is explained there.
"""

import contextlib
import sys

import click

from .. import machine, progress
from ..errors import EdgeError
from ..llama.kernels.compile import Unavailable, best_available, compiled, supported_sets
from ..settings import DEFAULT_MODEL
from .main import commands
from .output import show_notices


def prepare(name: str, arguments: list[str]) -> None:
    from ..models import resolve

    given = commands.commands[name].make_context(name, arguments).params
    if given.get("server") or name == "create":
        return
    if name == "pull" or "model" in given:
        with contextlib.suppress(EdgeError):  # as it must where llama.cpp is needed, to quantize
            model = given.get("model") or given.get("name") or DEFAULT_MODEL
            resolve.pair(model, given.get("draft"), download=True, with_projector=not given.get("mmproj"))
    if "model" in given:
        from ..api.warm_up import warm_up

        warm_up()
        supported = supported_sets(machine.cpu_features())
        if supported and given["kernels"] != "off":
            with contextlib.suppress(Unavailable):
                compiled(best_available(supported))


if __name__ == "__main__":
    show_notices()
    progress.LINE_SECONDS = 0.5
    with contextlib.suppress(LookupError, click.ClickException, click.exceptions.Exit):
        prepare(sys.argv[1], sys.argv[2:])
