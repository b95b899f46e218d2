"""What a caller may set for one reply, and the limits of each setting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from .errors import InputError

MODES = ("smc", "exact", "paper", "plain")
SPECULATION = ("particles", "draft_tokens", "guard", "lag", "error_budget", "power")
KV_TYPES = ("f16", "q8_0", "q4_0")
DEFAULT_MODEL = "smollm2"
DEFAULT_CTX = 8192
DEFAULT_PARALLEL = 8
DEFAULT_ERROR_BUDGET = 0.03
MOST_ROWS = 960
MOST_STOPS, LONGEST_STOP = 64, 1024

# The lowest and highest value of each number. A setting whose lowest value is an int takes whole numbers only.
LIMITS: dict[str, tuple[float, float]] = {
    "particles": (1, 64),
    "draft_tokens": (1, 32),
    "guard": (1.0, math.inf),
    "lag": (0, 2**31),
    "error_budget": (0.0, 10.0),
    "power": (1.0, 64.0),
    "temperature": (0.0, 100.0),
    "top_k": (0, 2**31),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repeat_penalty": (0.01, 100.0),
    "repeat_last_n": (-1, 2**31),
    "presence_penalty": (-100.0, 100.0),
    "frequency_penalty": (-100.0, 100.0),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (1, 2**63 - 1),
    "logprobs": (0, 20),
}


def check_number(name: str, value: Any, lowest: float, highest: float) -> None:
    whole = isinstance(lowest, int)
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real) or not lowest <= value <= highest:  # type: ignore[operator]
        span = f"of at least {lowest:g}" if highest >= 2**31 and lowest >= -1 else f"from {lowest:g} to {highest:g}"
        raise InputError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r:.40}", name)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r:.40}", name)


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `chat` and `complete`; docs/usage.md describes each. None leaves it to the planner."""

    mode: str = "smc"
    particles: int | None = None
    draft_tokens: int | None = None
    guard: float | None = None
    lag: int | None = None
    error_budget: float | None = None
    power: float = 1.0

    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    max_tokens: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    cache: bool = True

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        """Settings from keywords, where None stands for the default."""
        if unknown := given.keys() - {entry.name for entry in fields(cls)}:
            raise InputError(f"there is no setting called {min(unknown)}", min(unknown))
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, MODES)
        for name, (lowest, highest) in LIMITS.items():
            if (value := getattr(self, name)) is not None:
                check_number(name, value, lowest, highest)
                # One type for each, or numba would compile its kernels again.
                object.__setattr__(self, name, type(lowest)(value))
        if 0 < self.temperature < 1e-4:
            object.__setattr__(self, "temperature", 0.0)
        if not isinstance(self.cache, bool):
            raise InputError("cache must be true or false", "cache")
        self._check_stop()
        self._check_bias()
        self._check_mode()

    def _check_stop(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) for text in stop):
            raise InputError("stop must be a string or a list of strings", "stop")
        if len(stop) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in stop):
            raise InputError(f"stop takes at most {MOST_STOPS} strings of {LONGEST_STOP} characters", "stop")
        object.__setattr__(self, "stop", tuple(filter(None, stop)))

    def _check_bias(self) -> None:
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias must map token ids to numbers", "logit_bias")
        for token, bias in self.logit_bias.items():
            check_number("logit_bias", token, 0, 2**31)
            check_number("logit_bias", bias, -100.0, 100.0)

    def _check_mode(self) -> None:
        if self.mode == "plain":
            return
        if (self.particles or 1) * ((self.draft_tokens or 0) + 1) > MOST_ROWS:
            raise InputError(f"particles × (draft_tokens + 1) must be at most {MOST_ROWS}", "draft_tokens")
        if self.power != 1 and self.mode == "exact":
            raise InputError("power needs weighted particles, which mode exact lacks; use smc or paper", "power")
        if self.power != 1 and self.lag is not None:
            raise InputError("power compares whole replies, so it takes no lag", "lag")


_SAME_IN_OLLAMA = ("temperature", "top_k", "top_p", "min_p", "seed", "stop", "repeat_penalty", "repeat_last_n")
OLLAMA_OPTIONS = {name: name for name in (*_SAME_IN_OLLAMA, "presence_penalty", "frequency_penalty")} | {
    "num_predict": "max_tokens"
}


def from_ollama(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our settings for Ollama's options, where a negative number switches a limit or the seed off."""
    settings = {
        OLLAMA_OPTIONS[key]: value for key, value in options.items() if key in OLLAMA_OPTIONS and value is not None
    }
    for name, off in (("max_tokens", 2**31), ("seed", None), ("top_k", 0)):
        if isinstance(value := settings.get(name), int) and (value < 0 or (name, value) == ("max_tokens", 0)):
            settings[name] = off
    return settings
