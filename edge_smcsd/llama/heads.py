"""Trained draft heads: contexts that read a target's hidden states beside its tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..caches.head import AssistantView, BlockView, EagleView, HeadView
from ..caches.model import CacheFull, Meanwhile, Row, nothing
from .batch import floats
from .gguf.header import ASSISTANT, DFLASH, EAGLE, MTP
from .model import LlamaModel
from .runtime import api
from .weights import Placement, Weights

SHORT_LIST = 65_536  # tokens: 98% of English prose, and more of code, in Qwen's vocabulary


class Head(LlamaModel):
    """MTP. Its weights may be the target's own."""

    cache: type[HeadView] = HeadView
    context_type = api.LLAMA_CONTEXT_TYPE_MTP

    def __init__(self, weights: Weights, placement: Placement, target: LlamaModel) -> None:
        self._target = target
        super().__init__(weights, placement)
        final_state = api.llama_model_n_layer(target.weights.handle)
        target.tap(self.header.setting("target_layers", None) or [final_state])
        api.llama_set_embeddings_nextn(self.context, True, True)
        self._width = api.llama_model_n_embd_out(weights.handle)
        # Only our kernels can cut an output layer short. With d2t a head has a short list of its own.
        can_cut = self.kernels.plugin and not placement.offloaded and "d2t" not in self.header.tensors
        self.short_list = SHORT_LIST if can_cut and self.vocabulary.size >= 2 * SHORT_LIST else 0

    def _parameters(self) -> Any:
        params = super()._parameters()
        params.ctx_type = self.context_type
        params.ctx_other = self._target.context
        return params

    def joins(self, rows: Sequence[Row]) -> bool:
        return len(rows) <= self.most_outputs

    def run(self, rows: Sequence[Row], meanwhile: Meanwhile = nothing) -> np.ndarray:
        wanted = [row.wants_logits for row in rows]
        if not any(wanted):
            self.states = None
            return self._decode(rows, meanwhile, self._inputs(rows))
        # Some heads' graphs ignore which rows are wanted, and their first rows would be returned. So all are.
        logits = self._decode([row._replace(wants_logits=True) for row in rows], meanwhile, self._inputs(rows))
        self.states = floats(api.llama_get_embeddings_nextn(self.context), len(rows), self._width)
        skipped = wanted.count(False)
        # A slice is no copy.
        return logits[skipped:] if all(wanted[skipped:]) else logits[wanted]

    def _decode(
        self, rows: Sequence[Row], meanwhile: Meanwhile, states: np.ndarray | None = None, tokens: bool = True
    ) -> np.ndarray:
        if not (self.kernels.plugin and all(row.short for row in rows)):
            return super()._decode(rows, meanwhile, states, tokens)
        with self.kernels.plugin.cutting(self.vocabulary.stored_size, self.short_list):
            return super()._decode(rows, meanwhile, states, tokens)[:, : self.short_list]

    def _inputs(self, rows: Sequence[Row]) -> np.ndarray:
        return _stacked(rows, self._width)

    def close(self) -> None:
        if self.weights is self._target.weights:
            self._close_context()
        else:
            super().close()


class Assistant(Head):
    cache = AssistantView

    def replicate(self, sequence: int, copies: int, spare: int) -> int:
        return 0  # the cells are the target's


class Eagle(Head):
    cache = EagleView
    context_type = api.LLAMA_CONTEXT_TYPE_DEFAULT

    def _inputs(self, rows: Sequence[Row]) -> np.ndarray:
        """Its encoder joins three of the target's layers into a state of the kind that it guesses itself."""
        inputs = _stacked([row if row.guessed else row._replace(state=None) for row in rows], self._width)
        from_target = [i for i, row in enumerate(rows) if not row.guessed]
        most = min(self._pass_rows, self.most_outputs)
        # It writes no cells, but checks positions; no reply takes the last id.
        unused_id = [self.slots - 1]
        for start in range(0, len(from_target), most):
            places = from_target[start : start + most]
            part = [
                Row(token=0, position=position, sequences=unused_id, wants_logits=True, state=rows[i].state)
                for position, i in enumerate(places)
            ]
            layers = _stacked(part, len(self._target.taps) * self.header.setting("target_hidden_size"))
            self._call(api.llama_encode, self._batch.of(part, list, layers, tokens=False))
            inputs[places] = floats(api.llama_get_embeddings_nextn(self.context), len(part), self._width)
        return inputs


class DFlash(Head):
    cache = BlockView
    context_type = api.LLAMA_CONTEXT_TYPE_DEFAULT

    def __init__(self, weights: Weights, placement: Placement, target: LlamaModel) -> None:
        super().__init__(weights, placement, target)
        api.llama_set_causal_attn(self.context, self.header.setting("attention.causal", False))
        self.mask: int = api.llama_vocab_mask(self.vocabulary.handle)
        self.block_size: int = self.header.setting("block_size", 16)

    def joins(self, rows: Sequence[Row]) -> bool:
        return len(rows) <= self._pass_rows and sum(row.wants_logits for row in rows) <= self.most_outputs

    def run(self, rows: Sequence[Row], meanwhile: Meanwhile = nothing) -> np.ndarray:
        if not self.joins(rows):
            raise CacheFull  # llama.cpp would abort, since a block must see itself whole
        if rows[0].wants_logits:
            return self._decode(rows, meanwhile)
        return self._decode(rows, meanwhile, _stacked(rows, len(self._target.taps) * self._width), tokens=False)


HEADS: dict[str, type[Head]] = {MTP: Head, ASSISTANT: Assistant, EAGLE: Eagle, DFLASH: DFlash}


def _stacked(rows: Sequence[Row], width: int) -> np.ndarray:
    """Zeros stand for the state before the first token, and for all of them while costs are measured."""
    states = np.zeros((len(rows), width), np.float32)
    for i, row in enumerate(rows):
        if row.state is not None:
            states[i] = row.state
    return states
