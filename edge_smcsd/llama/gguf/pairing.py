"""Whether one model can draft for another."""

from .header import ASSISTANT, DFLASH, EAGLE, MTP, Header, token_texts
from .record import VettingRecord

MOST_PADDING = 128
_FIRST_COMPARED = 5  # as in llama.cpp: fine-tunes rename the first few control tokens
_OTHER_BLOCK_HEADS = {"markov_w1.weight": "DSpark", "selector_hidden.weight": "DFlash2"}  # by a tensor of theirs
# Where a head says how wide its target's states are, if they differ from its own.
_WIDTH_KEYS = {EAGLE: "target_hidden_size", ASSISTANT: "embedding_length_out"}


def is_head_of(target: Header, draft: Header) -> bool:
    """A file's own MTP layer is named by naming the file again."""
    return bool(draft.sidecar) or (draft.has_mtp and draft.path.samefile(target.path))


def mismatch(target: Header, draft: Header) -> str | None:
    """Why it cannot, if so."""
    misfit = _misfit(target, draft) if draft.sidecar else None
    return misfit or _other_vocabulary(target, draft)


def _unsupported_variant(head: Header) -> str | None:
    if any("lilicorr" in key for key in head.metadata):
        return "LiliCorr"
    return next((name for tensor, name in _OTHER_BLOCK_HEADS.items() if tensor in head.tensors), None)


def _misfit(target: Header, head: Header) -> str | None:
    """What the headers show. A trial run finds the rest."""
    if variant := _unsupported_variant(head):
        return f"it is a {variant} head, which edge-smcsd cannot run"
    wanted = {MTP: head.architecture, ASSISTANT: "gemma4"}.get(head.sidecar or "")
    if wanted and target.architecture != wanted:
        return f"it is a head for {wanted}, and the target is {target.architecture}"
    read_width = head.setting(_WIDTH_KEYS.get(head.architecture, "embedding_length"))
    width = target.setting("embedding_length")
    if read_width != width:
        return f"it reads states of width {read_width}, and the target's have {width}"
    layers = head.setting("target_layers", [])
    if not isinstance(layers, list) or not all(0 <= layer <= target.layers for layer in layers):
        return f"it reads layers {layers}, and the target has {target.layers}"
    can_mask = "tokenizer.ggml.mask_token_id" in head.metadata and head.setting("block_size", 2) >= 2
    if head.sidecar == DFLASH and not can_mask:
        return "it has no mask token, or no room for one in its block"
    if head.vocabulary_size != target.vocabulary_size:
        return f"the vocabularies have {target.vocabulary_size} and {head.vocabulary_size} tokens"
    return None


def _other_vocabulary(target: Header, draft: Header) -> str | None:
    """The first difference between the two that matters.

    Start and end tokens need not agree, since the draft only ever reads the target's tokens.
    """
    target_kind = target.metadata.get("tokenizer.ggml.model")
    draft_kind = draft.metadata.get("tokenizer.ggml.model")
    if target_kind != draft_kind:
        return f"the tokenizers are of kinds {target_kind} and {draft_kind}"
    if abs(target.vocabulary_size - draft.vocabulary_size) > MOST_PADDING:
        return f"the vocabularies have {target.vocabulary_size} and {draft.vocabulary_size} tokens"
    record = VettingRecord(__name__, [target.path, draft.path])
    if record.passed:
        return None
    for token, (in_target, in_draft) in enumerate(zip(token_texts(target), token_texts(draft))):
        if in_target != in_draft and token >= _FIRST_COMPARED:
            wanted = in_target.decode(errors="replace")
            found = in_draft.decode(errors="replace")
            return f"token {token} is {wanted!r} in the target's vocabulary and {found!r} in the draft's"
    record.mark_passed()
    return None
