"""The sampling settings, applied at a node with that node's own history. They define p."""

import math

import numpy as np

from ..errors import InputError, ModelError
from ..settings import FORMS, Settings
from . import scan, truncation
from .distribution import Distribution, Listed, Softmax
from .node import Crossroads, Node
from .state import State


def adjusted(state: State, node: Node, logits: np.ndarray) -> np.ndarray:
    """Logits after bias, penalties, bans and grammar."""
    logits = logits[: state.vocabulary_size]
    settings = state.settings
    penalised = settings["repeat_penalty"] != 1 or settings["presence_penalty"] or settings["frequency_penalty"]
    if len(state.biased) or penalised or node.taken_back:
        logits = logits.copy()
        known = state.biased < len(logits)
        logits[state.biased[known]] += state.biases[known]
        logits[[token for token in node.taken_back if token < len(logits)]] = -np.inf
    if penalised:
        _penalise(state, node, logits)
    allowed = _allowed(state, node)
    if allowed is None:
        return logits
    allowed = allowed[: len(logits)]
    masked = np.where(allowed, logits, np.float32(-np.inf))
    constraint = state.constraint(node)
    if isinstance(constraint, Crossroads):
        _bequeath(masked, logits[~allowed], constraint.heirs[: len(logits)])
    return masked


def _bequeath(masked: np.ndarray, banned: np.ndarray, heirs: np.ndarray) -> None:
    candidates = np.flatnonzero(heirs)
    if len(candidates) and len(banned):
        heir = candidates[masked[candidates].argmax()]
        masked[heir] = np.logaddexp(masked[heir], np.logaddexp.reduce(banned))


def check_numbers(logits: np.ndarray) -> None:
    """For a model's own logits, when no token is left of them: is it the model's fault, and not the grammar's?"""
    if not math.isfinite(scan.peak(logits)):
        raise ModelError("the model produced logits that are not numbers; its file may be damaged")


def _penalise(state: State, node: Node, logits: np.ndarray) -> None:
    settings = state.settings
    length = node.position + 1
    recent_length = settings["repeat_last_n"] if settings["repeat_last_n"] >= 0 else length
    recent = np.array(state.history(node, recent_length), np.int64)
    own = np.array(state.history(node, length - state.prompt_length), np.int64)
    scan.penalise(
        logits, recent, own, settings["repeat_penalty"], settings["presence_penalty"], settings["frequency_penalty"]
    )


def _allowed(state: State, node: Node) -> np.ndarray | None:
    constraint = state.constraint(node)
    return constraint.allowed if constraint else None


def target(state: State, node: Node, logits: np.ndarray) -> Distribution:
    """p."""
    probs = sampled(adjusted(state, node, logits), state.settings)
    if probs is None:
        check_numbers(logits)
        raise _dead_end(state.settings)
    return probs


def _dead_end(settings: Settings) -> InputError:
    if settings["banned_strings"]:
        return InputError("the reply cannot go on without one of the banned_strings", "banned_strings")
    form = next((name for name in FORMS if settings.get(name)), "schema")
    return InputError(f"no token of this model can continue the {form}", form)


def sampled(logits: np.ndarray, settings: Settings) -> Distribution | None:
    """After temperature, top-k, top-p and min-p. None if no logit is a number."""
    temperature = settings["temperature"]
    top_k = settings["top_k"] if settings["top_k"] < len(logits) else 0
    top_p = settings["top_p"]
    min_p = settings["min_p"]
    if temperature == 0:
        peaks = scan.block_peaks(logits)
        tokens, probs = scan.near_peak(logits, peaks, 0.0, 0.0)
        return Listed(logits, peaks, tokens, probs) if len(tokens) else None
    if top_k or top_p < 1 or min_p > 0:
        return truncation.truncated(logits, temperature, top_k, top_p, min_p)
    whole = Softmax(logits, temperature)
    return whole if math.isfinite(whole.top) else None


def possible(state: State, node: Node, tokens: np.ndarray) -> np.ndarray:
    """Which of these tokens the vocabulary has and the grammar allows."""
    known = tokens < state.vocabulary_size
    allowed = _allowed(state, node)
    if allowed is None:
        return known
    return known & allowed[np.where(known, tokens, 0)]
