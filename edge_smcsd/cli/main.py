"""The group of all commands."""

import gc
import os
import sys
from typing import Any

import click

from ..errors import EdgeError, InputError
from ..system import console
from . import signals
from .chat.command import chat
from .commands.batch import batch
from .commands.bench import bench
from .commands.doctor import doctor
from .commands.embed import embed
from .commands.evaluate import evaluate
from .commands.history import history
from .commands.manage import cache, list_models, pull, remove
from .commands.names import create, show
from .commands.rerank import rerank
from .commands.run import run
from .commands.running import ps, stop
from .commands.serve import serve
from .commands.tune import tune
from .output import note, show_notices


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        """As they were added: the everyday ones first."""
        return list(self.commands)

    def invoke(self, context: click.Context) -> Any:
        with signals.ending_by_signal():  # here, before click makes "Aborted!" of it
            return super().invoke(context)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="edge-smcsd")
def commands() -> None:
    """Faster local language models: a small draft proposes, and a large target checks many tokens at once."""


for command in (
    chat,
    run,
    serve,
    ps,
    stop,
    list_models,
    show,
    pull,
    create,
    remove,
    history,
    batch,
    embed,
    rerank,
    cache,
    doctor,
    tune,
    bench,
    evaluate,
):
    commands.add_command(command)


def main() -> None:
    gc.set_threshold(50_000)  # importing numba makes so many objects that collections would take a sixth of its time
    show_notices()
    console.prepare_output()
    try:
        with signals.ending_by_signal():
            signals.catch_ctrl_c()
            # Or on Windows click would put file names and variables into a prompt that has a ? or a $.
            commands(prog_name="edge-smcsd", windows_expand_args=False)
    except EdgeError as error:
        note(f"edge-smcsd: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if console.reader_has_gone(error):
            os._exit(1)  # nothing more can be flushed
        subject = f"{error.filename}: " if error.filename else ""
        note(f"edge-smcsd: {subject}{error.strerror or error}")
        sys.exit(1)
