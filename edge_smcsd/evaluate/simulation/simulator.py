"""Run each batch here, and keep the time that would have passed on the other device."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...api.host_costs import host_costs_without_masks
from ...caches.model import Meanwhile, Row, nothing
from ...engine.runner import Runner
from ...errors import InputError
from ...llama.model import LlamaModel
from ...planning.costs import Costs, Profile
from .devices import Device

UNUSED_LOGIT = -1e9  # of the padding. It is finite, so it takes as long to scan as any other


@dataclass
class Ledger:
    """Of one reply, from the end of its prompt."""

    device_seconds: float = 0.0  # by the tables
    rebuild_seconds: float = 0.0
    own_seconds: float = 0.0  # that our code really took
    hidden_seconds: float = 0.0  # of those, while the device would have been at work
    batches: int = 0
    rebuilds: int = 0

    @property
    def seconds(self) -> float:
        return self.device_seconds + self.rebuild_seconds + self.own_seconds - self.hidden_seconds


class Simulator:
    """For one reply at a time."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.vocabulary_size = device.vocabulary_size
        self.begin()

    def profile(self, has_draft: bool) -> Profile:
        device = self.device
        if has_draft and device.draft is None:
            raise InputError(f"{device.name} has no costs for a draft; simulate it with --draft none")
        return Profile(
            target=device.target,
            draft=device.draft if has_draft else None,
            static_shapes=device.on_gpu,
            host=host_costs_without_masks(device.vocabulary_size),
        )

    def runner(self, model: LlamaModel, costs: Costs) -> Runner:
        return _SimulatedRunner(self, model, costs)

    def begin(self) -> None:
        self.ledger = Ledger()
        self._resumed_at = time.perf_counter()

    def pause(self) -> None:
        """All the time since `resume` was our own."""
        self.ledger.own_seconds += time.perf_counter() - self._resumed_at

    def resume(self) -> None:
        self._resumed_at = time.perf_counter()


class _SimulatedRunner(Runner):
    def __init__(self, simulator: Simulator, model: LlamaModel, costs: Costs) -> None:
        super().__init__(model, model.cache, costs, simulator.device.on_gpu)
        self._simulator = simulator
        self._model = model
        self._padded = np.empty((0, simulator.vocabulary_size), np.float32)

    def _compute(self, rows: Sequence[Row], meanwhile: Meanwhile) -> np.ndarray:
        """The chores come first, so that whoever they wake runs during the batch, as beside a real device."""
        simulator = self._simulator
        model = self._model
        started = time.perf_counter()
        meanwhile()
        chore_seconds = time.perf_counter() - started
        simulator.pause()
        reused_before = model.reused_graphs
        native_before = model.native_seconds
        simulator.resume()
        logits = model.run(rows, nothing)
        simulator.pause()

        simulator.ledger.own_seconds -= model.native_seconds - native_before
        reads_prompt = len(logits) == 0 and simulator.ledger.batches == 0
        if reads_prompt:
            simulator.begin()
        else:
            self._charge(rows, rebuilt=model.reused_graphs == reused_before, chore_seconds=chore_seconds)
        logits = self._widened(logits)
        simulator.resume()
        return logits

    def _charge(self, rows: Sequence[Row], rebuilt: bool, chore_seconds: float) -> None:
        costs = self.costs
        ledger = self._simulator.ledger
        seconds = costs.unpadded(len(rows), context=rows[0].position)
        ledger.device_seconds += seconds
        ledger.batches += 1
        if self.on_gpu:
            ledger.hidden_seconds += min(chore_seconds, seconds)
        if rebuilt:
            ledger.rebuilds += 1
            ledger.rebuild_seconds += costs.rebuild

    def _widened(self, logits: np.ndarray) -> np.ndarray:
        rows, width = logits.shape
        is_cut_short = width < self._model.vocabulary.size
        if is_cut_short or width >= self._simulator.vocabulary_size:
            return logits
        if rows > len(self._padded):
            self._padded = np.empty((rows, self._simulator.vocabulary_size), np.float32)
        padded = self._padded[:rows]
        padded[:, :width] = logits
        padded[:, width:] = UNUSED_LOGIT
        return padded
