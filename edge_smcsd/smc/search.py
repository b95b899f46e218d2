"""Particles that live for a whole reply, and aim at p(reply) × ψ(reply).

If ψ judges only finished texts, they are independent samples, started a few at a time. If it judges unfinished ones
too, it steers: a wave of them moves together, with w ×= ψ(tip) / ψ(last tip), and is resampled.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from . import choice, weights
from .choice import Judgement, Potential
from .node import Node
from .rescue import REACH, Rescuer
from .round import Round, Steps
from .state import State

EARLY_ENDS = 4  # that are judged, as a last resort


@dataclass(eq=False)
class Particle:
    tip: Node
    log_weight: float = 0.0
    judgement: Judgement = field(default_factory=Judgement)  # the last one, which that weight includes


class Outcome(NamedTuple):
    """The candidates that were finished, in order."""

    particles: list[Particle]
    shares: np.ndarray


def shares_of(particles: Sequence[Particle]) -> np.ndarray:
    """Of their weight. All are 0 if all have failed."""
    log_weights = np.array([particle.log_weight for particle in particles])
    return weights.normalised(log_weights) if np.isfinite(log_weights).any() else np.zeros(len(particles))


class _Death(NamedTuple):
    particle: Particle  # as it was before the round
    end: Node


class Search:
    def __init__(self, state: State, potential: Potential) -> None:
        self._state = state
        self._potential = potential
        self._prompt = state.particles[0]
        self._unstarted = state.method.candidates
        self._steers = potential.steers
        self._graded = False
        self._rescuer = Rescuer(state, potential)
        self._moving: list[Particle] = []  # in this round
        self.particles: list[Particle] = []  # finished and running. Their order is independent of their texts
        self.winner: Particle | None = None

    @property
    def _running(self) -> list[Particle]:
        return [particle for particle in self.particles if not particle.tip.final]

    @property
    def _finished(self) -> list[Particle]:
        return [particle for particle in self.particles if particle.tip.final]

    @property
    def _any_passed(self) -> bool:
        return any(particle.judgement.passed for particle in self._finished)

    @property
    def _first_pass_wins(self) -> bool:
        """Then it is rejection sampling, which is exact."""
        return not self._graded and not self._potential.votes

    @property
    def roots(self) -> list[Node]:
        """The distinct tips that could move, the most urgent first."""
        return list(dict.fromkeys(particle.tip for particle in self._running))

    @property
    def outcome(self) -> Outcome:
        return Outcome(self._finished, shares_of(self._finished))

    def start_more(self, cheap: int, most: int) -> None:
        """As many should run as are cheap, and one more for each that has ended and left the choice open."""
        running = len(self._running)
        if not self._unstarted or (self._steers and running):
            return
        spent = self._state.method.candidates - self._unstarted - running
        wanted = max(cheap, choice.LEAD if self._potential.votes else 1) + spent
        if self._steers and self._state.settings["particles"]:
            wanted = self._unstarted  # one wave comes nearest to p × ψ
        count = min(min(wanted, most) - running, self._unstarted)
        if count > 0:
            tip = self._state.twin(self._prompt) if spent or running else self._prompt
            self.particles += [Particle(tip) for _ in range(count)]
            self._unstarted -= count
            self._rescuer.begin_wave()

    def move(self, roots: Collection[Node]) -> None:
        """The next round is for these. Any other particle sits it out, which changes no weight."""
        self._moving = [particle for particle in self._running if particle.tip in roots]
        self._state.particles = [particle.tip for particle in self._moving]
        self._state.log_weights = np.zeros(len(self._moving))

    def conclude(self, explored: Round) -> Steps[Round]:
        """The second half of a round: judge, resample, and commit what can no longer change."""
        state = self._state
        oldest_root = min(particle.tip.position for particle in self._moving)
        if self._steers:
            self._rescuer.observe(explored.visited)
        deaths = yield from self._weigh(state.particles)
        resampled = False
        if self._first_pass_wins and self._any_passed:
            self._drop_all_after_first_pass()
        elif self._running:
            resampled = self._steers and self._resample(lost=len(deaths))
        elif deaths and not self._any_passed:
            yield from self._rescue(deaths)
        if state.constrained:
            state.forget_constraints([particle.tip for particle in self.particles], since=oldest_root)

        log_weights = np.array([particle.log_weight for particle in self._running])
        ess = weights.effective_size(log_weights) if len(log_weights) else explored.ess
        return explored._replace(committed=self._commit(), resampled=resampled, ess=ess)

    def _weigh(self, ends: list[Node]) -> Steps[list[_Death]]:
        """Doomed particles leave the list."""
        asked = [end for end in dict.fromkeys(ends) if end.final or self._steers]
        judgements = dict(zip(asked, (yield from self._potential.judge(asked))))
        deaths = []
        for particle, end in zip(self._moving, ends):
            judgement = judgements.get(end, particle.judgement)
            if judgement.doomed and self._steers:
                deaths.append(_Death(particle, end))
                self.particles.remove(particle)
                continue
            particle.tip = end
            particle.log_weight += judgement.log_weight - particle.judgement.log_weight
            particle.judgement = judgement
            self._graded |= judgement.graded
        return deaths

    def _drop_all_after_first_pass(self) -> None:
        """Only an earlier one could still take its place."""
        first = next(particle for particle in self._finished if particle.judgement.passed)
        later = self.particles[self.particles.index(first) + 1 :]
        self.particles = [particle for particle in self.particles if particle.tip.final or particle not in later]
        self._unstarted = 0

    def _resample(self, lost: int) -> bool:
        """The running ones, if some have died or ESS < N/2. Their total weight stays, against the finished ones'."""
        running = self._running
        log_weights = np.array([particle.log_weight for particle in running])
        if not lost and weights.effective_size(log_weights) >= len(running) / 2:
            return False
        count = len(running) + lost
        rng = self._state.rng
        ancestors = rng.permutation(weights.systematic(log_weights, count, rng.random()))
        log_weight = weights.log_mean(log_weights) + math.log(len(running) / count)
        self.particles = self._finished + [replace(running[i], log_weight=log_weight) for i in ancestors]
        return True

    def _rescue(self, deaths: list[_Death]) -> Steps[None]:
        """All have died. They go on from the one that came furthest, without the token that doomed it."""
        furthest = max(deaths, key=lambda death: death.end.position)
        ends = [death.end for death in deaths]
        tip = yield from self._rescuer.way_round(furthest.particle.tip, furthest.end, others=ends)
        if tip:
            self.particles += [replace(furthest.particle, tip=tip) for _ in deaths]
        elif not self._unstarted:
            yield from self._stop_short()
            if not self.particles:
                yield from self._finish_anyway(furthest)

    def _stop_short(self) -> Steps[None]:
        for end in (yield from self._rescuer.early_ends())[:EARLY_ENDS]:
            (judgement,) = yield from self._potential.judge([end])
            if judgement.passed:
                self.particles.append(Particle(end, judgement=judgement))
                return

    def _finish_anyway(self, death: _Death) -> Steps[None]:
        """The caller is owed a whole reply, even one that fails."""
        self._steers = False
        self.particles = [death.particle]
        self._moving = [death.particle]
        yield from self._weigh([death.end])

    def _is_over(self) -> bool:
        if not self._running and not self._unstarted:
            return True
        if self._graded or (self._potential.votes and self._steers):  # copies are no independent votes
            return False
        known = [particle.judgement if particle.tip.final else None for particle in self.particles]
        return choice.is_settled([*known, *[None] * self._unstarted], self._potential.votes)

    def _commit(self) -> list[Node]:
        state = self._state
        if self._is_over():
            finished, shares = self.outcome
            judgements = [particle.judgement for particle in finished]
            self.winner = finished[choice.chosen(judgements, shares, state.rng.random())]
            state.particles = [self.winner.tip]
            return state.commit()
        if self._unstarted:
            return []
        may_win = [one.tip for one in self.particles if one.judgement.passed or not self._any_passed]
        return state.commit(among=may_win, margin=REACH if self._steers else 0)
