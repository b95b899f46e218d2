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
TIGHTEST_TRIED = 1.01  # a guard under this gains too little to be worth judging
NEVER = 1e-12  # a chance that only rounding sets apart from 0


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
        self._state = state
        self._trie = trie
        self._logits = logits
        self._rng = state.rng
        self._targets: dict[Node, Target] = {}
        self._judged: dict[Node, Judged] = {}

    def walk_all(self) -> list[Walk]:
        """One walk for each particle."""
        return self._guarded_walks() if self._state.method.guarded else self._unguarded_walks()

    def _guarded_walks(self) -> list[Walk]:
        method = self._state.method
        particles = self._state.particles
        # Walks that differ correct more error, and are shorter. A budget has bounded the error already.
        must_differ = method.guard > 1 and (method.budget is None or method.lag > 0)
        walks = []
        for i, root in enumerate(particles):
            rank = particles[:i].count(root) if must_differ else 0
            walk = self._traverse(Walk(root), accepted=1.0, rank=rank)
            assert walk, "a root is never refused"
            walks.append(walk)
        return walks

    def _unguarded_walks(self) -> list[Walk]:
        """If all particles die, they go on from the longest live prefix, with a token from p."""
        drawn = {node: iter(fork.children) for node, fork in self._trie.forks.items()}
        walks = [self._follow(Walk(root), drawn) for root in self._state.particles]
        if any(walk.alive for walk in walks):
            return walks
        longest = max(walks, key=lambda walk: (walk.end.position, walk.log_weight))
        rescued = self._bonus(Walk(longest.end))
        return [rescued._replace(alive=False)] * len(walks)

    def _follow(self, walk: Walk, drawn: dict[Node, Iterator[Node]]) -> Walk:
        """Unguarded, a particle takes its own draws, so π = q."""
        while walk.end in drawn:
            child = next(drawn[walk.end])
            if self._target(walk.end).probs[child.token] == 0:
                return walk._replace(alive=False)
            walk = self._take(walk, child, self._taken(walk.end, child.token))
        return self._bonus(walk)

    def _traverse(self, walk: Walk, accepted: float, rank: int) -> Walk | None:
        """Where a walk ends below this node, or None, with chance 1 − `accepted`. Its tokens follow π.

        It counts the first `rank` draws of each fork as guesses, and so leans less on the draws than those before it.
        """
        node = walk.end
        fork = self._trie.forks.get(node)
        if fork is None:
            stays = accepted == 1 or self._rng.random() < accepted
            return self._bonus(walk) if stays else None

        judged = self._judge(node)
        pi = judged.verdict.taken
        tries = verify.tries(pi, judged.verdict.taken_outside, judged.q, judged.places, rank, fork.draws, accepted)
        for child, place, chance in zip(fork.children, judged.places.tolist(), tries.chances.tolist()):
            if chance <= NEVER:
                continue
            step = child if child in self._logits else self._trie.last_child(node, child.token)
            ended = self._traverse(self._take(walk, step, pi[place]), chance, rank)
            if ended:
                return ended

        # Every child is refused. So is this node, or else it supplies what is still owed.
        if self._rng.random() < tries.refusal:
            return None
        probs = self._target(node).probs
        token = int(
            distribution.draw_reshaped(probs, judged.tokens, tries.owed, tries.owed_outside, self._rng.random())
        )
        return self._take(walk, self._trie.last_child(node, token), self._taken(node, token))

    def _bonus(self, walk: Walk) -> Walk:
        """One more token, from p, if the walk's end has a row."""
        if walk.end not in self._logits:
            return walk
        probs = self._target(walk.end).probs
        token = int(distribution.draw(probs, self._rng.random()))
        return self._take(walk, self._trie.last_child(walk.end, token), float(probs[token]))

    def _taken(self, node: Node, token: int) -> float:
        """π(token). Outside the fork's tokens, π is in proportion to p."""
        judged = self._judge(node)
        places = np.flatnonzero(judged.tokens == token)
        if len(places):
            return float(judged.verdict.taken[places[0]])
        probs = self._target(node).probs
        return float(probs[token]) * judged.verdict.taken_outside / distribution.mass_outside(probs, judged.tokens)

    def _take(self, walk: Walk, child: Node, taken: float) -> Walk:
        """One step, to a token x with π(x) = `taken`: w ×= p(x)/π(x)."""
        state = self._state
        node = walk.end
        target = self._target(node)
        score = child.score
        alternatives = state.settings["logprobs"]
        if alternatives is not None and score is None:
            score = score_token(self._logits[node][: state.vocabulary_size], target.probs, child.token, alternatives)
        error = self._judged[node].verdict.error if node in self._judged else 0.0
        state.record(child, error=error, earned=self._earns(node), score=score)
        if state.method.guard == 1 or taken <= 0:  # at L = 1 only rounding would set the weights apart
            return Walk(child, walk.log_weight)
        log_ratio = math.log(float(target.probs[child.token]) / taken)
        return Walk(child, walk.log_weight + target.log_scale + log_ratio)

    def _target(self, node: Node) -> Target:
        if node not in self._targets:
            probs = sampler.target(self._state, node, self._logits[node])
            power = self._state.method.power
            self._targets[node] = Target(probs, log_scale=0.0) if power == 1 else _raised(probs, power)
        return self._targets[node]

    def _earns(self, node: Node) -> float:
        """Only lenient proposals earn, or a long quotation would be followed by a burst of errors."""
        fork = self._trie.forks.get(node)
        if fork and fork.proposal.lenient:
            return self._state.method.budget or 0.0
        return 0.0

    def _judge(self, node: Node) -> Judged:
        if node not in self._judged:
            fork = self._trie.forks[node]
            children = np.array([child.token for child in fork.children])
            tokens, q, places = verify.support(fork.proposal.tokens, fork.proposal.probs, children)
            self._judged[node] = Judged(tokens=tokens, q=q, places=places, verdict=self._verdict(node, tokens, q))
        return self._judged[node]

    def _verdict(self, node: Node, tokens: np.ndarray, q: np.ndarray) -> Verdict:
        """Under a budget the guard tightens until this token's error fits what the reply has left."""
        method = self._state.method
        probs = self._target(node).probs
        p = probs[tokens].astype(np.float64)
        outside = distribution.mass_outside(probs, tokens)
        limit = method.guard if self._trie.forks[node].proposal.lenient else 1.0
        if method.budget is None:
            return guard.judge(p, outside, q, 0.0, limit)

        credit = max(0.0, node.credit + self._earns(node))
        floor = PLAUSIBLE * distribution.peak(probs)
        limit = min(limit, 1 + credit / NATS_PER_GUARD)
        while limit > TIGHTEST_TRIED:
            verdict = guard.judge(p, outside, q, floor, limit)
            if verdict.error <= credit:
                return verdict
            limit = math.sqrt(limit)
        return guard.judge(p, outside, q, floor, 1.0)


def _raised(probs: np.ndarray, power: float) -> Target:
    """p^α / Z. Z is read off the likeliest token, which cannot underflow."""
    with np.errstate(divide="ignore"):
        raised = distribution.softmax(np.log(probs), 1 / power)
    log_scale = power * math.log(distribution.peak(probs)) - math.log(distribution.peak(raised))
    return Target(raised, log_scale)
