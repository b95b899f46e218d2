"""A context with recurrent states. It keeps to the few cases in which llama.cpp's rollback and copies are right."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..caches.model import Checkpoint, Meanwhile, Recurrent, Row, nothing
from ..caches.recurrent import RecurrentView
from .batch import address
from .model import LlamaModel
from .runtime import api
from .weights import Placement, Weights

_STATE_ONLY = api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def slots_for(parallel: int) -> int:
    """Each id is paid for in advance, with a state for every row that it may take back."""
    return parallel + RecurrentView.conversations


def _lengths(rows: Sequence[Row]) -> Counter[int]:
    return Counter(sequence for row in rows for sequence in row.sequences)


def _unshared(rows: Sequence[Row]) -> list[Row]:
    """A copy of each row for each of its sequences, since each has a state of its own. The first gives the logits."""
    return [
        row._replace(sequences=[sequence], wants_logits=row.wants_logits and sequence == row.sequences[0])
        for row in rows
        for sequence in row.sequences
    ]


def _padding(lengths: Counter[int], ends: dict[int, int]) -> list[Row]:
    """Rows that bring all sequences to one length, so that they are one pass."""
    longest = max(lengths.values())
    return [
        Row(token=0, position=end + i, sequences=[sequence], wants_logits=False)
        for sequence, end in ends.items()
        for i in range(longest - lengths[sequence])
    ]


class RecurrentModel(LlamaModel, Recurrent):
    cache = RecurrentView

    def __init__(self, weights: Weights, placement: Placement) -> None:
        self.slots = slots_for(placement.parallel)
        super().__init__(weights, placement)
        self.rollback = api.llama_n_rs_seq(self.context)
        # A later pass may move a state without its snapshots, so only the last one's sequences can be rewound.
        self._fresh: dict[int, int] = {}  # their lengths, without padding
        self._rewound: set[int] = set()  # llama.cpp applies a rewind in the next pass, and a copy would miss it

    def _parameters(self) -> Any:
        params = super()._parameters()
        params.n_rs_seq = self.placement.rollback
        return params

    def can_rewind(self, lengths: Collection[int]) -> bool:
        return max(lengths) <= self.rollback + 1 and max(lengths) * len(lengths) <= self._pass_rows

    def joins(self, rows: Sequence[Row]) -> bool:
        """Each further length would be a further pass over the weights."""
        lengths = _lengths(rows).values()
        one_pass = self.can_rewind(lengths) or (len(set(lengths)) == 1 and sum(lengths) <= self._pass_rows)
        return one_pass and super().joins(rows)

    def run(self, rows: Sequence[Row], meanwhile: Meanwhile = nothing) -> np.ndarray:
        for sequence in list(self._fresh):
            self._end_rewinding(sequence)
        lengths = _lengths(rows)
        ends = {sequence: row.position + 1 for row in rows for sequence in row.sequences}
        rewindable = self.can_rewind(lengths.values()) and not rows[0].piece
        padding = _padding(lengths, ends) if rewindable else []
        logits = super().run(_unshared(rows) + padding, meanwhile)
        self._rewound -= ends.keys()
        self._fresh = ends if rewindable else {}
        if self.states is not None:
            copies = [len(row.sequences) for row in rows]
            first_copies = list(itertools.accumulate(copies[:-1], initial=0))
            self.states = self.states[first_copies]
        return logits

    def rewind(self, sequence: int, length: int) -> bool:
        if sequence not in self._fresh or not api.llama_memory_seq_rm(self._memory, sequence, length, -1):
            return False
        del self._fresh[sequence]
        self._rewound.add(sequence)
        return True

    def _end_rewinding(self, sequence: int) -> None:
        """There is one rewind, so padding stays until it is clear that no other is wanted."""
        if sequence in self._fresh and super().held(sequence) > self._fresh[sequence]:
            self.rewind(sequence, self._fresh[sequence])
        self._fresh.pop(sequence, None)

    def fork(self, source: int, destination: int) -> None:
        self._end_rewinding(source)
        self.share(source, destination, -1, -1)
        if source in self._rewound:
            self.restore(destination, self.save(source), self.held(source))

    def save(self, sequence: int) -> Checkpoint:
        self._end_rewinding(sequence)
        saved = np.empty(api.llama_state_seq_get_size_ext(self.context, sequence, _STATE_ONLY), np.uint8)
        api.llama_state_seq_get_data_ext(self.context, address(saved), len(saved), sequence, _STATE_ONLY)
        return saved

    def restore(self, sequence: int, checkpoint: Checkpoint, length: int) -> bool:
        read = api.llama_state_seq_set_data_ext(
            self.context, address(checkpoint), len(checkpoint), sequence, _STATE_ONLY
        )
        self.trim(sequence, length if read else 0)
        return bool(read)

    def trim(self, sequence: int, start: int) -> None:
        self._fresh.pop(sequence, None)
        self._rewound.discard(sequence)
        super().trim(sequence, start)

    def held(self, sequence: int) -> int:
        return self._fresh.get(sequence) or super().held(sequence)
