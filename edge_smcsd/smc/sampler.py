"""The sampling settings, applied at a node with that node's own history. They define p."""

import math

import numpy as np

from ..errors import InputError, ModelError
from . import distribution
from .node import Node
from .state import State


def adjusted(state: State, node: Node, logits: np.ndarray) -> np.ndarray | None:
    """Logits after bias, penalties and grammar; None if the grammar allows nothing."""
    logits = logits[: state.vocabulary_size]
    if not math.isfinite(distribution.peak(logits)):
        raise ModelError("the model produced logits that are not numbers; its file may be damaged")
    settings = state.settings
    penalised = settings["repeat_penalty"] != 1 or settings["presence_penalty"] or settings["frequency_penalty"]
    if len(state.biased) or penalised:
        logits = logits.copy()
        known = state.biased < len(logits)
        logits[state.biased[known]] += state.biases[known]
    if penalised:
        _penalise(state, node, logits)
    allowed = _allowed(state, node)
    if allowed is None:
        return logits
    logits = np.where(allowed[: len(logits)], logits, np.float32(-np.inf))
    return logits if distribution.peak(logits) > -math.inf else None


def _penalise(state: State, node: Node, logits: np.ndarray) -> None:
    settings = state.settings
    length = node.position + 1
    recent_length = settings["repeat_last_n"] if settings["repeat_last_n"] >= 0 else length
    recent = np.array(state.history(node, recent_length), np.int64)
    own = np.array(state.history(node, length - state.prompt_length), np.int64)
    distribution.penalise(
        logits, recent, own, settings["repeat_penalty"], settings["presence_penalty"], settings["frequency_penalty"]
    )


def _allowed(state: State, node: Node) -> np.ndarray | None:
    constraint = state.constraint(node)
    return constraint.allowed if constraint else None


def target(state: State, node: Node, logits: np.ndarray) -> np.ndarray:
    """p, over the whole vocabulary."""
    settings = state.settings
    allowed = adjusted(state, node, logits)
    if allowed is None:
        raise InputError("no token of this model can continue the schema", "schema")
    probs = distribution.softmax(allowed, settings["temperature"])
    truncated = settings["top_k"] > 0 or settings["top_p"] < 1 or settings["min_p"] > 0
    if truncated and settings["temperature"] > 0:
        distribution.truncate(probs, settings["top_k"], settings["top_p"], settings["min_p"])
    return probs


def possible(state: State, node: Node, tokens: np.ndarray) -> np.ndarray:
    """Which of these tokens the vocabulary has and the grammar allows."""
    known = tokens < state.vocabulary_size
    allowed = _allowed(state, node)
    if allowed is None:
        return known
    return known & allowed[np.where(known, tokens, 0)]
