"""Which files of the prompt cache belong to each model."""

import math

from ..caches.archive import BLOCK, BlockArchive, StateArchive
from ..caches.disk import DiskStore, Quota
from ..caches.pool import Archive
from ..llama import runtime
from ..llama.heads import Head
from ..llama.model import LlamaModel
from ..llama.recurrent import RecurrentModel


def archive_of(model: LlamaModel, target: LlamaModel, disk: Quota | None) -> Archive | None:
    if disk is None:
        return None
    # A head's cells are made from its target's states.
    sources = [model, target] if isinstance(model, Head) else [model]
    paths = [source.header.path.resolve() for source in sources]
    store = DiskStore(
        disk,
        model=(type(model).__name__, list(map(str, paths))),
        set_up=([source.header.identity for source in sources], model.placement.kv_type, runtime.build_id()),
    )
    if isinstance(model, RecurrentModel):
        return StateArchive(store, model)
    return BlockArchive(store, math.gcd(BLOCK, model.sliding_window))  # an export holds one window at most
