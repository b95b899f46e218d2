"""The tokens and seconds to expect of a trie. The constants are guesses that served on SmolLM2."""

import functools
from typing import NamedTuple

from .acceptance import with_draws
from .costs import Costs

DEEPEST = 16
BLOCK_GAIN = 0.16  # how often a later token redeems a miss, when a single chain is judged as a block
PARTING = 0.55  # the chance that two particles draw different tokens, as a share of the chance of a miss
STEP_SECONDS = 3e-4  # our own work for a level of the trie
GRAMMAR_SECONDS = 3e-4  # a node's mask


class CostModel(NamedTuple):
    """All that one reply's round costs by, beside its trie."""

    target: Costs
    context: int = 0
    replies: int = 1  # in the same batches
    constrained: bool = False
    draft: Costs | None = None
    skipped: int = 0  # tokens of the context that the draft does not see

    def scoring(self, rows: float) -> float:
        return self.target.batch(rows, self.context, self.replies) + rows * self.constrained * GRAMMAR_SECONDS

    def step(self, rows: float) -> float:
        seen = max(0, self.context - self.skipped)
        return STEP_SECONDS + (self.draft.batch(rows, seen, self.replies) if self.draft else 0.0)

    def catching_up(self, tokens: int) -> float:
        """A prefilled row attends to half the context on average, at about half of a drafted row's cost."""
        seen = max(0, self.context - self.skipped)
        return tokens * (self.draft.prompt_row + seen * self.draft.attention / 4) if self.draft else 0.0


class Shape(NamedTuple):
    particles: int
    depth: int
    tokens: float  # expected in a round
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


@functools.lru_cache(maxsize=4096)
def best_depth(costs: CostModel, acceptance: float, particles: int, depth: int | None = None) -> Shape:
    """The fastest trie of this many particles.

    Level k has width_k nodes, and the reply gets there with chance reach_k. With width_0 = reach_0 = 1,
    tokens = Σ reach_k and seconds = Σ step(width_k−1) + scoring(Σ width_k).
    """
    shapes = []
    tokens = rows = reach = width = 1.0
    together, drafting = float(particles), 0.0  # `together`: the particles, and so the draws, at the reply's node
    for level in range(1, (depth or DEEPEST) + 1):
        drafting += costs.step(width)
        reach *= with_draws(acceptance, together) if particles > 1 else acceptance * (1 + BLOCK_GAIN * (1 - acceptance))
        together = 1 + (together - 1) * acceptance
        width += (particles - width) * PARTING * (1 - acceptance)  # the worse the draft, the sooner they part
        tokens, rows = tokens + reach, rows + width
        shapes.append(Shape(particles, level, tokens, drafting + costs.scoring(rows)))
    return shapes[-1] if depth else max(shapes, key=lambda shape: shape.rate)
