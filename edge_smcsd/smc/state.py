"""All that a reply is between two rounds: the tokens that are final, and the weighted particles beyond them."""

import copy
import math
from collections.abc import Callable, Collection

import numpy as np

from ..settings import Settings
from . import weights
from .method import Capabilities, Method
from .node import Censor, Constraint, Node, chain, common_ancestor
from .scoring import TokenScore


class State:
    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        *,
        vocabulary_size: int,
        window: int,
        capabilities: Capabilities | None = None,
        ends: Callable[[Node], bool] = lambda _: False,
        constraint: Constraint | None = None,
        censor: Censor | None = None,
        checked: bool = False,
    ) -> None:
        self.settings = settings
        self.method = Method.of(settings, capabilities, checked)
        self.censor = censor
        self.vocabulary_size = vocabulary_size
        self.window = window
        self.constrained = constraint is not None
        self._ends = ends

        self.tokens = list(prompt)  # the prompt and all that is committed
        self.prompt_length = len(prompt)
        longest_reply = settings["max_tokens"] or window
        self.last_position = min(window, len(prompt) + longest_reply) - 1

        tip = chain(prompt)
        tip.constraint = constraint
        self.particles = [tip]  # N tips
        self.log_weights: np.ndarray = np.zeros(1)  # (N,)
        self.log_evidence = 0.0  # the log of the mean weight, which resampling would forget

        seed = settings["seed"]
        self.rng = np.random.default_rng(None if seed is None else seed % 2**64)
        self.biased = np.array(list(settings["logit_bias"]), np.int64)
        self.biases = np.array(list(settings["logit_bias"].values()), np.float32)

    @property
    def length(self) -> int:
        """Of the longest particle, with the prompt."""
        return max(node.position for node in self.particles) + 1

    @property
    def roots(self) -> list[Node]:
        """The distinct particles, from which the next trie grows."""
        return list(dict.fromkeys(self.particles))

    def history(self, node: Node, length: int) -> list[int]:
        """The last `length` tokens up to a node that is, or descends from, the last committed one."""
        undecided = node.since(max(len(self.tokens), node.position + 1 - length))
        first_committed = max(0, len(self.tokens) + len(undecided) - length)
        return self.tokens[first_committed:] + [step.token for step in undecided]

    def child(self, parent: Node, token: int) -> Node:
        node = Node(token, parent)
        node.final = node.position >= self.last_position or self._ends(node)
        return node

    def constraint(self, node: Node) -> Constraint | None:
        """The grammar's state after a node, worked out only when it is first needed. Its parent's must be at hand."""
        if node.constraint is None and node.parent and node.parent.constraint:
            node.constraint = node.parent.constraint.after(node.token)
        return node.constraint

    def recalled_constraint(self, node: Node) -> Constraint | None:
        """The same for a node that a search has left behind, and whose ancestors' states it may have forgotten."""
        for step in node.since(len(self.tokens)):
            self.constraint(step)
        return self.constraint(node)

    def twin(self, node: Node, without: Collection[int] = ()) -> Node:
        """To go on from a node that the models have read already, perhaps without some next tokens.

        It must be the last committed one, or descend from that.
        """
        self.recalled_constraint(node)
        twin = copy.copy(node)
        twin.taken_back = (*node.taken_back, *without)
        return twin

    def forget_constraints(self, tips: Collection[Node], since: int) -> None:
        """Those before the tips. Each holds a mask of the whole vocabulary, and can be worked out again."""
        for tip in tips:
            self.constraint(tip)
        for tip in tips:
            for node in tip.since(max(since, len(self.tokens)))[:-1]:
                node.constraint = None

    def is_dead_end(self, node: Node) -> bool:
        """Whether no token is left to follow it."""
        constraint = self.constraint(node)
        allowed = constraint.allowed if constraint else None
        left = np.ones(self.vocabulary_size, bool) if allowed is None else allowed.copy()
        left[list(node.taken_back)] = False
        left[self.biased[self.biases == -np.inf]] = False
        return not left.any()

    def record(self, node: Node, error: float, earned: float, score: TokenScore | None) -> None:
        """A particle has taken this token."""
        assert node.parent
        node.error = node.parent.error + error
        node.credit = node.parent.credit + earned - error
        node.score = score

    def advance(self, tips: list[Node], log_increments: list[float]) -> None:
        self.particles = tips
        if max(log_increments) == -math.inf:  # all died, and go on from one rescued tip
            self.log_evidence = -math.inf
        else:
            self.log_weights = self.log_weights + log_increments

    def resample(self, count: int, among: list[bool] | None = None) -> None:
        """Draw `count` particles of equal weight, from all or from those that `among` marks."""
        log_weights = self.log_weights if among is None else np.where(among, self.log_weights, -np.inf)
        ancestors = weights.systematic(log_weights, count, self.rng.random())
        self.log_evidence += weights.log_mean(self.log_weights)
        self.particles = [self.particles[i] for i in ancestors]
        self.log_weights = np.zeros(count)

    def decide(self, cut: float = math.inf) -> None:
        """Draw a particle by weight, and keep those that equal it up to position `cut`."""
        if len(self.particles) == 1:  # as in most rounds, which the general case would slow down
            self.log_evidence += self.log_weights.item()
            self.log_weights = np.zeros(1)
            return
        prefixes = [node.ancestor(cut) for node in self.particles]
        chosen = weights.systematic(self.log_weights, 1, self.rng.random())[0]
        self.resample(len(prefixes), among=[prefix is prefixes[chosen] for prefix in prefixes])

    def enforce_lag(self) -> None:
        """Decide what has been open for longer than the lag; or all, if there is no lag or every particle has ended."""
        lag = self.method.lag
        live_positions = [node.position for node in self.particles if not node.final]
        cut = self.length - 1 - lag
        if lag and live_positions and cut > common_ancestor(self.particles).position:
            self.decide(min(cut, *live_positions))
        if not lag or all(node.final for node in self.particles):
            self.decide()

    def commit(self, among: Collection[Node] = (), margin: int = 0) -> list[Node]:
        """The tokens that all particles have come to share, or all these tips; but for a margin of the last ones."""
        last = common_ancestor(among or self.particles)
        last = last.ancestor(last.position - margin)
        if self.censor and not last.final:
            last = self.censor.cleared(last)
        shared = last.since(len(self.tokens))
        self.tokens += [node.token for node in shared]
        for node in shared:
            # Only the newest grammar state is still needed.
            self.constraint(node)
            assert node.parent
            node.parent.constraint = None
        return shared
