"""What the target thinks of each token of a reply."""

import math

import numpy as np

from ..engine.job import Job, Steps
from ..settings import Settings
from . import distribution
from .sampler import Sampler
from .trie import TARGET, Node, TokenScore

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
TAIL = 0.01


def score_token(logits: np.ndarray, probs: np.ndarray, token: int, top: int) -> TokenScore:
    peak = float(distribution.peak(logits))
    normaliser = peak - math.log(distribution.peak(distribution.softmax(logits, 1.0)))

    def logprob(of: int) -> float:
        return max(LOWEST_LOGPROB, min(0.0, float(logits[of]) - normaliser))

    likeliest = np.argpartition(-logits, min(top, len(logits) - 1))[:top].tolist() if top else []
    alternatives = sorted(((other, logprob(other)) for other in likeliest), key=lambda pair: -pair[1])
    excess = -math.log(max(probs[token], 1e-30)) - distribution.entropy(probs)
    return TokenScore(token, logprob(token), alternatives, excess, bool(probs[token] < TAIL * distribution.peak(probs)))


class Rescoring(Job):
    """Reads a finished reply with the target alone."""

    def __init__(self, prompt: list[int], reply: list[int], settings: Settings, size: int) -> None:
        super().__init__(prompt)
        self.sampler, self.reply = Sampler(settings, prompt, size), reply
        self.scores: list[TokenScore] = []

    def steps(self) -> Steps[None]:
        self.lanes[TARGET].resume(self.particles[0])
        yield from self.read_prompt(TARGET)
        for start in range(0, len(self.reply), 64):
            tokens, nodes = self.reply[start : start + 64], [self.particles[0]]
            for token in tokens:
                nodes.append(Node(token, nodes[-1]))
            logits = yield from self.evaluate(TARGET, [nodes[-2]], [0], nodes[:-1])
            for node, token in zip(nodes, tokens):
                self.scores.append(score_token(logits[node], self.sampler.target(logits[node], node), token, 0))
            self.sampler.tokens += tokens
            self.particles = [nodes[-1]]
