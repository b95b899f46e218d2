"""Open each file as the kind of model that it is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..errors import ModelError
from .gguf.header import MTP, Header
from .gguf.pairing import is_head_of
from .heads import HEADS, Head
from .model import LlamaModel
from .recurrent import RecurrentModel
from .runtime import Device, api
from .weights import Placement, Weights


@contextmanager
def _closed_on_failure(weights: Weights) -> Iterator[Weights]:
    try:
        yield weights
    except BaseException:
        weights.close()
        raise


def open_model(header: Header, placement: Placement, mtp: bool = False) -> LlamaModel:
    with _closed_on_failure(Weights(header, placement, mtp)) as weights:
        if api.llama_model_has_encoder(weights.handle) or api.llama_model_is_diffusion(weights.handle):
            raise ModelError(f"{header.path} is not a decoder-only text model")
        kind = RecurrentModel if weights.recurrent else LlamaModel
        return kind(weights, placement)


def open_head(header: Header, target: LlamaModel) -> Head:
    """It shares tensors or cells with the target, so it is placed alike, and must be closed first."""
    if not header.sidecar:
        return Head(target.weights, target.placement, target)
    with _closed_on_failure(Weights(header, target.placement, mtp=header.sidecar == MTP)) as weights:
        return HEADS[header.sidecar](weights, target.placement, target)


def open_pair(
    target: Header, draft: Header | None, placement: Placement, remote: Sequence[Device] = ()
) -> Iterator[LlamaModel]:
    """The target, which `remote` devices may share, and then any draft. Close them in reverse."""
    has_head = draft is not None and is_head_of(target, draft)
    head_is_inside = draft is not None and has_head and not draft.sidecar
    everywhere = replace(placement, devices=(*remote, *placement.devices))
    model = open_model(target, everywhere, mtp=head_is_inside)
    yield model
    if draft is None:
        return
    if has_head:
        yield open_head(draft, model)
    else:
        # A draft reads a row at a time, and a rollback reaches only into the last batch.
        # It reads no pictures.
        window = draft.window(placement.window)
        yield open_model(draft, replace(placement, window=window, rollback=0, piece_rows=0, pieces_in_one_pass=False))
