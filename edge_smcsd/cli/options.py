"""Options that several commands share: a flag for each setting."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from .. import files
from ..errors import EdgeError
from ..settings import ABOUT, DEFAULT_MODEL, Loading, Settings, main_type, parse, pick, with_defaults
from ..smc.method import Method, resolve

Command = TypeVar("Command", bound=Callable[..., Any])
_PYTHON_ONLY = ("logit_bias", "logprobs", "download", "remeasure")
_SPELLING: dict[str, Any] = {"rpc": {"metavar": "HOST:PORT,..."}, "stop": {"multiple": True}}


def _flag_types(group: type) -> dict[str, Any]:
    kinds = {name: main_type(name) for name in group.__annotations__ if name not in _PYTHON_ONLY}
    return {
        name: click.Choice(get_args(kind)) if get_origin(kind) is Literal else str if get_origin(kind) else kind
        for name, kind in kinds.items()
    }


SETTINGS = _flag_types(Settings) | {"think": bool}  # those that a chat may change


def _add(command: Command, group: type) -> Command:
    for name, kind in reversed(_flag_types(group).items()):
        flag = name.replace("_", "-")
        flags, text = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}", str(ABOUT[name])
        command = click.option(
            *["-s"] * (name == "system"), flags, type=kind, default=None, help=text, **_SPELLING.get(name, {})
        )(command)
    return command


def loading_options(command: Command) -> Command:
    text = "A pair from models.txt, a model from `list`, owner/repo:QUANT on the Hub, or a GGUF file."
    model = click.option("-m", "--model", metavar="NAME|PATH", help=f"{text} [default: {DEFAULT_MODEL}]")
    text = "The draft model, or 'none'. [default: the pair's, or the best on the disk]"
    return model(click.option("--draft", metavar="NAME|PATH", help=text)(_add(command, Loading)))


def model_options(command: Command) -> Command:
    command = click.option("--think/--no-think", default=None, help="Let a reasoning model think, or not.")(command)
    return loading_options(_add(command, Settings))


def split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The given options as arguments of `load` and of `chat`. The settings are checked before anything loads."""
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    loading = {name: given.pop(name) for name in ("model", "draft", *Loading.__annotations__) if name in given}
    resolve(pick(Settings, given))
    return loading, given


def for_one_user(loading: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A recurrent model sets memory aside for each parallel reply or particle, so ask for no more than will be used."""
    method = Method.of(with_defaults(pick(Settings, settings)))
    return {"parallel": settings.get("particles") or method.particles or 1, **loading}


def checked(settings: dict[str, Any]) -> dict[str, Any]:
    """A conversation's settings, each by itself: one that clashes with another can still be loaded and changed."""
    parse(Settings, {name: value for name, value in settings.items() if name != "think"})
    return {name: value for name, value in settings.items() if value is not None}


def require(module: str, feature: str) -> None:
    if not find_spec(module):
        raise EdgeError(f"{feature} needs {module}; install the evaluate extra, as with pip install '.[evaluate]'")


def read_schema(text: str) -> Any:
    """The value of --schema: 'json', a schema, or a file that holds one."""
    if text == "json":
        return text
    return files.parse_json(text, "--schema") if text.lstrip().startswith("{") else files.read_json(Path(text))
