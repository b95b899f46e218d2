"""Grow a round's trie, one level for all particles at a time.

Whether a node is drawn from never depends on what is drawn there, and every draw is tried. Only whether a draw gets
a row, and so whether the trie goes on below it, may depend on its value.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..engine.job import Job, Steps
from ..proposers import lookup
from ..smc import distribution
from ..smc.sampler import Sampler
from ..smc.trie import DRAFT, Fork, Node, Proposal, Trie
from .acceptance import Survival, with_draws
from .planner import Plan


class Branch(NamedTuple):
    particles: list[int]
    reach: float  # the estimated chance that the reply passes through it


class Guess(NamedTuple):
    token: int
    survival: float


class Grower:
    def __init__(
        self,
        job: Job,
        sampler: Sampler,
        survival: Survival,
        rng: np.random.Generator,
        guarded: bool,
        finished: Callable[[Node], bool],
        last_position: int,
    ) -> None:
        self._job, self._sampler, self._survival, self._rng = job, sampler, survival, rng
        self._guarded, self._finished, self._last_position = guarded, finished, last_position
        self._lookup = lookup.Lookup(sampler.tokens, last_position)
        self.draft_steps = 0

    def grow(self, trie: Trie, plan: Plan) -> Steps[None]:
        frontier = {
            root: Branch(riders, len(riders) / len(trie.tips))
            for root in trie.scored
            if (riders := [i for i, tip in enumerate(trie.tips) if tip is root])
        }
        for _ in range(plan.depth):
            # The last token of a reply comes from the target: drafting it would save nothing.
            frontier = {node: branch for node, branch in frontier.items() if node.position + 1 < self._last_position}
            if not frontier:
                return
            guesses = {node: self._guess(node) for node in frontier}
            logits = yield from self._draft(trie, plan, frontier, guesses)
            level, frontier = frontier, {}
            for node, branch in level.items():
                guess = guesses[node]
                if node in logits and (
                    proposal := self._sampler.draft(logits[node], node, self._guarded, plan.particles)
                ):
                    frontier |= self._draw(trie, plan, node, branch, proposal, None)
                elif guess:
                    frontier |= self._draw(trie, plan, node, branch, lookup.certain(guess.token), guess)

    def _guess(self, node: Node) -> Guess | None:
        if not self._guarded:
            return None
        token, matched = self._lookup.guess(node)
        if not matched or token >= self._sampler.size:
            return None
        constraint = self._sampler.constraint(node)
        if constraint and not constraint.allows(np.array([token], np.int32))[0]:
            return None
        return Guess(token, self._survival.of_context(matched))

    def _draft(
        self, trie: Trie, plan: Plan, frontier: dict[Node, Branch], guesses: dict[Node, Guess | None]
    ) -> Steps[dict[Node, np.ndarray]]:
        if not plan.drafts:
            return {}
        lane = self._job.lanes[DRAFT]
        wanted = {
            node: branch
            for node, branch in frontier.items()
            if lane.seen(node.position) < lane.model.window
            and not ((guess := guesses[node]) and plan.context_suffices(branch.reach, guess.survival))
        }
        gain = sum(branch.reach * with_draws(plan.survival, len(branch.particles)) for branch in wanted.values())
        first_level = not trie.forks  # the plan has counted this step already
        if not wanted or not (first_level or plan.pays(gain, len(trie.scored), len(wanted), draft_step=True)):
            return {}
        self.draft_steps += 1
        moving = [i for branch in wanted.values() for i in branch.particles]
        return (yield from self._job.evaluate(DRAFT, trie.tips, moving, wanted))

    def _draw(
        self, trie: Trie, plan: Plan, node: Node, branch: Branch, proposal: Proposal, guess: Guess | None
    ) -> dict[Node, Branch]:
        """Draw once for each particle, unless even the likeliest token would not earn a row."""
        count = len(branch.particles)
        likeliest = int(proposal.probs.argmax())
        best = guess.survival if guess else self._survival.of_draft(proposal.probs[likeliest])
        onward = guess.survival if guess else 0.0  # a match that holds grows longer
        if not plan.pays(branch.reach * with_draws(best, 1 if guess else count), len(trie.scored), onward=onward):
            # The estimate stands in for the draw, or a draft too poor to draw from would never be found out.
            self._survival.observe(guess is not None, best, best, branch.reach)
            return {}
        if count == 1 and self._sampler.settings["temperature"] == 0 and self._guarded:
            # One draw has no use for variety when the target is greedy.
            proposal, draws, survivals = lookup.certain(proposal.tokens[likeliest]), [0], [best]
        else:
            draws = [distribution.draw(proposal.probs, self._rng.random()) for _ in range(count)]
            survivals = [best if draw == likeliest else self._survival.of_draft(proposal.probs[draw]) for draw in draws]
        children = [trie.child(node, int(proposal.tokens[draw]), drafted=True) for draw in draws]
        trie.forks[node] = Fork(proposal, np.array(draws), children, branch.particles, guess is not None, survivals)

        share = branch.reach * with_draws(sum(survivals) / count, len(set(draws))) / sum(survivals)
        grown = {}
        for child, survival in dict(zip(children, survivals)).items():
            riders = [i for i, drawn in zip(branch.particles, children) if drawn is child]
            reach = share * survival * len(riders)
            if not self._finished(child) and plan.pays(reach, len(trie.scored), onward=onward):
                grown[child], trie.scored[child] = Branch(riders, reach), None
                for i in riders:
                    trie.tips[i] = child
        return grown
