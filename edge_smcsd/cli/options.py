"""Options that several commands share: a flag for each setting."""

import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from .. import files
from ..errors import EdgeError, InputError
from ..llama.gguf.adapter import from_anywhere
from ..models.pairs import set_up_of
from ..settings import (
    ABOUT,
    DEFAULT_MODEL,
    LISTS,
    Constraints,
    Loading,
    Rules,
    Sampling,
    Settings,
    Speculation,
    main_type,
    parse,
    pick,
    with_defaults,
)
from ..smc.method import Method, resolve
from .grouping import USUAL, GroupedOption

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]
_PYTHON_ONLY = ("logit_bias", "logprobs", "download", "remeasure")
_EVERYDAY = ("system", "mode", "temperature", "max_tokens", "ctx")  # they come first in --help
CHOOSING = "Choosing among candidates"
_HEADINGS = {Sampling: "Sampling", Speculation: "Speculation", Constraints: "Constraints", Rules: CHOOSING}
_OTHER_HEADING = "Memory, devices and caches"
_SHORT_FLAGS = {"system": ["-s"]}
_SPELLING: dict[str, Any] = {
    "rpc": {"metavar": "HOST:PORT,..."},
    "lora": {"metavar": "FILE[:SCALE]", "multiple": True},
    "mmproj": {"metavar": "FILE"},
    "grammar": {"metavar": "FILE|TEXT"},
    **{name: {"multiple": True} for name in LISTS},
}


def _flag_type(name: str) -> Any:
    kind = main_type(name)
    if get_origin(kind) is Literal:
        return click.Choice(get_args(kind))
    return str if get_origin(kind) else kind  # a list is typed as text


def _flag_names(*groups: type) -> list[str]:
    return [name for group in groups for name in group.__annotations__ if name not in _PYTHON_ONLY]


SETTINGS = {name: _flag_type(name) for name in _flag_names(Settings)} | {"think": bool}  # those that a chat may change


def _heading(name: str) -> str:
    if name in _EVERYDAY:
        return USUAL
    return next((text for group, text in _HEADINGS.items() if name in group.__annotations__), _OTHER_HEADING)


def _option(name: str) -> Decorator:
    kind = _flag_type(name)
    flag = name.replace("_", "-")
    return click.option(
        *_SHORT_FLAGS.get(name, ()),
        f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}",
        cls=GroupedOption,
        heading=_heading(name),
        type=kind,
        default=None,
        help=str(ABOUT[name]),
        **_SPELLING.get(name, {}),
    )


def _options(*groups: type) -> list[Decorator]:
    names = _flag_names(*groups)
    everyday = [name for name in _EVERYDAY if name in names]
    return [_option(name) for name in dict.fromkeys(everyday + names)]


def decorated(command: Command, decorators: Sequence[Decorator]) -> Command:
    """As if they stood above it, in this order."""
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


_MODEL = click.option(
    "-m",
    "--model",
    metavar="NAME|PATH",
    help=f"A name from `list`, owner/repo:QUANT on the Hub, or a GGUF file. [default: {DEFAULT_MODEL}]",
)
_DRAFT = click.option(
    "--draft", metavar="NAME|PATH", help="The draft model, or 'none'. [default: the pair's, or the best on the disk]"
)
_THINK = click.option("--think/--no-think", default=None, help="Let a reasoning model think, or not.")
_NO_SAVE = click.option(
    "--no-save",
    is_flag=True,
    envvar="EDGE_SMCSD_NO_SAVE",
    show_envvar=True,
    help="Keep nothing that is written: no conversation, no typed lines and no prompts on the disk.",
)


def loading_options(command: Command) -> Command:
    return decorated(command, [_MODEL, _DRAFT, *_options(Loading)])


def set_up_options(command: Command) -> Command:
    return decorated(command, [_MODEL, _DRAFT, *_options(Sampling, Settings, Loading), _THINK])


def model_options(command: Command) -> Command:
    return decorated(command, [set_up_options, _NO_SAVE])


def split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The given options as arguments of `load` and of `chat`. The settings are checked before anything loads."""
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    loading = {name: given.pop(name) for name in ("model", "draft", *Loading.__annotations__) if name in given}
    if "lora" in loading:
        loading["lora"] = from_anywhere(loading["lora"])
    if given.pop("no_save", False):
        loading["disk_cache"] = 0
    if len(given.get("choices", ())) == 1:  # it lists them, with commas
        given["choices"] = given["choices"][0]
    if "grammar" in given:
        given["grammar"] = read_grammar(given["grammar"])
    resolve(pick(Settings, given))
    return loading, given


def for_one_user(loading: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A recurrent model sets memory aside for each parallel reply or particle, so ask for no more than will be used."""
    set_up = set_up_of(loading.get("model", DEFAULT_MODEL))
    expected = pick(Settings, set_up) | pick(Settings, settings)
    method = Method.of(with_defaults(expected))
    return {"parallel": set_up.get("parallel") or expected.get("particles") or method.particles or 1, **loading}


def checked(settings: dict[str, Any]) -> dict[str, Any]:
    """A conversation's settings, each by itself: one that clashes with another can still be loaded and changed."""
    parse(Settings, {name: value for name, value in settings.items() if name != "think"})
    return {name: value for name, value in settings.items() if value is not None}


def require(module: str, feature: str) -> None:
    if not find_spec(module):
        raise EdgeError(f"{feature} needs {module}; install the evaluate extra, as with pip install '.[evaluate]'")


def check_plot(path: Path) -> None:
    from ..evaluate.plot import FORMATS

    if path.suffix not in FORMATS:
        raise InputError(f"--plot takes a file that ends in {', '.join(FORMATS)}")
    require("matplotlib", "--plot")


def read_grammar(text: str) -> str:
    """The value of --grammar: a grammar, or a file that holds one."""
    if re.search(r"::=|(?m:^\s*start\s*:)", text):
        return text
    grammar = files.read_text(Path(text))
    if not grammar.strip():
        raise InputError(f"{text} holds no grammar")
    return grammar


def read_schema(text: str) -> Any:
    """The value of --schema: 'json', a schema, or a file that holds one."""
    if text == "json":
        return text
    if text.lstrip().startswith("{"):
        return files.parse_json(text, "--schema")
    return files.read_json(Path(text))
