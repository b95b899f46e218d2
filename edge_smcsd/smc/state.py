"""All that a reply is between two rounds: the tokens that are final, and the weighted particles beyond them."""

import math
from collections.abc import Callable

import numpy as np

from ..settings import Settings
from . import weights
from .method import Method
from .node import Constraint, Node, chain, common_ancestor
from .scoring import TokenScore


class State:
    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        vocabulary_size: int,
        window: int,
        ends: Callable[[Node], bool] = lambda _: False,
        constraint: Constraint | None = None,
    ) -> None:
        self.settings, self.method, self.size, self.window = settings, Method.of(settings), vocabulary_size, window
        self.tokens, self.prompt_length = list(prompt), len(prompt)  # the prompt and all that is committed
        self.last_position = min(window, len(prompt) + (settings["max_tokens"] or window)) - 1
        self.particles = [chain(prompt)]  # N tips
        self.particles[0].constraint, self.constrained, self._ends = constraint, constraint is not None, ends
        self.log_weights: np.ndarray = np.zeros(1)  # (N,)
        self.log_evidence = 0.0  # the log of the mean weight, which resampling would forget
        self.rng = np.random.default_rng(None if settings["seed"] is None else settings["seed"] % 2**64)
        self.biased = np.array(list(settings["logit_bias"]), np.int64)
        self.biases = np.array(list(settings["logit_bias"].values()), np.float32)

    @property
    def length(self) -> int:
        return max(node.position for node in self.particles) + 1

    def history(self, node: Node, length: int) -> list[int]:
        """The last `length` tokens up to a node that is, or descends from, the last committed one."""
        undecided = [step.token for step in node.since(max(len(self.tokens), node.position + 1 - length))]
        return self.tokens[max(0, len(self.tokens) - length + len(undecided)) :] + undecided

    def child(self, parent: Node, token: int) -> Node:
        node = Node(token, parent)
        node.final = node.position >= self.last_position or self._ends(node)
        return node

    def constraint(self, node: Node) -> Constraint | None:
        if node.constraint is None and node.parent and node.parent.constraint:
            node.constraint = node.parent.constraint.after(node.token)
        return node.constraint

    def record(self, node: Node, error: float, earned: float, score: TokenScore | None) -> None:
        """A particle has taken this token."""
        assert node.parent
        node.error, node.credit, node.score = node.parent.error + error, node.parent.credit + earned - error, score

    def advance(self, tips: list[Node], log_increments: list[float]) -> None:
        self.particles = tips
        if max(log_increments) == -math.inf:  # all died, and go on from one rescued tip
            self.log_evidence = -math.inf
        else:
            self.log_weights = self.log_weights + log_increments

    def resample(self, count: int, among: list[bool] | bool = True) -> None:
        ancestors = weights.systematic(np.where(among, self.log_weights, -np.inf), count, self.rng.random())
        self.log_evidence += weights.log_mean(self.log_weights)
        self.particles, self.log_weights = [self.particles[i] for i in ancestors], np.zeros(count)

    def decide(self, cut: float = math.inf) -> None:
        """Draw a particle by weight, and keep those that equal it up to position `cut`."""
        prefixes = [node.ancestor(cut) for node in self.particles]
        chosen = prefixes[weights.systematic(self.log_weights, 1, self.rng.random())[0]]
        self.resample(len(prefixes), [prefix is chosen for prefix in prefixes])

    def enforce_lag(self) -> None:
        live, cut = [node.position for node in self.particles if not node.final], self.length - 1 - self.method.lag
        if live and self.method.lag and cut > common_ancestor(self.particles).position:
            self.decide(min(cut, *live))
        if not self.method.lag or all(node.final for node in self.particles):
            self.decide()

    def commit(self) -> list[Node]:
        """The tokens that all particles have come to share."""
        shared = common_ancestor(self.particles).since(len(self.tokens))
        self.tokens += [node.token for node in shared]
        for node in shared:
            # Only the newest grammar state is still needed.
            self.constraint(node)
            assert node.parent
            node.parent.constraint = None
        return shared
