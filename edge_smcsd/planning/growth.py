"""Grow one round's trie within a plan: whom to ask at each node, and which draws repay a row.

A node's reach is the estimated chance that the reply passes through it, which is the tokens that its row adds.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..smc import sampler
from ..smc.node import Node
from ..smc.round import Round, Steps
from ..smc.state import State
from ..smc.trie import Proposal, Trie
from .acceptance import Acceptance, with_draws
from .planner import Plan
from .proposer import Offer, Proposer

LOOK_AHEAD = 4  # levels
MISS_TOKENS = 2.5  # a guess at what a miss loses, with the tokens that would have followed


class Choice(NamedTuple):
    proposer: Proposer
    offer: Offer
    best: float  # the acceptance rate of its likeliest token


class Growth:
    """The round's `Policy`."""

    def __init__(self, state: State, plan: Plan, acceptance: Mapping[Proposer, Acceptance]) -> None:
        self._state, self._plan, self._acceptance = state, plan, acceptance
        live = [node for node in state.particles if not node.final]
        self._reach = {root: live.count(root) / len(state.particles) for root in live}
        self._frontier, self._levels = list(self._reach), 0
        self._choices: dict[Node, Choice] = {}
        self._predicted: dict[Node, list[float]] = {}  # for each draw

    def propose(self, trie: Trie) -> Steps[dict[Node, Proposal]]:
        plan, choices = self._plan, self._choices
        # The last token of a reply comes from the target: drafting it would save nothing.
        nodes = [node for node in self._frontier if node.position + 1 < self._state.last_position]
        self._frontier, self._levels = [], self._levels + 1
        if not nodes or self._levels > plan.depth:
            return {}
        for proposer in plan.free:
            for node, choice in (yield from self._ask(proposer, trie, nodes)).items():
                choices[node] = max(choices.get(node, choice), choice, key=lambda either: either.best)
        if plan.draft and (doubtful := self._worth_a_step(trie, nodes)):
            choices |= yield from self._ask(plan.draft, trie, doubtful)
        drawn = {node: choices[node] for node in nodes if node in choices and self._worth_drawing(trie, node)}
        return {node: Proposal(c.offer.tokens, c.offer.probs, c.proposer.lenient) for node, c in drawn.items()}

    def worth_scoring(self, trie: Trie, node: Node) -> list[Node]:
        fork, choice, kept = trie.forks[node], self._choices[node], list[Node]()
        estimate = self._acceptance[choice.proposer]
        self._predicted[node] = rates = [estimate.of(choice.offer.confidence[draw]) for draw in fork.draws]
        # The chance that any draw is accepted, shared among the draws by their own rates.
        share = self._reach[node] * with_draws(sum(rates) / len(rates), len(set(fork.children))) / sum(rates)
        for child, rate in dict(zip(fork.children, rates)).items():
            self._reach[child] = share * rate * fork.children.count(child)
            if not child.final and self._pays(self._reach[child], len(trie.scored) + len(kept), choice):
                kept.append(child)
        self._frontier += kept
        return kept

    def learn(self, verified: Round) -> None:
        for node, trial in verified.trials.items():
            estimate = self._acceptance[self._choices[node].proposer]
            for predicted, chance in zip(self._predicted[node], trial.chances):
                estimate.observe(predicted, chance, trial.weight / len(trial.chances))

    def _ask(self, proposer: Proposer, trie: Trie, nodes: list[Node]) -> Steps[dict[Node, Choice]]:
        yield from proposer.read(trie.tips, nodes)
        state, choices = self._state, {}
        greedy = state.settings["temperature"] == 0 and state.method.guarded
        for node in nodes:
            offer = proposer.propose(node)
            if offer and (state.constrained or offer.tokens[offer.tokens.argmax()] >= state.size):
                offer = offer.among(sampler.possible(state, node, offer.tokens))
            if offer and greedy and len(trie.particles_at(node)) == 1:  # one draw then has no use for variety
                offer = offer.among([offer.probs.argmax()])
            if offer:
                best = self._acceptance[proposer].of(offer.confidence[offer.probs.argmax()])
                choices[node] = Choice(proposer, offer, best)
        return choices

    def _worth_a_step(self, trie: Trie, nodes: list[Node]) -> list[Node]:
        """The nodes at which the draft should run, if together they repay its step."""
        plan = self._plan

        def doubtful(node: Node) -> bool:
            # A draft recovers about half of a free guess's misses.
            best = self._choices[node].best
            recovered = max(plan.acceptance, (1 + best) / 2) - best
            return self._reach[node] * recovered * MISS_TOKENS >= plan.rate * plan.costs.step(1)

        nodes = [node for node in nodes if node not in self._choices or doubtful(node)]
        gain = sum(self._reach[node] * with_draws(plan.acceptance, len(trie.particles_at(node))) for node in nodes)
        # The plan has counted the first step already.
        return nodes if nodes and (not trie.forks or self._pays(gain, len(trie.scored), None, len(nodes))) else []

    def _worth_drawing(self, trie: Trie, node: Node) -> bool:
        """Not if even the likeliest token would not repay a row."""
        choice, reach = self._choices[node], self._reach[node]
        draws = len(trie.particles_at(node)) if len(choice.offer.tokens) > 1 else 1
        if not (pays := self._pays(reach * with_draws(choice.best, draws), len(trie.scored), choice)):
            # The estimate stands in for the draw, or a draft too poor to draw from would never be found out.
            self._acceptance[choice.proposer].observe(choice.best, choice.best, reach)
        return pays

    def _pays(self, gain: float, rows: int, known: Choice | None, width: int = 1) -> bool:
        """Whether `width` more rows, worth `gain` tokens, repay their time, by themselves or with a few levels more.

        That is, gain·(1 + α + … + α^k−1) > rate·(the steps still to take + scoring(rows + k·width) − scoring(rows)).
        """
        plan, costs = self._plan, self._plan.costs
        if not plan.rate:
            return True
        # A free proposer that is sure tends to stay so: a match that holds grows longer.
        onward = max(plan.acceptance, known.best if known and known.proposer is not plan.draft else 0.0)
        step, earned = costs.step(width), 0.0
        spent = (0.0 if known and plan.draft else step) - costs.scoring(rows)
        for levels in range(1, LOOK_AHEAD + 1):
            earned += gain
            if earned > plan.rate * (spent + costs.scoring(rows + levels * width)):
                return True
            gain, spent = gain * onward, spent + step
        return False
