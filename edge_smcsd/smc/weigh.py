"""Walk each particle down a scored trie: accept or refuse the draws, and weigh what it takes by p/π."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..settings import MOST_ROWS
from . import draws, guard, sampler, verify
from .distribution import Distribution
from .guard import Verdict
from .node import Node
from .scoring import score_token
from .state import State
from .trie import Trie

NATS_PER_GUARD = 0.1  # under a budget, L = 1 + unspent nats / this. A guess: any value keeps the budget
PLAUSIBLE = 0.1  # of the likeliest token's p. Under a budget no rarer token is favoured: those are the wrong digits
NEVER = 1e-12  # a chance that only rounding sets apart from 0


class Target(NamedTuple):
    probs: Distribution  # p, or under a power p^α / Z
    log_scale: float  # log Z


class Judged(NamedTuple):
    """A fork, over S tokens: those of its q, and then any other guesses."""

    tokens: np.ndarray  # (S,)
    q: np.ndarray  # (S,)
    places: np.ndarray  # (n,) of its children
    p_outside: float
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

    @property
    def visited(self) -> dict[Node, Distribution]:
        return {node: target.probs for node, target in self._targets.items()}

    def _guarded_walks(self) -> list[Walk]:
        particles = self._state.particles
        walks = []
        for i, root in enumerate(particles):
            walk = self._traverse(Walk(root), accepted=1.0, rank=self._rank(walks_before=particles[:i].count(root)))
            assert walk, "a root is never refused"
            walks.append(walk)
        return walks

    def _rank(self, walks_before: int) -> int:
        """For a walk from a root that so many others have walked from."""
        method = self._state.method
        if method.candidates:  # they must be independent, so only the first may lean on the draws at all
            return MOST_ROWS if walks_before else 0
        # Walks that differ correct more error, and are shorter. A budget has bounded the error already.
        must_differ = method.guard > 1 and (method.budget is None or method.lag > 0)
        return walks_before if must_differ else 0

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
            if self._target(walk.end).probs.of(child.token) == 0:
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
            ended = self._traverse(self._take(walk, step, pi.item(place)), chance, rank)
            if ended:
                return ended

        # Every child is refused. So is this node, or else it supplies what is still owed.
        if self._rng.random() < tries.refusal:
            return None
        return self._supply(walk, judged, tries)

    def _supply(self, walk: Walk, judged: Judged, tries: verify.Tries) -> Walk:
        """A last token, from what is owed."""
        node = walk.end
        probs = self._target(node).probs
        place = draws.draw_or_outside(tries.owed, tries.owed_outside, self._rng.random())
        if place != draws.OUTSIDE:
            token = judged.tokens.item(place)
            return self._take(walk, self._trie.last_child(node, token), judged.verdict.taken.item(place))
        if judged.p_outside == 0:  # nothing is owed, but for rounding
            return self._bonus(walk)
        token = probs.draw(self._rng, without=judged.tokens)
        taken = probs.of(token) * judged.verdict.taken_outside / judged.p_outside  # there π is in proportion to p
        return self._take(walk, self._trie.last_child(node, token), taken)

    def _bonus(self, walk: Walk) -> Walk:
        """One more token, from p, if the walk's end has a row."""
        if walk.end not in self._logits:
            return walk
        probs = self._target(walk.end).probs
        token = probs.draw(self._rng)
        return self._take(walk, self._trie.last_child(walk.end, token), probs.of(token))

    def _taken(self, node: Node, token: int) -> float:
        """π of a token that was drawn."""
        judged = self._judge(node)
        return float(judged.verdict.taken[judged.tokens == token][0])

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
        log_ratio = math.log(target.probs.of(child.token) / taken)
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
            p, outside = self._target(node).probs.split(tokens)
            verdict = self._verdict(node, p, outside, q)
            self._judged[node] = Judged(tokens=tokens, q=q, places=places, p_outside=outside, verdict=verdict)
        return self._judged[node]

    def _verdict(self, node: Node, p: np.ndarray, outside: float, q: np.ndarray) -> Verdict:
        method = self._state.method
        limit = method.guard if self._trie.forks[node].proposal.lenient else 1.0
        if method.budget is None:
            return guard.judge(p, outside, q, 0.0, limit)
        credit = max(0.0, node.credit + self._earns(node))
        floor = PLAUSIBLE * self._target(node).probs.peak
        return guard.judge_within(p, outside, q, floor, min(limit, 1 + credit / NATS_PER_GUARD), credit)


def _raised(probs: Distribution, power: float) -> Target:
    """Z is read off the likeliest token, which cannot underflow."""
    raised = probs.raised(power)
    return Target(raised, log_scale=power * math.log(probs.peak) - math.log(raised.peak))
