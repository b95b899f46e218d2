"""What to do when a check has doomed every particle. Like any ban, it departs from p × ψ."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .choice import Potential
from .distribution import Distribution
from .node import Node
from .round import Steps
from .state import State

TRIES = 2  # further ones that fail near one place, before the fault is sought further back
SCREENED = 64  # of the likeliest tokens, which are judged at once where a second try has failed too
PROGRESS = 8  # tokens beyond an obstacle, after which it counts as overcome
REACH = 32  # tokens that stay undecided, so that they can be taken back
PATIENCE = 2  # the tokens that may be taken back in all, for each one of the longest text so far
UNLIKELIEST_END = 12.0  # nats under the likeliest token. SmolLM2's ends of sentences lie within it, and little else


class Ending(NamedTuple):
    """An end token that the model thought of, and did not take."""

    node: Node
    token: int
    nats_behind: float


class Rescuer:
    def __init__(self, state: State, potential: Potential) -> None:
        self._state = state
        self._potential = potential
        self._likeliest: dict[Node, list[int]] = {}  # after this round's roots that are a second try
        self._endings: list[Ending] = []
        self.begin_wave()

    def begin_wave(self) -> None:
        self._obstacle = -PROGRESS
        self._furthest = self._state.prompt_length
        self._tries = 0
        self._taken_back = 0

    def observe(self, visited: Mapping[Node, Distribution]) -> None:
        """Keep what it may need of a round's logits, which do not last."""
        self._likeliest = {}
        ends = self._potential.end_tokens
        for node, p in visited.items():
            if node.taken_back:
                best = np.argpartition(-p.logits, min(SCREENED, len(p.logits) - 1))[:SCREENED]
                self._likeliest[node] = best[np.isfinite(p.logits[best])].tolist()
            if ends:
                token = max(ends, key=p.logits.item)
                nats_behind = float(p.peaks.max()) - p.logits.item(token)
                if nats_behind < UNLIKELIEST_END and node.position >= self._state.prompt_length:
                    self._endings.append(Ending(node, token, nats_behind))

    def way_round(self, root: Node, end: Node, others: Collection[Node]) -> Steps[Node | None]:
        """Where to go on from, after a walk that was doomed, as were those that ended in the `others`.

        None if it is time to give up.
        """
        state = self._state
        on_the_way = end.since(root.position + 1)[:-1]
        doomed, *_ = *(yield from self._doomed(on_the_way)), end
        distance = self._distance(doomed)
        if distance is None or doomed.position < len(state.tokens):
            return None
        earlier = doomed.ancestor(max(doomed.position - distance, len(state.tokens)))
        # The earlier token may have been the only one left at its place, while the doomed one still has others.
        for culprit in dict.fromkeys([earlier, doomed]):
            tip = yield from self._without(culprit, others)
            if not state.is_dead_end(tip):
                return tip
        return None

    def _without(self, culprit: Node, others: Collection[Node]) -> Steps[Node]:
        """Its parent, at which it is banned, with any siblings that are doomed too."""
        state = self._state
        parent = culprit.parent
        assert parent
        siblings = [state.child(parent, token) for token in self._likeliest.get(parent, ())]
        screened = yield from self._doomed([node for node in siblings if not node.final])
        banned = {node.token for node in (culprit, *others, *screened) if node.parent is parent}
        return state.twin(parent, without=banned)

    def _doomed(self, nodes: Sequence[Node]) -> Steps[list[Node]]:
        judgements = yield from self._potential.judge(nodes)
        return [node for node, judgement in zip(nodes, judgements) if judgement.doomed]

    def _distance(self, doomed: Node) -> int | None:
        """From a doomed token back to the one to ban. It doubles while an obstacle stays.

        A first failure at a place is no obstacle: under a rule such as "no letter e" every other word has one.
        """
        distance = 0
        if doomed.parent and doomed.parent.taken_back:
            if doomed.position >= self._obstacle + PROGRESS:
                self._obstacle = doomed.position
                self._tries = 0
            self._tries += 1
            if self._tries > TRIES:
                distance = 2 ** (self._tries - TRIES - 1)

        self._furthest = max(self._furthest, doomed.position)
        self._taken_back += distance + 1
        allowed = PATIENCE * (self._furthest - self._state.prompt_length + REACH)
        return distance if distance < REACH and self._taken_back <= allowed else None

    def early_ends(self) -> Steps[list[Node]]:
        """Replies that stop short, the likeliest first. One of them may suit a limit on length."""
        state = self._state
        committed = state.tokens[state.prompt_length :]

        def is_open(ending: Ending) -> bool:
            return [node.token for node in ending.node.since(state.prompt_length)[: len(committed)]] == committed

        endings = sorted(filter(is_open, self._endings), key=lambda ending: ending.nats_behind)[:SCREENED]
        doomed = yield from self._doomed([ending.node for ending in endings])
        return [state.child(ending.node, ending.token) for ending in endings if ending.node not in doomed]
