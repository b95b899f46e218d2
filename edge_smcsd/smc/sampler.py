"""The sampling settings, applied at a node with that node's own history. They define the target's law."""

import math

import numpy as np

from ..errors import InputError, ModelError
from ..settings import Settings
from . import distribution
from .protocol import Constraint
from .trie import Node, Proposal

# A guarded draft is sharper than the target and drops its tail. That offsets the sloppiness that it lets through.
DRAFT_SHARPNESS = 0.6
DRAFT_SPAN = 4.0  # nats
GREEDY_DRAFT_TEMPERATURE = 0.5  # only to tell sure guesses from unsure ones, and to vary several particles
# A grammar is asked only about tokens within this many nats of the likeliest one that it allows.
GRAMMAR_SPAN = 14.0


class Sampler:
    def __init__(self, settings: Settings, prompt: list[int], size: int) -> None:
        self.settings, self.size = settings, size
        self.tokens, self.prompt_length = list(prompt), len(prompt)  # the prompt and all that is committed
        self._biased = np.array(list(settings["logit_bias"]), np.int64)
        self._biases = np.array(list(settings["logit_bias"].values()), np.float32)
        self._penalises = (settings["repeat_penalty"], settings["presence_penalty"], settings["frequency_penalty"]) != (
            1,
            0,
            0,
        )
        self._truncates = (settings["top_k"], settings["top_p"], settings["min_p"]) != (0, 1, 0) and settings[
            "temperature"
        ] > 0

    def history(self, node: Node, length: int) -> list[int]:
        """The last `length` tokens up to a node that is, or descends from, the last committed one."""
        undecided = [step.token for step in node.since(max(len(self.tokens), node.position + 1 - length))]
        return self.tokens[max(0, len(self.tokens) - length + len(undecided)) :] + undecided

    def _adjusted(self, logits: np.ndarray, node: Node, span: float) -> np.ndarray | None:
        """Logits after bias, penalties and grammar; None if the grammar allows nothing."""
        settings, logits = self.settings, logits[: self.size]
        if not math.isfinite(distribution.peak(logits)):
            raise ModelError("the model produced logits that are not numbers; its file may be damaged")
        if len(self._biased) or self._penalises:
            logits, known = logits.copy(), self._biased < len(logits)
            logits[self._biased[known]] += self._biases[known]
        if self._penalises:
            window = settings["repeat_last_n"] if settings["repeat_last_n"] >= 0 else node.position + 1
            recent = np.array(self.history(node, window), np.int64)
            own = np.array(self.history(node, node.position + 1 - self.prompt_length), np.int64)
            penalties = (settings["repeat_penalty"], settings["presence_penalty"], settings["frequency_penalty"])
            distribution.penalise(logits, recent, own, *penalties)
        constraint = self.constraint(node)
        return _constrained(logits, constraint, span) if constraint else logits

    def constraint(self, node: Node) -> Constraint | None:
        if node.constraint is None and node.parent and node.position >= self.prompt_length:
            before = node.parent.constraint
            node.constraint = before.after(node.token) if before else None
        return node.constraint

    def target(self, logits: np.ndarray, node: Node) -> np.ndarray:
        settings = self.settings
        adjusted = self._adjusted(logits, node, GRAMMAR_SPAN * settings["temperature"])
        if adjusted is None:
            raise InputError("no token of this model can continue the schema", "schema")
        probs = distribution.softmax(adjusted, settings["temperature"])
        if self._truncates:
            distribution.truncate(probs, settings["top_k"], settings["top_p"], settings["min_p"])
        return probs

    def draft(self, logits: np.ndarray, node: Node, guarded: bool, particles: int) -> Proposal | None:
        """Without a guard nothing makes up for what the draft leaves out, so it is then neither cut nor sharpened."""
        temperature, span = self.settings["temperature"], math.inf
        if guarded:
            # Many particles need variety, and their weights do the offsetting.
            sharpness = 1 - (1 - DRAFT_SHARPNESS) / math.sqrt(particles)
            temperature, span = temperature * sharpness or GREEDY_DRAFT_TEMPERATURE, DRAFT_SPAN + math.log(particles)
        adjusted = self._adjusted(logits, node, min(span, 2 * GRAMMAR_SPAN) * temperature)
        if adjusted is None:
            return None
        return Proposal(*distribution.propose(adjusted, temperature, span if temperature else 0.0))


def _constrained(logits: np.ndarray, constraint: Constraint, span: float) -> np.ndarray | None:
    """Asking a grammar costs far more than a softmax, so ask about the likely tokens and widen as needed."""
    top, depth = float(distribution.peak(logits)), span
    while True:
        tokens = distribution.at_least(logits, top - depth)
        allowed = tokens[constraint.allows(tokens)]
        if len(allowed):
            needed = top - float(logits[allowed].max()) + span
            if needed <= depth:
                break
            depth = needed
        elif len(tokens) == len(logits) or depth > 1e30:
            return None
        else:
            depth = 1.5 * depth + 2
    masked = np.full(len(logits), -np.inf, np.float32)
    allowed = allowed[logits[allowed] >= np.float32(top - needed)]
    masked[allowed] = logits[allowed]
    return masked
