"""One reply, round by round: grow, score, weigh, resample, commit."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ..caches.view import Lane
from ..planning.costs import Profile
from ..planning.growth import Grower
from ..planning.planner import Plan, Planner, Situation
from ..proposers import draft_window
from ..settings import MOST_ROWS, Settings
from ..smc import weights
from ..smc.method import Method
from ..smc.protocol import Constraint
from ..smc.sampler import Sampler
from ..smc.trie import DRAFT, TARGET, Node, Trie, common_ancestor
from ..smc.weigh import Walk, Weigher
from .job import Job, Steps


@dataclass
class Tally:
    """Running counts. Particles and ESS are sums over the rounds."""

    cached_tokens: int = 0
    rounds: int = 0
    plain_rounds: int = 0
    target_rows: int = 0
    resamples: int = 0
    particles: int = 0
    ess: float = 0.0
    draft_outrun: bool = False
    started: float = 0.0
    prompt_read: float = 0.0
    prompt_model_seconds: tuple[float, ...] = ()


class Generation(Job):
    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        profile: Profile,
        ends: Collection[int],
        vocabulary_size: int,
        window: int,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(prompt, settings["cache"])
        self.settings, self.method, self.ends = settings, Method.of(settings), ends
        self.least_seats = self.method.particles or 1
        self.last_position = min(window, len(prompt) + (settings["max_tokens"] or window)) - 1
        self.particles[0].constraint = constraint
        self.log_weights: np.ndarray = np.zeros(1)
        self.log_evidence = 0.0  # the log of the mean weight, which resampling would forget
        self.tally = Tally()
        self.rng = np.random.default_rng(None if settings["seed"] is None else settings["seed"] % 2**64)
        self.sampler = Sampler(settings, prompt, vocabulary_size)
        self.planner = Planner(profile, self.method.particles, self.method.depth)
        self.grower = Grower(
            self, self.sampler, self.planner.survival, self.rng, self.method.guarded, self.finished, self.last_position
        )
        self._constrained = constraint is not None

    def deliver(self, nodes: list[Node]) -> bool:
        """Called with tokens that are final; returns whether to go on."""
        return True

    def weighed(self, ess: float, resampling: bool) -> None:
        """Called in each round, before resampling."""

    def finished(self, node: Node) -> bool:
        return node.position >= self.prompt_length and (node.token in self.ends or node.position >= self.last_position)

    def steps(self) -> Steps[None]:
        yield from self._read_prompt()
        while True:
            self._slide_draft()
            plan = self._plan()
            trie = Trie(self.particles, [i for i, node in enumerate(self.particles) if not self.finished(node)])
            for lane in self.lanes:
                lane.place(self.particles)
            yield from self.grower.grow(trie, plan)
            moving = [i for i, tip in enumerate(trie.tips) if tip in trie.scored]
            logits = yield from self.evaluate(TARGET, trie.tips, moving, trie.scored)
            self._weigh(trie, logits)
            self._resample_if_uneven()
            self._enforce_lag()
            if not self._commit():
                return

    def _read_prompt(self) -> Steps[None]:
        self.tally.started = time.perf_counter()
        self.tally.cached_tokens = self.lanes[TARGET].resume(self.particles[0])
        if len(self.lanes) > DRAFT and self.method.depth != 0:
            self._slide_draft()
            self.lanes[DRAFT].resume(self.particles[0])
        yield from self.read_prompt(TARGET)
        if self._best_plan().drafts:
            yield from self.read_prompt(DRAFT)
        self.tally.prompt_read, self.tally.prompt_model_seconds = time.perf_counter(), tuple(self.model_seconds)

    def _slide_draft(self) -> None:
        """Without a guard nothing makes up for what the draft cannot see, so it then sees everything."""
        if len(self.lanes) > DRAFT and self.method.guarded:
            windows = (lane.model.window for lane in self.lanes)
            self.lanes[DRAFT].skip(draft_window.skipped(len(self.sampler.tokens), *windows))

    def _draft_backlog(self) -> int | None:
        if len(self.lanes) <= DRAFT or self.method.depth == 0:
            return None
        lane = self.lanes[DRAFT]
        if lane.seen(self.length) > lane.model.window:
            self.tally.draft_outrun = True
            return None
        # A seeded reply must not depend on what the cache happened to hold.
        if self.settings["seed"] is not None and not self.grower.draft_steps:
            return lane.seen(self.length)
        return lane.unread(self.particles[0])

    def _best_plan(self) -> Plan:
        length, allowance = self.length, self.allowance
        situation = Situation(length, allowance.replies, self._constrained, length - self.lanes[-1].seen(length))
        produced, remaining = length - self.prompt_length, self.last_position + 1 - length
        # A chain keeps its cells in order, so on a CPU its greedy text is plain decoding's to the last bit.
        seats = allowance.seats if self.settings["temperature"] or self.planner.profile.steady else 1
        plan = self.planner.plan(situation, seats, self._draft_backlog(), produced, remaining)
        return replace(plan, depth=0) if self.method.depth == 0 else plan

    def _plan(self) -> Plan:
        """The planner's choice, shrunk to what the caches could hold if this reply had them to itself."""
        plan = self._best_plan()
        lanes = self.lanes[: 1 + plan.drafts]
        if self._room(lanes) < plan.particles * (min(plan.depth, 2) + 1):
            self._decide(math.inf)
        if plan.particles != len(self.particles):
            self._resample(self.log_weights, plan.particles)
        return replace(plan, depth=max(0, min(plan.depth, min(MOST_ROWS, self._room(lanes)) // plan.particles - 1)))

    def _room(self, lanes: list[Lane]) -> int:
        trunk = common_ancestor(self.particles).position + 1
        branches = {node for tip in set(self.particles) for node in tip.since(trunk)}
        return min(lane.model.cells - lane.seen(trunk) for lane in lanes) - len(branches)

    def _weigh(self, trie: Trie, logits: dict[Node, np.ndarray]) -> None:
        weigher = Weigher(trie, logits, self.sampler, self.method, self.planner.survival, self.rng)
        walks = [weigher.walk(node, i) if node in logits else Walk(node, 0.0) for i, node in enumerate(self.particles)]
        if not any(walk.alive for walk in walks):
            longest = max(walks, key=lambda walk: (walk.end.position, walk.log_weight))
            walks, self.log_evidence = [weigher.bonus(longest.end)] * len(walks), -math.inf
        self.particles = [walk.end for walk in walks]
        self.log_weights = self.log_weights + [walk.log_weight if walk.alive else -math.inf for walk in walks]
        self.planner.observe_weights(sum(walk.log_weight**2 for walk in walks) / len(walks))
        self.tally.rounds += 1
        self.tally.plain_rounds += not trie.forks
        self.tally.target_rows += len(trie.scored)
        self.tally.particles += len(walks)

    def _resample_if_uneven(self) -> None:
        ess = weights.effective_size(self.log_weights)
        self.tally.ess += ess
        resampling = bool(ess < len(self.particles) / 2 or self.log_weights.min() == -math.inf)
        self.weighed(ess, resampling)
        if resampling:
            self._resample(self.log_weights, len(self.particles))
            self.tally.resamples += 1

    def _resample(self, log_weights: np.ndarray, count: int) -> None:
        self.log_evidence += weights.log_mean(self.log_weights)
        self.particles = [self.particles[i] for i in weights.systematic(log_weights, count, self.rng.random())]
        self.log_weights = np.zeros(count)

    def _enforce_lag(self) -> None:
        live = [node.position for node in self.particles if not self.finished(node)]
        if not live or self.method.lag == 0:
            self._decide(math.inf)
        elif (cut := self.length - 1 - self.method.lag) > common_ancestor(self.particles).position:
            self._decide(min(cut, min(live)))

    def _decide(self, cut: float) -> None:
        """Draw a particle by weight, and keep those that equal it up to position `cut`."""
        prefixes = [node.ancestor(int(min(cut, node.position))) for node in self.particles]
        chosen = prefixes[weights.systematic(self.log_weights, 1, self.rng.random())[0]]
        self._resample(np.where([prefix is chosen for prefix in prefixes], self.log_weights, -np.inf), len(prefixes))

    def _commit(self) -> bool:
        shared = common_ancestor(self.particles)
        final = shared.since(len(self.sampler.tokens))
        self.sampler.tokens += [node.token for node in final]
        for node in final:
            # Only the newest grammar state is still needed.
            self.sampler.constraint(node)
            assert node.parent
            node.parent.constraint = None
        return (not final or self.deliver(final)) and not self.finished(shared)
