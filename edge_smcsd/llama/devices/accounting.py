"""A model's memory by llama.cpp's own account. It is the same for a simulated model, which takes none."""

from typing import NamedTuple

from .. import runtime
from ..model import LlamaModel
from .breakdown import through_shim
from .logged import through_log

LOGIT_BYTES = 4


class Memory(NamedTuple):
    host: int
    gpu: int
    held: int  # of the two, the weights and the caches


def memory_of(model: LlamaModel, log: str, with_weights: bool = True) -> Memory:
    """`log` is what llama.cpp said as it opened the model."""
    # The account leaves out the logits, of which there is at least a row for each sequence id.
    host = LOGIT_BYTES * runtime.api.llama_n_seq_max(model.context) * model.vocabulary.stored_size
    gpu = 0
    held = 0
    for usage in through_shim(model.context) or through_log(model, log):
        kept = usage.caches + (usage.weights if with_weights else 0)
        held += kept
        if usage.on_gpu:
            gpu += kept + usage.scratch
        else:
            host += kept + usage.scratch
    return Memory(host=host, gpu=gpu, held=held)
