"""The sampling settings, applied at a node with that node's own history. They define p."""

import math

import numpy as np

from ..errors import InputError, ModelError
from . import distribution
from .node import Constraint, Node
from .state import State

# A grammar is asked only about tokens within this many nats of the likeliest one that it allows.
GRAMMAR_SPAN = 14.0


def adjusted(state: State, node: Node, logits: np.ndarray, span: float) -> np.ndarray | None:
    """Logits after bias, penalties and grammar; None if the grammar allows nothing."""
    settings, logits = state.settings, logits[: state.size]
    if not math.isfinite(distribution.peak(logits)):
        raise ModelError("the model produced logits that are not numbers; its file may be damaged")
    penalties = (settings["repeat_penalty"], settings["presence_penalty"], settings["frequency_penalty"])
    if len(state.biased) or penalties != (1, 0, 0):
        logits, known = logits.copy(), state.biased < len(logits)
        logits[state.biased[known]] += state.biases[known]
    if penalties != (1, 0, 0):
        window = settings["repeat_last_n"] if settings["repeat_last_n"] >= 0 else node.position + 1
        recent = np.array(state.history(node, window), np.int64)
        own = np.array(state.history(node, node.position + 1 - state.prompt_length), np.int64)
        distribution.penalise(logits, recent, own, *penalties)
    constraint = state.constraint(node)
    return _constrained(logits, constraint, span) if constraint else logits


def target(state: State, node: Node, logits: np.ndarray) -> np.ndarray:
    settings, temperature = state.settings, state.settings["temperature"]
    if (allowed := adjusted(state, node, logits, GRAMMAR_SPAN * temperature)) is None:
        raise InputError("no token of this model can continue the schema", "schema")
    probs = distribution.softmax(allowed, temperature)
    if (cuts := (settings["top_k"], settings["top_p"], settings["min_p"])) != (0, 1, 0) and temperature:
        distribution.truncate(probs, *cuts)
    return probs


def possible(state: State, node: Node, tokens: np.ndarray) -> np.ndarray:
    """Which of these tokens the vocabulary has and the grammar allows."""
    constraint, known = state.constraint(node), tokens < state.size
    return known & constraint.allows(tokens * known) if constraint else known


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
