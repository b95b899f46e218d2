"""Each setting, declared once. The flags, the server's fields, the typed signatures and `help()` derive from here."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from types import UnionType
from typing import Annotated, Any, Literal, TypedDict, Union, cast, get_args, get_origin, get_type_hints

from annotated_types import GroupedMetadata, Interval, MaxLen

from .errors import InputError

DEFAULT_MODEL = "smollm2"
EMBEDDING_MODEL = "all-minilm"
RERANKING_MODEL = "ms-marco-minilm"
SEEING_MODEL = "smolvlm"
DEFAULT_ERROR_BUDGET = 0.06
DEFAULT_CANDIDATES = 8
MOST_ROWS = 960
LONGEST_PATTERN = 4096  # characters
LEAST_TEMPERATURE = 1e-4  # any lower one is greedy
LONGEST_TEXT = 1024  # characters, in a list of texts
MOST_BIAS = 100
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


Texts = Sequence[Annotated[str, MaxLen(LONGEST_TEXT)]]
PathOrName = str | os.PathLike[str]
Mode = Literal["smc", "exact", "paper", "plain"]


class Speculation(TypedDict, total=False):
    mode: Annotated[
        Mode | None,
        About("smc and paper are approximate. The default is exact, or smc on a GPU with many cheap rows."),
    ]
    error_budget: Annotated[
        float | None,
        About(f"smc's error in nats a token; {DEFAULT_ERROR_BUDGET} unless it or a guard is given.", limits=(0, 10)),
    ]
    particles: Annotated[
        int | None,
        About(
            f"Candidate continuations: planned unless given, or up to {DEFAULT_CANDIDATES} for a check or a vote.",
            limits=(1, 64),
        ),
    ]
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
    stop: Annotated[Texts, MaxLen(64), About("End the reply at any such text.", default=())]


class Constraints(TypedDict, total=False):
    """They hold while a reply is written."""

    choices: Annotated[Texts, MaxLen(4096), About("Answer with one of these texts, as in yes,no.", default=())]
    regex: Annotated[Annotated[str, MaxLen(2**16)] | None, About("The whole answer matches this regular expression.")]
    grammar: Annotated[Annotated[str, MaxLen(2**18)] | None, About("The answer follows this grammar, in GBNF or Lark.")]
    banned_strings: Annotated[Texts, MaxLen(4096), About("Never write any such text, in any case.", default=())]
    reasoning_budget: Annotated[int | None, About("End the reasoning after this many tokens.", limits=(0, MANY))]


class Rules(TypedDict, total=False):
    """They choose among several candidates."""

    contains: Annotated[Texts, MaxLen(64), About("The answer must hold each such text, in any case.", default=())]
    excludes: Annotated[Texts, MaxLen(64), About("The answer must hold no such text, in any case.", default=())]
    min_words: Annotated[int | None, About("The answer's fewest words.", limits=(0, MANY))]
    max_words: Annotated[int | None, About("The answer's most words.", limits=(1, MANY))]
    min_lines: Annotated[int | None, About("The answer's fewest lines, not counting blank ones.", limits=(0, MANY))]
    max_lines: Annotated[int | None, About("The answer's most lines, likewise.", limits=(1, MANY))]
    pattern: Annotated[str | re.Pattern[str] | None, About("This regular expression must be found in the answer.")]
    ending: Annotated[str | None, About("The answer must end with this text.")]
    vote: Annotated[
        str | re.Pattern[str] | Callable[[str], Any] | None,
        About("Take the commonest answer: a 'number', the 'text', a schema's field, or a regular expression's match."),
    ]


class Settings(Speculation, Sampling, Constraints, Rules, total=False):
    """The keyword arguments of `chat` and `complete`."""

    max_tokens: Annotated[int | None, About("The longest reply.", limits=(1, 2**63 - 1))]
    logit_bias: Annotated[
        Mapping[Any, Annotated[float, Interval(ge=-MOST_BIAS, le=MOST_BIAS)]],
        About("What to add to the logits of these token ids, or of these texts' tokens: -100 to 100.", default={}),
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
    chat_template: Annotated[PathOrName | None, About("A Jinja file or 'chatml', to replace its own.")]
    lora: Annotated[
        PathOrName | Sequence[PathOrName] | None, About("A LoRA adapter in GGUF, for the target; may be repeated.")
    ]
    mmproj: Annotated[PathOrName | None, About("The projector for pictures and sounds, or 'none'; found unless given.")]
    image_tokens: Annotated[
        int | None,
        About("The most tokens for a picture, usually 1024. Fewer are quicker, and show less.", limits=(16, 16384)),
    ]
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
MODES = get_args(Mode)
KV_TYPES = get_args(TYPES["kv_type"])
LISTS = ("stop", "choices", "banned_strings", "contains", "excludes")  # of texts
FORMS = ("choices", "regex", "grammar")  # of an answer, as a schema is one


def main_type(name: str) -> Any:
    """`int` for `int | None`."""
    return get_args(TYPES[name])[0] if get_origin(TYPES[name]) in (Union, UnionType) else TYPES[name]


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
    span = f"of at least {lowest:g}" if unbounded else f"from {lowest:g} to {highest:.10g}"
    kind = "whole number" if main_type(name) is int else "number"
    return InputError(f"{name} must be a {kind} {span}, not {value!r:.40}", name)


def _biased(key: Any) -> int | str:
    """JSON's keys are all texts, so one that reads as a number is a token id."""
    is_number = isinstance(key, str) and re.fullmatch(r"[-+]?[0-9]{1,20}(\.0*)?", key)
    if is_number or (isinstance(key, float) and key.is_integer()):
        key = int(float(key))
    if isinstance(key, Integral) and 0 <= int(key) <= MANY:
        return int(key)
    if isinstance(key, str) and 0 < len(key) <= LONGEST_TEXT:
        return key
    wanted = f"a token id, or a text of 1 to {LONGEST_TEXT} characters"
    raise InputError(f"logit_bias: each key must be {wanted}, not {key!r:.40}", "logit_bias")


def _biases(given: Any) -> Any:
    """It may be llama-server's list of pairs, where false stands for the lowest."""
    if isinstance(given, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given):
        pairs = given
        for key, _ in pairs:
            if isinstance(key, str) and not isinstance(_biased(key), str):
                raise InputError(f"logit_bias: give the ids of the tokens of a number, not {key!r}", "logit_bias")
    elif isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        return given
    return {_biased(key): -MOST_BIAS if bias is False else bias for key, bias in pairs}


def _valid(name: str, value: Any) -> Any:
    limits = ABOUT[name].limits
    if limits and isinstance(value, bool):
        raise _out_of_range(name, value, limits)
    if name == "choices" and isinstance(value, str):
        value = [choice.strip() for choice in value.split(",") if choice.strip()]
    if name in LISTS and isinstance(value, str):
        value = [value]
    if name == "logit_bias":
        value = _biases(value)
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
    settings["banned_strings"] = tuple(filter(None, settings["banned_strings"]))
    if settings["temperature"] < LEAST_TEMPERATURE:
        settings["temperature"] = 0.0
    return settings


def has_rules(settings: Mapping[str, Any]) -> bool:
    """A vote counts as one."""
    return any(settings.get(name) for name in Rules.__annotations__)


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
