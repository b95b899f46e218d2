"""The target's p at one node. A walk asks about a few tokens, so p is never written out over the vocabulary."""

import math
from abc import ABC, abstractmethod

import numpy as np

from . import draws, scan
from .jit import DOUBLES, TOKENS, jit

NO_TOKENS = np.empty(0, np.int32)
_LEAST_LOG = scan.LEAST_EXPONENT * math.log(2)


class Distribution(ABC):
    """It may read the model's logits, and so lasts no longer than they do."""

    logits: np.ndarray  # (V,), after bias, penalties and grammar
    peaks: np.ndarray  # of their blocks
    peak: float  # the likeliest token's probability

    @abstractmethod
    def of(self, token: int) -> float: ...

    @abstractmethod
    def split(self, tokens: np.ndarray) -> tuple[np.ndarray, float]:
        """The probabilities of these distinct tokens, and that of all others together."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, without: np.ndarray = NO_TOKENS) -> int:
        """Some token must be left."""

    @abstractmethod
    def raised(self, power: float) -> "Distribution":
        """p^α / Z"""

    @abstractmethod
    def entropy(self) -> float: ...


class Softmax(Distribution):
    """Every token keeps its share."""

    def __init__(self, logits: np.ndarray, temperature: float) -> None:
        self.logits = logits
        self._temperature = temperature
        self.peaks, self._masses, self.top, self.total = scan.block_masses(logits, temperature)
        self.peak = 1 / self.total if self.total else 0.0

    def of(self, token: int) -> float:
        log_weight = (self.logits.item(token) - self.top) / self._temperature
        return math.exp(log_weight) * self.peak if log_weight > _LEAST_LOG else 0.0

    def split(self, tokens: np.ndarray) -> tuple[np.ndarray, float]:
        return scan.split(self.logits, self._masses, tokens, self.top, self._temperature)

    def draw(self, rng: np.random.Generator, without: np.ndarray = NO_TOKENS) -> int:
        """First a block, and then a place in that."""
        masses = self._masses
        if len(without):
            masses = scan.masses_without(self.logits, masses, without, self.top, self._temperature)
        block = draws.draw(masses, rng.random())
        weights = scan.block_without(self.logits, block, without, self.top, self._temperature)
        return block * scan.BLOCK + draws.draw(weights, rng.random())

    def raised(self, power: float) -> "Softmax":
        return Softmax(self.logits, self._temperature / power)

    def entropy(self) -> float:
        _, probs = scan.near_peak(self.logits, self.peaks, self._temperature, -math.log(1e-12))
        return _entropy(probs)


class Listed(Distribution):
    """Only some tokens are left, as by top-k or at temperature 0."""

    def __init__(self, logits: np.ndarray, peaks: np.ndarray, tokens: np.ndarray, probs: np.ndarray) -> None:
        """`tokens` are in order."""
        self.logits = logits
        self.peaks = peaks
        self.peak = float(probs.max())
        self._tokens = tokens
        self._probs = probs

    def of(self, token: int) -> float:
        listed, _ = self.split(np.array([token], np.int32))
        return listed.item()

    def split(self, tokens: np.ndarray) -> tuple[np.ndarray, float]:
        listed, others = _take_out(self._tokens, self._probs, tokens)
        return listed, float(others.sum())

    def draw(self, rng: np.random.Generator, without: np.ndarray = NO_TOKENS) -> int:
        _, others = _take_out(self._tokens, self._probs, without)
        return self._tokens.item(draws.draw(others, rng.random()))

    def raised(self, power: float) -> "Listed":
        weights = (self._probs / self.peak) ** power
        return Listed(self.logits, self.peaks, self._tokens, weights / weights.sum())

    def entropy(self) -> float:
        return _entropy(self._probs)


@jit((TOKENS, DOUBLES, TOKENS))
def _take_out(tokens: np.ndarray, probs: np.ndarray, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities of the `taken` tokens, and `probs` with zeros in their places."""
    listed = np.zeros(len(taken))
    others = probs.copy()
    for i, token in enumerate(taken):
        place = np.searchsorted(tokens, token)
        if place < len(tokens) and tokens[place] == token:
            listed[i] = probs[place]
            others[place] = 0
    return listed, others


def _entropy(probs: np.ndarray) -> float:
    possible = probs[probs > 0]
    return float(-(possible * np.log(possible)).sum())
