"""Every mode as a setting of the one engine."""

import math
from dataclasses import dataclass

from ..settings import DEFAULT_ERROR_BUDGET, Settings

PAPER_PARTICLES = PAPER_DEPTH = 8
LOOSEST_GUARD = 16.0


@dataclass(frozen=True)
class Method:
    particles: int | None = None
    depth: int | None = None
    guard: float = 1.0  # under a budget, the loosest that the controller may go
    budget: float | None = None
    lag: float = 0
    power: float = 1.0

    @classmethod
    def of(cls, settings: Settings) -> "Method":
        particles, depth, power = settings["particles"], settings["draft_tokens"], settings["power"]
        lag = settings["lag"]
        if settings["mode"] == "plain":
            return cls(particles=1, depth=0)
        if settings["mode"] == "paper":
            depth = depth or PAPER_DEPTH
            return cls(particles or PAPER_PARTICLES, depth, math.inf, None, math.inf if lag is None else lag, power)
        if power != 1:
            # Particles must stay equally long, so nothing may be refused: draw from the target, or without a guard.
            return cls(particles or PAPER_PARTICLES, depth or 0, math.inf, None, math.inf, power)
        if settings["mode"] == "exact" or settings["error_budget"] == 0:
            return cls(particles, depth)
        unasked = settings["guard"] is None and settings["error_budget"] is None
        budget = DEFAULT_ERROR_BUDGET if unasked else settings["error_budget"]
        guard = settings["guard"] or LOOSEST_GUARD
        if budget is not None:
            guard = min(guard, LOOSEST_GUARD)
        if guard == math.inf:  # nothing is refused, so the planner would have nothing to learn from
            return cls(particles or PAPER_PARTICLES, depth or PAPER_DEPTH, guard, None, lag or 0)
        return cls(particles, depth, guard, budget, lag or 0)

    @property
    def guarded(self) -> bool:
        return self.guard < math.inf
