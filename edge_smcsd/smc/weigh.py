"""Walk each particle down a scored trie: accept or refuse the draws, and weigh what it takes by p/π."""

import math
from typing import NamedTuple

import numpy as np

from ..planning.acceptance import Survival
from . import distribution, guard
from .method import Method
from .sampler import Sampler
from .scoring import score_token
from .trie import Node, Trie

# The controller: the guard is 1, plus 1 for each of these nats that the reply has left unspent of its budget.
NATS_PER_GUARD = 0.1


class Target(NamedTuple):
    probs: np.ndarray  # under a power, raised to it and normalised
    log_scale: float  # the log of that normaliser


class Verdict(NamedTuple):
    """`guard.judge` at one node."""

    chances: np.ndarray
    residual: np.ndarray
    residual_outside: float
    law: np.ndarray
    law_outside: float
    error: float


class Walk(NamedTuple):
    end: Node
    log_weight: float
    alive: bool = True  # a walk that met a token with p = 0 ends just before it


class Weigher:
    """Lives for one round, while the logits do. A node's laws are worked out only if a walk gets there."""

    def __init__(
        self,
        trie: Trie,
        logits: dict[Node, np.ndarray],
        sampler: Sampler,
        method: Method,
        survival: Survival,
        rng: np.random.Generator,
    ) -> None:
        self._trie, self._logits, self._sampler = trie, logits, sampler
        self._method, self._survival, self._rng = method, survival, rng
        self._targets: dict[Node, Target] = {}
        self._verdicts: dict[Node, Verdict] = {}

    def walk(self, root: Node, particle: int) -> Walk:
        if len(self._trie.tips) == 1 and self._method.guarded:
            return self._walk_block(root)
        node, log_weight = root, 0.0
        while node in self._trie.forks:
            fork, verdict = self._trie.forks[node], self._verdict(node)
            own, count = fork.particles.index(particle), len(fork.particles)
            order = ((own + attempt) % count for attempt in range(count))
            taken = next((i for j, i in enumerate(order) if self._rng.random() < verdict.chances[j, i]), None)
            if taken is None:
                return self._replace(node, log_weight, verdict.residual, verdict.residual_outside)
            if not self._target(node).probs[fork.children[taken].token]:
                return Walk(node, log_weight, alive=False)
            node, particle = fork.children[taken], fork.particles[taken]
            log_weight += self._take(node, verdict.law[fork.draws[taken]], verdict.error)
        return self.bonus(node, log_weight)

    def _walk_block(self, root: Node) -> Walk:
        """Decide on a single chain as a whole (block verification): a good token may redeem a doubtful one before it.

        The tokens follow the same law π as in the walk above, and more of them are kept.
        """
        forks, node, log_weight, reach = self._trie.forks, root, 0.0, 1.0
        kept = (root, 0.0, 1.0)
        while node in forks:
            fork, verdict = forks[node], self._verdict(node, reach)
            law = verdict.law[fork.draws[0]]
            reach = min(1.0, reach * law / fork.proposal.probs[fork.draws[0]])
            if reach < 1e-12:
                break
            node = fork.children[0]
            log_weight += self._take(node, law, verdict.error)
            owed = self._owed(node, reach)[2] if node in forks else reach
            if self._rng.random() * (owed + 1 - reach) < owed:
                kept = (node, log_weight, reach)
        node, log_weight, reach = kept
        if node not in forks:
            return self.bonus(node, log_weight)
        return self._replace(node, log_weight, *self._owed(node, reach)[:2])

    def _owed(self, node: Node, reach: float) -> tuple[np.ndarray, float, float]:
        verdict = self._verdict(node, reach)
        return guard.surplus_over(verdict.law, verdict.law_outside, self._trie.forks[node].proposal.probs, reach)

    def bonus(self, node: Node, log_weight: float = 0.0) -> Walk:
        """One more token, from the target, if the node has a row."""
        if node not in self._logits:
            return Walk(node, log_weight)
        probs = self._target(node).probs
        child = self._trie.child(node, int(distribution.draw(probs, self._rng.random())), drafted=False)
        error = self._verdicts[node].error if node in self._verdicts else 0.0
        return Walk(child, log_weight + self._take(child, float(probs[child.token]), error))

    def _replace(self, node: Node, log_weight: float, weights: np.ndarray, outside: float) -> Walk:
        """End the walk with a token that makes up for what the draft neglects."""
        probs, verdict, support = self._target(node).probs, self._verdict(node), self._trie.forks[node].proposal.tokens
        token = int(distribution.draw_reshaped(probs, support, weights, outside, self._rng.random()))
        listed = np.flatnonzero(support == token)
        if len(listed):
            law = verdict.law[listed[0]]
        else:
            law = float(probs[token]) * verdict.law_outside / distribution.mass_outside(probs, support)
        child = self._trie.child(node, token, drafted=False)
        return Walk(child, log_weight + self._take(child, law, verdict.error))

    def _take(self, child: Node, law: float, error: float) -> float:
        """Note that a token of probability `law` was taken; gives its log weight."""
        assert child.parent
        target, top = self._target(child.parent), self._sampler.settings["logprobs"]
        child.error = child.parent.error + error
        child.credit = child.parent.credit + self._earns(child.parent) - error
        if top is not None and child.score is None:
            child.score = score_token(self._logits[child.parent][: self._sampler.size], target.probs, child.token, top)
        if self._method.guard == 1 or law <= 0:
            return 0.0
        return target.log_scale + math.log(float(target.probs[child.token]) / law)

    def _target(self, node: Node) -> Target:
        if node not in self._targets:
            probs, power, log_scale = self._sampler.target(self._logits[node], node), self._method.power, 0.0
            if power != 1:
                with np.errstate(divide="ignore"):
                    raised = distribution.softmax(np.log(probs), 1 / power)
                log_scale = power * math.log(distribution.peak(probs)) - math.log(distribution.peak(raised))
                probs = raised
            self._targets[node] = Target(probs, log_scale)
        return self._targets[node]

    def _verdict(self, node: Node, reach: float = 1.0) -> Verdict:
        if node not in self._verdicts:
            fork = self._trie.forks[node]
            self._verdicts[node] = verdict = self._judge(node)
            for survival, chance in zip(fork.survivals, verdict.chances[0].tolist()):
                self._survival.observe(fork.from_context, survival, chance, reach / len(fork.draws))
        return self._verdicts[node]

    def _earns(self, node: Node) -> float:
        """Only the draft model's proposals earn, or a long quotation would be followed by a burst of errors."""
        fork = self._trie.forks.get(node)
        return (self._method.budget or 0.0) if fork and not fork.from_context else 0.0

    def _judge(self, node: Node) -> Verdict:
        """Under a budget the guard tightens until this token's error fits what the reply has left."""
        fork, probs, method = self._trie.forks[node], self._target(node).probs, self._method
        support = fork.proposal.tokens
        laws = (probs[support].astype(np.float64), distribution.mass_outside(probs, support), fork.proposal.probs)
        limit, credit = method.guard, math.inf
        if method.budget is not None:
            # Leniency toward a guess from the context would make the text copy and repeat itself.
            credit = 0.0 if fork.from_context else node.credit + self._earns(node)
            limit = min(limit, 1 + max(0.0, credit) / NATS_PER_GUARD)
        while limit > 1.01 or (limit > 1 and method.budget is None):
            verdict = Verdict(*guard.judge(*laws, fork.draws, limit))
            if verdict.error <= credit:
                return verdict
            limit = math.sqrt(limit)
        return Verdict(*guard.judge(*laws, fork.draws, 1.0)[:-1], error=0.0)
