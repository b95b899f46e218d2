"""Which files of the prompt cache belong to each model."""

import math

from .. import files
from ..caches.archive import BLOCK, BlockArchive, StateArchive
from ..caches.disk import Shelf
from ..caches.pool import Archive
from ..llama import runtime
from ..llama.heads import Head
from ..llama.model import LlamaModel
from ..llama.recurrent import RecurrentModel


def archive_of(model: LlamaModel, target: LlamaModel, gigabytes: float) -> Archive | None:
    if not gigabytes:
        return None
    # A head's cells are made from its target's states.
    paths = [one.header.path.resolve() for one in (model, target)[: 1 + isinstance(model, Head)]]
    set_up = list(map(files.identity, paths)), model.placement.kv_type, runtime.build_id()
    shelf = Shelf((type(model).__name__, list(map(str, paths))), set_up, int(gigabytes * 1e9))
    if isinstance(model, RecurrentModel):
        return StateArchive(shelf, model)
    return BlockArchive(shelf, math.gcd(BLOCK, model.sliding_window))  # an export holds one window at most
