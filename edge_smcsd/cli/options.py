"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from .. import files
from ..settings import DEFAULT_CTX, DEFAULT_ERROR_BUDGET, DEFAULT_MODEL, DEFAULT_PARALLEL, KV_TYPES, MODES, Settings

Command = TypeVar("Command", bound=Callable[..., Any])
PLANNED = "[default: planned]"

_LOADING: dict[str, dict[str, Any]] = {
    "draft": {
        "metavar": "NAME|PATH",
        "help": "The draft model, or 'none'. [default: the pair's, or the best on the disk]",
    },
    "ctx": {"type": int, "help": f"Context window in tokens. [default: {DEFAULT_CTX}, if the model allows]"},
    "threads": {"type": int, "help": "CPU threads. [default: the physical cores that we may use]"},
    "gpu_layers": {"type": int, "help": "Layers of each model on the GPU. [default: all]"},
    "kv_type": {"type": click.Choice(KV_TYPES), "help": "The KV cache's type; q8_0 halves its memory. [default: f16]"},
    "kernels": {"type": click.Choice(["auto", "off"]), "help": "Our CPU kernels for few rows. [default: auto]"},
    "parallel": {"type": int, "help": f"Most replies decoded at once. [default: {DEFAULT_PARALLEL}]"},
    "rpc": {"metavar": "HOST:PORT,...", "help": "Spread the target over llama.cpp RPC workers."},
    "chat_template": {"metavar": "FILE", "help": "A Jinja chat template, or 'chatml'. [default: the model's own]"},
    "system": {"help": "The system prompt."},
    "verbose": {"is_flag": True, "help": "Show llama.cpp's log."},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "mode": {
        "type": click.Choice(MODES),
        "help": "smc and paper are approximate; exact and plain are not. [default: smc]",
    },
    "error_budget": {
        "type": float,
        "help": f"smc's divergence from the target, in nats a token. [default: {DEFAULT_ERROR_BUDGET}]",
    },
    "particles": {"type": int, "help": f"Candidate continuations. {PLANNED}"},
    "draft_tokens": {"type": int, "help": f"Drafted tokens a round. {PLANNED}"},
    "guard": {"type": float, "help": "How far a token may be over-proposed, from 1 to inf. [default: by the budget]"},
    "lag": {"type": int, "help": "Tokens that may stay undecided after a round. [default: 0; paper: any]"},
    "power": {"type": float, "help": "Aim at the whole reply's probability to this power. Slow. [default: 1]"},
    "temperature": {"type": float, "help": f"0 is greedy. [default: {Settings.temperature}]"},
    "top_k": {"type": int, "help": "Keep this many likeliest tokens. [default: 0, all]"},
    "top_p": {"type": float, "help": "Keep the likeliest tokens up to this mass. [default: 1]"},
    "min_p": {"type": float, "help": "Drop tokens under this share of the likeliest. [default: 0]"},
    "repeat_penalty": {"type": float, "help": "Divides the logits of recent tokens. [default: 1]"},
    "repeat_last_n": {
        "type": int,
        "help": f"How many tokens are recent; -1 for all. [default: {Settings.repeat_last_n}]",
    },
    "presence_penalty": {"type": float, "help": "Subtracted for a token that the reply has used. [default: 0]"},
    "frequency_penalty": {"type": float, "help": "Subtracted for each such use. [default: 0]"},
    "seed": {"type": int, "help": "Makes a reply repeatable."},
    "max_tokens": {"type": int, "help": "The longest reply."},
    "stop": {"multiple": True, "help": "End the reply at this text; may be repeated."},
}


def _add(command: Command, table: dict[str, dict[str, Any]]) -> Command:
    for name, details in reversed(table.items()):
        command = click.option("--" + name.replace("_", "-"), **details)(command)
    return command


def loading_options(command: Command) -> Command:
    text = "A pair from models.txt, a model from `list`, owner/repo:QUANT on the Hub, or a GGUF file."
    model = click.option("-m", "--model", metavar="NAME|PATH", help=f"{text} [default: {DEFAULT_MODEL}]")
    return model(_add(command, _LOADING))


def model_options(command: Command) -> Command:
    command = click.option("--think/--no-think", default=None, help="Let a reasoning model think, or not.")(command)
    command = click.option("--no-cache", "cache", flag_value=False, default=None, help="Read each prompt afresh.")(
        command
    )
    return loading_options(_add(command, SETTINGS))


def split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The given options as arguments of `load` and of `chat`. The settings are checked before anything loads."""
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    loading = {name: given.pop(name) for name in ("model", *_LOADING) if name in given}
    return loading, checked(given)


def checked(settings: dict[str, Any]) -> dict[str, Any]:
    Settings.of(**{name: value for name, value in settings.items() if name != "think"})
    return {name: value for name, value in settings.items() if value is not None}


def read_schema(text: str) -> Any:
    """The value of --schema: 'json', a schema, or a file that holds one."""
    if text == "json":
        return text
    return files.parse_json(text, "--schema") if text.lstrip().startswith("{") else files.read_json(Path(text))
