"""Each setting, declared once. The flags, the server's fields, the typed signatures and `help()` derive from here."""

import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from types import UnionType
from typing import Annotated, Any, Literal, TypedDict, cast, get_args, get_type_hints

from annotated_types import GroupedMetadata, Interval, MaxLen

from .errors import InputError

DEFAULT_MODEL = "smollm2"
EMBEDDING_MODEL = "all-minilm"
DEFAULT_ERROR_BUDGET = 0.06
MOST_ROWS = 960
LEAST_TEMPERATURE = 1e-4  # any lower one is greedy
MANY = 2**31


@dataclass(frozen=True)
class About(GroupedMetadata):
    help: str
    default: Any = None
    limits: tuple[float, float] | None = None

    def __iter__(self) -> Iterator[object]:
        """The limits, as pydantic reads them."""
        if self.limits:
            lowest, highest = self.limits
            yield from Interval(ge=lowest, le=highest)

    def __str__(self) -> str:
        return self.help if self.default in (None, (), {}) else f"{self.help} [default: {self.default}]"


class Speculation(TypedDict, total=False):
    mode: Annotated[
        Literal["smc", "exact", "paper", "plain"],
        About("smc and paper are approximate; exact and plain are not.", default="smc"),
    ]
    error_budget: Annotated[
        float | None,
        About(f"smc's error in nats a token; {DEFAULT_ERROR_BUDGET} unless it or a guard is given.", limits=(0, 10)),
    ]
    particles: Annotated[int | None, About("Candidate continuations; planned unless given.", limits=(1, 64))]
    draft_tokens: Annotated[int | None, About("Drafted tokens a round; planned unless given.", limits=(1, 32))]
    guard: Annotated[float | None, About("How far a token may be over-proposed, from 1 to inf.", limits=(1, math.inf))]
    lag: Annotated[int | None, About("Tokens that may stay undecided: 0 unless given, any in paper.", limits=(0, MANY))]
    power: Annotated[
        float, About("Aim at the whole reply's probability to this power. Slow.", default=1.0, limits=(1, 64))
    ]


class Sampling(TypedDict, total=False):
    temperature: Annotated[float, About("0 is greedy.", default=0.7, limits=(0, 100))]
    top_k: Annotated[int, About("Keep this many likeliest tokens; 0 keeps all.", default=0, limits=(0, MANY))]
    top_p: Annotated[float, About("Keep the likeliest tokens up to this mass.", default=1.0, limits=(0, 1))]
    min_p: Annotated[float, About("Drop tokens under this share of the likeliest.", default=0.0, limits=(0, 1))]
    repeat_penalty: Annotated[float, About("Divides the logits of recent tokens.", default=1.0, limits=(0.01, 100))]
    repeat_last_n: Annotated[int, About("How many tokens are recent; -1 for all.", default=64, limits=(-1, MANY))]
    presence_penalty: Annotated[
        float, About("Subtracted for a token that the reply has used.", default=0.0, limits=(-100, 100))
    ]
    frequency_penalty: Annotated[float, About("Subtracted for each such use.", default=0.0, limits=(-100, 100))]
    seed: Annotated[int | None, About("Makes a reply repeatable.", limits=(-(2**63), 2**64 - 1))]
    stop: Annotated[
        Sequence[Annotated[str, MaxLen(1024)]], MaxLen(64), About("End the reply at any such text.", default=())
    ]


class Settings(Speculation, Sampling, total=False):
    """The keyword arguments of `chat` and `complete`."""

    max_tokens: Annotated[int | None, About("The longest reply.", limits=(1, 2**63 - 1))]
    logit_bias: Annotated[
        Mapping[Annotated[int, Interval(ge=0, le=MANY)], Annotated[float, Interval(ge=-100, le=100)]],
        About("What to add to the logits of these token ids, from -100 to 100.", default={}),
    ]
    logprobs: Annotated[int | None, About("Report each token's logprob, and this many alternatives.", limits=(0, 20))]
    cache: Annotated[bool, About("Reuse a cached prefix of the prompt, and keep this one for later.", default=True)]


class Loading(TypedDict, total=False):
    ctx: Annotated[int | None, About("Context window in tokens, if the model allows.", default=8192, limits=(8, 2**24))]
    threads: Annotated[
        int | None, About("CPU threads; the physical cores that we may use by default.", limits=(1, 512))
    ]
    gpu_layers: Annotated[
        int | None, About("Layers of each model on the GPU; -1 for all.", default=-1, limits=(-1, 9999))
    ]
    kv_type: Annotated[
        Literal["f16", "q8_0", "q4_0"], About("The KV cache's type; q8_0 halves its memory.", default="f16")
    ]
    kernels: Annotated[Literal["auto", "off"], About("Our CPU kernels for few rows.", default="auto")]
    parallel: Annotated[int | None, About("Most replies decoded at once.", default=8, limits=(1, 64))]
    disk_cache: Annotated[
        float, About("GB of long prompts to keep on the disk; 0 keeps none.", default=5.0, limits=(0, 10_000))
    ]
    rpc: Annotated[str | Sequence[str] | None, About("Spread the target over these llama.cpp RPC workers.")]
    chat_template: Annotated[str | os.PathLike[str] | None, About("A Jinja file or 'chatml', to replace its own.")]
    system: Annotated[str | None, About("The system prompt.")]
    verbose: Annotated[bool, About("Show llama.cpp's log.", default=False)]
    download: Annotated[bool, About("Fetch the files that are missing.", default=True)]
    remeasure: Annotated[bool, About("Measure the cost tables again.", default=False)]


class LoadOptions(Loading, Settings, total=False):
    """The keyword arguments of `load`."""


_HINTS = get_type_hints(LoadOptions, include_extras=True)
ABOUT: dict[str, About] = {name: hint.__metadata__[-1] for name, hint in _HINTS.items()}
DEFAULTS = {name: about.default for name, about in ABOUT.items()}
TYPES = get_type_hints(LoadOptions)
MODES = get_args(TYPES["mode"])
KV_TYPES = get_args(TYPES["kv_type"])


def main_type(name: str) -> Any:
    """`int` for `int | None`."""
    return get_args(TYPES[name])[0] if isinstance(TYPES[name], UnionType) else TYPES[name]


def pick(group: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The given values that belong to this group of settings, unchecked."""
    return {name: value for name, value in given.items() if name in group.__annotations__ and value is not None}


@functools.cache
def _validator(name: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(_HINTS[name]).validate_python


def _out_of_range(name: str, value: Any, limits: tuple[float, float]) -> InputError:
    lowest, highest = limits
    unbounded = highest >= MANY and lowest >= -1
    span = f"of at least {lowest:g}" if unbounded else f"from {lowest:g} to {highest:g}"
    kind = "whole number" if main_type(name) is int else "number"
    return InputError(f"{name} must be a {kind} {span}, not {value!r:.40}", name)


def _valid(name: str, value: Any) -> Any:
    limits = ABOUT[name].limits
    if limits and isinstance(value, bool):
        raise _out_of_range(name, value, limits)
    if name == "stop" and isinstance(value, str):
        value = [value]
    if isinstance(value, Integral):
        value = int(value)  # pydantic would read a NumPy integer as a float, and so round a seed
    try:
        return _validator(name)(value)
    except ValueError as invalid:
        if limits:
            raise _out_of_range(name, value, limits) from None
        cause = cast(Any, invalid).errors()[0]["msg"]
        raise InputError(f"{name}: {cause}", name) from None


def parse(group: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The given values, each within its limits and of its own type. None stands for the default, and is left out."""
    if unknown := given.keys() - group.__annotations__.keys():
        raise InputError(f"there is no setting called {min(unknown)}", min(unknown))
    return {name: _valid(name, value) for name, value in pick(group, given).items()}


def with_defaults(given: Mapping[str, Any]) -> Settings:
    """All of a reply's settings, each checked by itself. `smc.method.resolve` also checks them against each other."""
    defaults = {name: DEFAULTS[name] for name in Settings.__annotations__}
    settings = cast(Settings, defaults | parse(Settings, given))
    settings["stop"] = tuple(filter(None, settings["stop"]))
    if settings["temperature"] < LEAST_TEMPERATURE:
        settings["temperature"] = 0.0
    return settings


OLLAMA_OPTIONS = {name: name for name in Sampling.__annotations__} | {"num_predict": "max_tokens"}  # with our names
_SWITCHED_OFF = {"max_tokens": MANY, "seed": None, "top_k": 0}


def from_ollama(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our settings for Ollama's options, where a negative number switches a limit or the seed off."""
    settings = pick(Settings, {ours: options.get(theirs) for theirs, ours in OLLAMA_OPTIONS.items()})
    for name, off in _SWITCHED_OFF.items():
        value = settings.get(name)
        if not isinstance(value, int | float):
            continue
        if value < 0 or (name == "max_tokens" and value == 0):
            settings[name] = off
    return settings
