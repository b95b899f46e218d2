"""The sampling settings, applied at a node with that node's own history. They define p."""

import math

import numpy as np

from ..errors import InputError, ModelError
from . import distribution
from .node import Node
from .state import State


def adjusted(state: State, node: Node, logits: np.ndarray) -> np.ndarray | None:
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
    if (allowed := _allowed(state, node)) is None:
        return logits
    logits = np.where(allowed[: len(logits)], logits, np.float32(-np.inf))
    return logits if distribution.peak(logits) > -math.inf else None


def _allowed(state: State, node: Node) -> np.ndarray | None:
    return constraint.allowed if (constraint := state.constraint(node)) else None


def target(state: State, node: Node, logits: np.ndarray) -> np.ndarray:
    settings, temperature = state.settings, state.settings["temperature"]
    if (allowed := adjusted(state, node, logits)) is None:
        raise InputError("no token of this model can continue the schema", "schema")
    probs = distribution.softmax(allowed, temperature)
    if (cuts := (settings["top_k"], settings["top_p"], settings["min_p"])) != (0, 1, 0) and temperature:
        distribution.truncate(probs, *cuts)
    return probs


def possible(state: State, node: Node, tokens: np.ndarray) -> np.ndarray:
    """Which of these tokens the vocabulary has and the grammar allows."""
    allowed, known = _allowed(state, node), tokens < state.size
    return known if allowed is None else known & allowed[tokens * known]
