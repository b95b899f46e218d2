"""Walk each particle down a scored trie: accept or refuse the draws, and weigh what it takes by p/π."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from . import distribution, guard, sampler, verify
from .guard import Verdict
from .node import Node
from .scoring import score_token
from .state import State
from .trie import Trie

NATS_PER_GUARD = 0.1  # under a budget, L = 1 + unspent nats / this. A guess: any value keeps the budget
PLAUSIBLE = 0.1  # of the likeliest token's p. Under a budget no rarer token is favoured: those are the wrong digits
NEVER = 1e-12


class Target(NamedTuple):
    probs: np.ndarray  # (V,): p, or under a power p^α / Z
    log_scale: float  # log Z


class Judged(NamedTuple):
    """A fork, over S tokens: those of its q, and then any other guesses."""

    tokens: np.ndarray  # (S,)
    q: np.ndarray  # (S,)
    places: np.ndarray  # (n,) of its children
    verdict: Verdict


class Walk(NamedTuple):
    end: Node
    log_weight: float = 0.0
    alive: bool = True  # a walk that met a token with p = 0 ends just before it


class Weigher:
    """Lives for one round, while the logits do. A node's distributions are worked out only if a walk gets there."""

    def __init__(self, state: State, trie: Trie, logits: dict[Node, np.ndarray]) -> None:
        self._state, self._trie, self._logits, self._rng = state, trie, logits, state.rng
        self._targets: dict[Node, Target] = {}
        self._judged: dict[Node, Judged] = {}

    def walk_all(self) -> list[Walk]:
        """If all particles die, they go on from the longest live prefix, with a token from p."""
        roots, method = self._state.particles, self._state.method
        if method.guarded:
            # Walks that differ correct more error, and are shorter. A budget has bounded the error already.
            differ = method.guard > 1 and (method.budget is None or method.lag > 0)
            ranks = (roots[:i].count(root) * differ for i, root in enumerate(roots))
            return [walk for root, rank in zip(roots, ranks) if (walk := self._traverse(Walk(root), 1.0, rank))]
        drawn = {node: iter(fork.children) for node, fork in self._trie.forks.items()}
        walks = [self._follow(Walk(root), drawn) for root in roots]
        if any(walk.alive for walk in walks):
            return walks
        longest = max(walks, key=lambda walk: (walk.end.position, walk.log_weight))
        return [self._bonus(Walk(longest.end))._replace(alive=False)] * len(walks)

    def _follow(self, walk: Walk, drawn: dict[Node, Iterator[Node]]) -> Walk:
        """Unguarded, a particle takes its own draws, so π = q."""
        while walk.end in drawn:
            child = next(drawn[walk.end])
            if not self._target(walk.end).probs[child.token]:
                return walk._replace(alive=False)
            walk = self._take(walk, child, self._taken(walk.end, child.token))
        return self._bonus(walk)

    def _traverse(self, walk: Walk, accepted: float, rank: int) -> Walk | None:
        """Where a walk ends below this node, or None, with chance 1 − `accepted`. Its tokens follow π.

        It counts the first `rank` draws of each fork as guesses, and so leans less on the draws than those before it.
        """
        node = walk.end
        if not (fork := self._trie.forks.get(node)):
            return self._bonus(walk) if accepted == 1 or self._rng.random() < accepted else None
        tokens, q, places, (pi, outside, _) = self._judge(node)
        tries = verify.tries(pi, outside, q, places, rank, fork.draws, accepted)
        for child, place, chance in zip(fork.children, places.tolist(), tries.chances.tolist()):
            if chance > NEVER:
                step = child if child in self._logits else self._trie.child(node, child.token, drafted=False)
                if ended := self._traverse(self._take(walk, step, pi[place]), chance, rank):
                    return ended
        if self._rng.random() < tries.refusal:
            return None
        probs, uniform = self._target(node).probs, self._rng.random()
        token = int(distribution.draw_reshaped(probs, tokens, tries.owed, tries.owed_outside, uniform))
        return self._take(walk, self._trie.child(node, token, drafted=False), self._taken(node, token))

    def _bonus(self, walk: Walk) -> Walk:
        """One more token, from p, if the walk's end has a row."""
        if walk.end not in self._logits:
            return walk
        probs = self._target(walk.end).probs
        token = int(distribution.draw(probs, self._rng.random()))
        return self._take(walk, self._trie.child(walk.end, token, drafted=False), float(probs[token]))

    def _taken(self, node: Node, token: int) -> float:
        """π(token)."""
        probs, judged = self._target(node).probs, self._judge(node)
        if len(listed := np.flatnonzero(judged.tokens == token)):
            return float(judged.verdict.taken[listed[0]])
        return float(probs[token]) * judged.verdict.taken_outside / distribution.mass_outside(probs, judged.tokens)

    def _take(self, walk: Walk, child: Node, taken: float) -> Walk:
        """One step, to a token x with π(x) = `taken`: w ×= p(x)/π(x)."""
        state, node = self._state, walk.end
        target, top, score = self._target(node), state.settings["logprobs"], child.score
        if top is not None and score is None:
            score = score_token(self._logits[node][: state.size], target.probs, child.token, top)
        state.record(child, self._judged[node].verdict.error if node in self._judged else 0.0, self._earns(node), score)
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

    def _earns(self, node: Node) -> float:
        """Only lenient proposals earn, or a long quotation would be followed by a burst of errors."""
        fork = self._trie.forks.get(node)
        return (self._state.method.budget or 0.0) if fork and fork.proposal.lenient else 0.0

    def _judge(self, node: Node) -> Judged:
        if node not in self._judged:
            fork, probs = self._trie.forks[node], self._target(node).probs
            tokens, q, places = verify.support(*fork.proposal[:2], np.array([child.token for child in fork.children]))
            given = probs[tokens].astype(np.float64), distribution.mass_outside(probs, tokens), q
            self._judged[node] = Judged(tokens, q, places, self._verdict(node, *given))
        return self._judged[node]

    def _verdict(self, node: Node, p: np.ndarray, outside: float, q: np.ndarray) -> Verdict:
        """Under a budget the guard tightens until this token's error fits what the reply has left."""
        method = self._state.method
        limit = method.guard if self._trie.forks[node].proposal.lenient else 1.0
        if method.budget is None:
            return guard.judge(p, outside, q, 0.0, limit)
        credit = max(0.0, node.credit + self._earns(node))
        floor = PLAUSIBLE * distribution.peak(self._target(node).probs)
        limit = min(limit, 1 + credit / NATS_PER_GUARD)
        while limit > 1.01:
            if (verdict := guard.judge(p, outside, q, floor, limit)).error <= credit:
                return verdict
            limit = math.sqrt(limit)
        return guard.judge(p, outside, q, floor, 1.0)
