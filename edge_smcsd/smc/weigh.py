"""Walk each particle down a scored trie: accept or refuse the draws, and weigh what it takes by p/π."""

import math
from typing import NamedTuple

import numpy as np

from . import distribution, guard, sampler
from .guard import Verdict
from .node import Node
from .scoring import score_token
from .state import State
from .trie import Trie

NATS_PER_GUARD = 0.1  # under a budget, L = 1 + unspent nats / this. A guess: any value keeps the budget


class Target(NamedTuple):
    probs: np.ndarray  # (V,): p, or under a power p^α / Z
    log_scale: float  # log Z


class Trial(NamedTuple):
    chances: list[float]  # that each draw, if tried first, is accepted
    weight: float  # the chance that the walk got there


class Walk(NamedTuple):
    end: Node
    log_weight: float = 0.0
    alive: bool = True  # a walk that met a token with p = 0 ends just before it


class Weigher:
    """Lives for one round, while the logits do. A node's distributions are worked out only if a walk gets there."""

    def __init__(self, state: State, trie: Trie, logits: dict[Node, np.ndarray]) -> None:
        self._state, self._trie, self._logits, self._rng = state, trie, logits, state.rng
        self._targets: dict[Node, Target] = {}
        self._verdicts: dict[Node, Verdict] = {}
        self.trials: dict[Node, Trial] = {}

    def walk_all(self) -> list[Walk]:
        """If all particles die, they go on from the longest live prefix, with a token from p."""
        roots = self._state.particles
        if len(roots) == 1 and self._state.method.guarded:
            return [self._walk_block(roots[0])]
        walks = [self._walk(root, particle) for particle, root in enumerate(roots)]
        if any(walk.alive for walk in walks):
            return walks
        longest = max(walks, key=lambda walk: (walk.end.position, walk.log_weight))
        return [self._bonus(Walk(longest.end))._replace(alive=False)] * len(walks)

    def _walk(self, root: Node, particle: int) -> Walk:
        """At each fork, try the particle's own draw and then the others, and go on as whoever drew the one taken."""
        walk = Walk(root)
        while fork := self._trie.forks.get(walk.end):
            verdict, own, count = self._verdict(walk.end), fork.particles.index(particle), len(fork.particles)
            order = ((own + attempt) % count for attempt in range(count))
            chosen = next((i for j, i in enumerate(order) if self._rng.random() < verdict.chances[j, i]), None)
            if chosen is None:
                return self._replace(walk, verdict.residual, verdict.residual_outside)
            if not self._target(walk.end).probs[fork.children[chosen].token]:
                return walk._replace(alive=False)
            walk = self._take(walk, fork.children[chosen], verdict.taken[fork.draws[chosen]])
            particle = fork.particles[chosen]
        return self._bonus(walk)

    def _walk_block(self, root: Node) -> Walk:
        """Block verification (arXiv 2403.10444) of one chain, with π for p: a good token may redeem a doubtful one.

        Prefix i is accepted with chance a_i = min(1, a_i−1·π(x_i)/q(x_i)). It is marked with chance
        owed_i / (owed_i + 1 − a_i), or a_i at the leaf. The longest marked prefix is kept, and ends with a token from
        what it owes. The tokens follow π as in `_walk`, and more of them are kept.
        """
        forks, walk, prefix = self._trie.forks, Walk(root), 1.0
        kept, kept_prefix = walk, prefix
        while fork := forks.get(walk.end):
            taken = self._verdict(walk.end, prefix).taken[fork.draws[0]]
            prefix = min(1.0, prefix * taken / fork.proposal.probs[fork.draws[0]])
            if prefix < 1e-12:
                break
            walk = self._take(walk, fork.children[0], taken)
            owed = self._owed(walk.end, prefix).total if walk.end in forks else prefix
            if self._rng.random() * (owed + 1 - prefix) < owed:
                kept, kept_prefix = walk, prefix
        if kept.end not in forks:
            return self._bonus(kept)
        rest = self._owed(kept.end, kept_prefix)
        return self._replace(kept, rest.weights, rest.outside)

    def _owed(self, node: Node, prefix: float) -> guard.Owed:
        verdict = self._verdict(node, prefix)
        return guard.owed(verdict.taken, verdict.taken_outside, self._trie.forks[node].proposal.probs, prefix)

    def _bonus(self, walk: Walk) -> Walk:
        """One more token, from p, if the walk's end has a row."""
        if walk.end not in self._logits:
            return walk
        probs = self._target(walk.end).probs
        token = int(distribution.draw(probs, self._rng.random()))
        return self._take(walk, self._trie.child(walk.end, token, drafted=False), float(probs[token]))

    def _replace(self, walk: Walk, weights: np.ndarray, outside: float) -> Walk:
        """End the walk with a token that makes up for what q neglects."""
        node = walk.end
        probs, verdict, support = self._target(node).probs, self._verdict(node), self._trie.forks[node].proposal.tokens
        token = int(distribution.draw_reshaped(probs, support, weights, outside, self._rng.random()))
        if len(listed := np.flatnonzero(support == token)):
            taken = verdict.taken[listed[0]]
        else:
            taken = float(probs[token]) * verdict.taken_outside / distribution.mass_outside(probs, support)
        return self._take(walk, self._trie.child(node, token, drafted=False), taken)

    def _take(self, walk: Walk, child: Node, taken: float) -> Walk:
        """One step, to a token x with π(x) = `taken`: w ×= p(x)/π(x)."""
        state, node = self._state, walk.end
        target, top, score = self._target(node), state.settings["logprobs"], child.score
        if top is not None and score is None:
            score = score_token(self._logits[node][: state.size], target.probs, child.token, top)
        state.record(child, self._verdicts[node].error if node in self._verdicts else 0.0, self._earns(node), score)
        if state.method.guard == 1 or taken <= 0:  # at L = 1 only rounding would set the weights apart
            return Walk(child, walk.log_weight)
        return Walk(child, walk.log_weight + target.log_scale + math.log(float(target.probs[child.token]) / taken))

    def _target(self, node: Node) -> Target:
        if node not in self._targets:
            probs, log_scale = sampler.target(self._state, node, self._logits[node]), 0.0
            if (power := self._state.method.power) != 1:
                with np.errstate(divide="ignore"):
                    raised = distribution.softmax(np.log(probs), 1 / power)
                log_scale = power * math.log(distribution.peak(probs)) - math.log(distribution.peak(raised))
                probs = raised
            self._targets[node] = Target(probs, log_scale)
        return self._targets[node]

    def _verdict(self, node: Node, prefix: float = 1.0) -> Verdict:
        if node not in self._verdicts:
            self._verdicts[node] = self._judge(node)
            self.trials[node] = Trial(self._verdicts[node].chances[0].tolist(), prefix)
        return self._verdicts[node]

    def _earns(self, node: Node) -> float:
        """Only lenient proposals earn, or a long quotation would be followed by a burst of errors."""
        fork = self._trie.forks.get(node)
        return (self._state.method.budget or 0.0) if fork and fork.proposal.lenient else 0.0

    def _judge(self, node: Node) -> Verdict:
        """Under a budget the guard tightens until this token's error fits what the reply has left."""
        fork, probs, method = self._trie.forks[node], self._target(node).probs, self._state.method
        q = fork.proposal
        given = (probs[q.tokens].astype(np.float64), distribution.mass_outside(probs, q.tokens), q.probs, fork.draws)
        if method.budget is None:
            return guard.judge(*given, method.guard)
        credit = max(0.0, node.credit + self._earns(node)) if q.lenient else 0.0
        limit = min(method.guard, 1 + credit / NATS_PER_GUARD)
        while limit > 1.01:
            if (verdict := guard.judge(*given, limit)).error <= credit:
                return verdict
            limit = math.sqrt(limit)
        return guard.judge(*given, 1.0)
