"""Chooses each round's trie from cost tables and survival rates. It reads no clock, so a seed reproduces a reply."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..proposers import draft_window
from .acceptance import Survival, with_draws
from .costs import Profile

WIDTHS = (1, 2, 4, 8, 16)
DEEPEST = 16
LEAST_GAIN = 1.04  # over plain decoding, to allow for the model's optimism
WIDER_GAIN = 1.03  # what each doubling of the particles must win
COLLAPSE_PRICE = 0.1  # the share of speed given up for more particles when the weights collapse wholly
BLOCK_GAIN = 0.16  # how often a surviving token redeems a miss, when a single chain is judged as a block
STEP_SECONDS = 3e-4  # our own work for a level of the trie
GRAMMAR_SECONDS = 3e-4  # a node's mask
EXPECTED_TOKENS = 64  # a reply is taken to go on for this many tokens more than it has already


class Situation(NamedTuple):
    """What a round's costs depend on, beside the trie."""

    context: int = 0
    replies: int = 1
    constrained: bool = False
    skipped: int = 0  # tokens of the context that the draft does not see

    @property
    def draft_context(self) -> int:
        return max(0, self.context - self.skipped)


class Shape(NamedTuple):
    particles: int
    depth: int
    tokens: float  # expected in a round
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def _target_cost(profile: Profile, situation: Situation, rows: float) -> float:
    return (
        profile.target.batch(rows, situation.context, situation.replies)
        + rows * situation.constrained * GRAMMAR_SECONDS
    )


def _draft_cost(profile: Profile, situation: Situation, rows: float) -> float:
    draft = profile.draft
    return STEP_SECONDS + (draft.batch(rows, situation.draft_context, situation.replies) if draft else 0.0)


def plain_shape(profile: Profile, situation: Situation) -> Shape:
    return Shape(1, 0, 1.0, _target_cost(profile, situation, 1))


@functools.lru_cache(maxsize=4096)
def best_depth(
    profile: Profile, situation: Situation, survival: float, particles: int, depth: int | None = None
) -> Shape:
    """The fastest trie of this many particles. The worse the draft, the sooner its draws part ways."""
    shapes = []
    tokens = rows = reach = width = 1.0
    together, drafting = float(particles), 0.0
    for level in range(1, (depth or DEEPEST) + 1):
        drafting += _draft_cost(profile, situation, width)
        reach *= with_draws(survival, together) if particles > 1 else survival * (1 + BLOCK_GAIN * (1 - survival))
        together = 1 + (together - 1) * survival
        width = particles - (particles - width) * (1 - 0.55 * (1 - survival))
        tokens, rows = tokens + reach, rows + width
        shapes.append(Shape(particles, level, tokens, drafting + _target_cost(profile, situation, rows)))
    return shapes[-1] if depth else max(shapes, key=lambda shape: shape.rate)


@dataclass(frozen=True)
class Plan:
    """One round's limits, and the test of whether growing further pays."""

    particles: int
    depth: int
    drafts: bool  # whether the draft model runs; the context may propose without it
    profile: Profile
    situation: Situation
    survival: float
    rate: float = 0.0  # tokens a second that extra time must earn; at 0 everything pays

    def pays(self, gain: float, rows: int, width: int = 1, draft_step: bool = False, onward: float = 0.0) -> bool:
        """Whether `width` more rows, worth `gain` tokens, repay their time, by themselves or with a few levels more.

        `onward` is the survival at those levels, where it is known to be above the usual.
        """
        if not self.rate:
            return True
        profile, situation = self.profile, self.situation
        step = _draft_cost(profile, situation, width) if self.drafts else STEP_SECONDS
        spent = (step if draft_step or not self.drafts else 0.0) - _target_cost(profile, situation, rows)
        earned = 0.0
        for levels in range(1, 5):
            earned += gain
            if earned > self.rate * (spent + _target_cost(profile, situation, rows + levels * width)):
                return True
            gain, spent = gain * max(self.survival, onward), spent + step
        return False

    def context_suffices(self, reach: float, survival: float) -> bool:
        """Whether a guess from the context is so sure that a draft step would not repay its time."""
        if not self.drafts:
            return True
        # A draft recovers about half of a guess's misses, and each is worth the tokens that follow it too.
        recovered = max(self.survival, (1 + survival) / 2) - survival
        return reach * recovered * 2.5 < self.rate * _draft_cost(self.profile, self.situation, 1)


class Planner:
    """Plans one reply."""

    def __init__(self, profile: Profile, particles: int | None = None, depth: int | None = None) -> None:
        self.profile, self._particles, self._depth = profile, particles, depth
        self.survival = Survival()
        self._weight_variance = 0.0

    def observe_weights(self, mean_square_log_weight: float) -> None:
        self._weight_variance += 0.2 * (min(mean_square_log_weight, 10.0) - self._weight_variance)

    def shape(self, situation: Situation, seats: int = WIDTHS[-1]) -> Shape:
        """The best trie that uses the draft."""
        widths = [self._particles] if self._particles else [width for width in WIDTHS if width <= seats]
        survival = round(self.survival.mean * 50) / 50
        shapes = [best_depth(self.profile, situation, survival, width, self._depth) for width in widths]
        fastest = max(shapes, key=lambda shape: shape.rate / WIDER_GAIN ** math.log2(shape.particles))
        # exp(-variance) is about ESS / N, and is known even with one particle.
        collapse = 1 - math.exp(-self._weight_variance)
        affordable = fastest.rate * (1 - COLLAPSE_PRICE * collapse)
        return max(shape for shape in shapes if shape.rate >= affordable) if collapse > 0.5 else fastest

    def plan(self, situation: Situation, seats: int, backlog: int | None, produced: int, remaining: int) -> Plan:
        """`backlog` counts the tokens that the draft must read first; None if there is no draft to use."""
        situation = situation._replace(context=situation.context // 32 * 32)
        plain, forced = plain_shape(self.profile, situation), bool(self._particles or self._depth)
        if backlog is not None and self.profile.draft:
            shape = self.shape(situation, seats)
            saving = (1 / plain.rate - LEAST_GAIN / shape.rate) * min(remaining, EXPECTED_TOKENS + produced)
            catching_up = max(0, backlog - DEEPEST) * self._prompt_row(situation.draft_context)
            if forced or saving > catching_up:
                rate = 0.0 if self._depth else shape.rate
                return Plan(
                    shape.particles, self._depth or DEEPEST, True, self.profile, situation, self.survival.mean, rate
                )
        self.survival.forget_a_little()
        rate = 0.0 if self._depth else LEAST_GAIN * plain.rate
        return Plan(self._particles or 1, self._depth or DEEPEST, False, self.profile, situation, 0.5, rate)

    def _prompt_row(self, context: int) -> float:
        """A prompt's row attends to half the context on average, at about half of a drafted row's cost."""
        draft = self.profile.draft
        return draft.prompt_row + context * draft.attention / 4 if draft else 0.0


def outlook(profile: Profile, survival: float, context: int) -> dict[str, float]:
    """What the planner would choose for such a text, and the gain that it expects."""
    planner, situation = Planner(profile), Situation(context, skipped=len(draft_window.skipped(context)))
    planner.survival.mean = survival
    plain = plain_shape(profile, situation)
    shape = planner.shape(situation) if profile.draft else plain
    shape = shape if shape.rate > LEAST_GAIN * plain.rate else plain
    return {"particles": shape.particles, "depth": shape.depth, "tokens": shape.tokens, "gain": shape.rate / plain.rate}
