"""What each mode means. All are settings of the one engine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import InputError
from ..settings import DEFAULT_CANDIDATES, DEFAULT_ERROR_BUDGET, FORMS, MOST_ROWS, Settings, has_rules, with_defaults

PAPER_PARTICLES = 8
PAPER_DEPTH = 8
LOOSEST_GUARD = 16.0


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What the loaded models can do. The defaults hold no mode back."""

    has_draft: bool = True
    draft_is_head: bool = False
    draft_is_blind: bool = False  # to a picture or a sound in the prompt
    leniency_pays: bool = True  # smc should be at least a tenth faster than exact
    recurrent: bool = False
    most_particles: int | None = None


@dataclass(frozen=True, kw_only=True)
class Method:
    mode: str = "exact"  # the one that runs, which the models may have made another than was asked for
    particles: int | None = None  # None leaves them to the planner
    depth: int | None = None  # likewise
    guard: float = 1.0  # under a budget, the loosest that the controller may go
    budget: float | None = None
    lag: float = 0
    power: float = 1.0
    candidates: int = 0  # the most that a search may write; 0 if the reply is none

    @classmethod
    def of(cls, settings: Settings, capabilities: Capabilities | None = None, checked: bool = False) -> "Method":
        """As near to the settings as these models allow. `checked`: the reply has a check of the caller's own."""
        if checked or has_rules(settings):
            return _search(settings)
        capabilities = capabilities or Capabilities()
        method = _method(_mode_that_runs(settings, capabilities), settings)
        if capabilities.draft_is_blind and method.power != 1:
            method = replace(method, depth=0)  # as power runs by default, with every token drawn from the target
        most = capabilities.most_particles
        if most is None or method.particles is None or method.particles <= most:
            return method
        if method.power != 1:
            advice = f"for power, load it with --parallel {method.particles}"
            raise InputError(f"a recurrent model holds {most} particles; {advice}", "power")
        return replace(method, particles=most)

    @property
    def guarded(self) -> bool:
        return self.guard < math.inf


def _search(settings: Settings) -> Method:
    """It is lossless, and so within any budget: weights for a draft's errors would soon leave a single candidate."""
    clashes = {"mode": settings["mode"] == "paper", "lag": settings["lag"] is not None, "power": settings["power"] != 1}
    for name, clashing in clashes.items():
        if clashing:
            asked = "mode paper" if name == "mode" else name
            raise InputError(f"a check, a rule or a vote weighs the particles itself, so it takes no {asked}", name)
    is_greedy = settings["temperature"] == 0  # then all would be the same
    candidates = 1 if is_greedy else settings["particles"] or DEFAULT_CANDIDATES
    if settings["mode"] == "plain":
        return Method(mode="plain", depth=0, candidates=candidates)
    return Method(mode="exact", depth=settings["draft_tokens"], candidates=candidates)


def _sets_no_leniency(settings: Settings) -> bool:
    return settings["guard"] is None and settings["error_budget"] is None


def _default_mode(settings: Settings, capabilities: Capabilities) -> str:
    """smc may cost answers a few points, so it must be worth that, or be asked for by a setting of its own."""
    is_asked_for = not _sets_no_leniency(settings) or settings["lag"] is not None or settings["power"] != 1
    return "smc" if is_asked_for or capabilities.leniency_pays else "exact"


def _mode_that_runs(settings: Settings, capabilities: Capabilities) -> str:
    mode = settings["mode"] or _default_mode(settings, capabilities)
    if mode == "paper" and not capabilities.has_draft:
        if not capabilities.recurrent:
            raise InputError("mode paper needs a draft model; give one with --draft", "mode")
        return "plain"
    if mode == "smc" and capabilities.draft_is_head and _sets_no_leniency(settings) and settings["power"] == 1:
        return "exact"  # what a head's errors do to answers has not been measured
    if mode in ("smc", "paper") and capabilities.draft_is_blind and settings["power"] == 1:
        return "exact"  # leniency lets it say what it cannot know; docs/images.md has the figures
    return mode


def _method(mode: str, settings: Settings) -> Method:
    if mode == "plain":
        return Method(mode=mode, particles=1, depth=0)
    particles = settings["particles"]
    depth = settings["draft_tokens"]
    lag = settings["lag"]
    # Where nothing is refused, the planner has nothing to learn from, so the paper's sizes stand in for its choice.
    unguarded = Method(
        mode=mode,
        particles=particles or PAPER_PARTICLES,
        depth=depth or PAPER_DEPTH,
        guard=math.inf,
        lag=math.inf if lag is None else lag,
        power=settings["power"],
    )
    if mode == "paper":
        return unguarded
    if settings["power"] != 1:
        # Particles must stay equally long, so nothing may be refused: draw from the target, or without a guard.
        return replace(unguarded, depth=depth or 0)
    if mode == "exact" or settings["error_budget"] == 0:
        return Method(mode=mode, particles=particles, depth=depth)

    budget = DEFAULT_ERROR_BUDGET if _sets_no_leniency(settings) else settings["error_budget"]
    guard = settings["guard"] or LOOSEST_GUARD
    if budget is not None:
        guard = min(guard, LOOSEST_GUARD)
    if guard == math.inf:
        return replace(unguarded, lag=lag or 0)
    return Method(mode=mode, particles=particles, depth=depth, guard=guard, budget=budget, lag=lag or 0)


def resolve(given: Mapping[str, Any]) -> Settings:
    """All of a reply's settings, checked against each other."""
    settings = with_defaults(given)
    _check_demands(settings)
    if has_rules(settings):
        _search(settings)
    if settings["mode"] == "plain":
        return settings
    rows = (settings["particles"] or 1) * ((settings["draft_tokens"] or 0) + 1)
    if rows > MOST_ROWS:
        raise InputError(f"particles × (draft_tokens + 1) must be at most {MOST_ROWS}", "draft_tokens")
    if settings["power"] != 1:
        _check_power(settings)
    return settings


def _check_demands(settings: Mapping[str, Any]) -> None:
    forms = [name for name in FORMS if settings[name]]
    if len(forms) > 1:
        raise InputError(f"an answer has one form, so give {forms[0]} or {forms[1]}, not both", forms[1])
    for unit in ("words", "lines"):
        most = settings[f"max_{unit}"]
        if most and (settings[f"min_{unit}"] or 0) > most:
            raise InputError(f"min_{unit} is over max_{unit}", f"min_{unit}")


def _check_power(settings: Settings) -> None:
    if settings["lag"] is not None:
        raise InputError("power compares whole replies, so it takes no lag", "lag")
    if settings["mode"] == "exact":
        raise InputError("power needs weighted particles, which mode exact lacks; use smc or paper", "power")
    if settings["mode"] == "paper":
        return
    budget = settings["error_budget"]
    if budget == 0:
        raise InputError("power is approximate, and an error_budget of 0 means exact; drop one of them", "power")
    finite_guard = settings["guard"] not in (None, math.inf)
    if settings["draft_tokens"] and (budget or finite_guard):
        raise InputError(f"power with draft_tokens is unguarded, and takes no {'error_budget' if budget else 'guard'}")
