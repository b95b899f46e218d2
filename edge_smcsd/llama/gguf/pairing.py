"""Whether one model can draft for another."""

from ..vetting.trial import Pass
from .header import ASSISTANT, DFLASH, EAGLE, MTP, Header, token_texts

MOST_PADDING = 128
_FIRST_COMPARED = 5  # as in llama.cpp: fine-tunes rename the first few control tokens
_OTHER_BLOCK_HEADS = {"markov_w1.weight": "DSpark", "selector_hidden.weight": "DFlash2"}


def is_head_of(target: Header, draft: Header) -> bool:
    """A file's own MTP layer is named by naming the file again."""
    return bool(draft.sidecar) or (draft.has_mtp and draft.path.samefile(target.path))


def mismatch(target: Header, draft: Header) -> str | None:
    return (_misfit(target, draft) if draft.sidecar else None) or _other_vocabulary(target, draft)


def _misfit(target: Header, head: Header) -> str | None:
    """What the headers show. A trial run finds the rest."""
    kind, width, layers = head.sidecar, target.setting("embedding_length"), head.setting("target_layers", [])
    key = {EAGLE: "target_hidden_size", ASSISTANT: "embedding_length_out"}.get(head.architecture, "embedding_length")
    if variant := next((name for tensor, name in _OTHER_BLOCK_HEADS.items() if tensor in head.tensors), None):
        return f"it is a {variant} head, which edge-smcsd cannot run"
    if any("lilicorr" in name for name in head.metadata):
        return "it is a LiliCorr head, which edge-smcsd cannot run"
    if target.architecture != (wanted := {MTP: head.architecture, ASSISTANT: "gemma4"}.get(kind or "")) and wanted:
        return f"it is a head for {wanted}, and the target is {target.architecture}"
    if head.setting(key) != width:
        return f"it reads states of width {head.setting(key)}, and the target's have {width}"
    if not isinstance(layers, list) or not all(0 <= layer <= target.layers for layer in layers):
        return f"it reads layers {layers}, and the target has {target.layers}"
    if kind == DFLASH and ("tokenizer.ggml.mask_token_id" not in head.metadata or head.setting("block_size", 2) < 2):
        return "it has no mask token, or no room for one in its block"
    if head.vocabulary_size != target.vocabulary_size:
        return f"the vocabularies have {target.vocabulary_size} and {head.vocabulary_size} tokens"
    return None


def _other_vocabulary(target: Header, draft: Header) -> str | None:
    """The first difference between the two that matters.

    Start and end tokens need not agree, since the draft only ever reads the target's tokens.
    """
    ours, theirs = (header.metadata.get("tokenizer.ggml.model") for header in (target, draft))
    if ours != theirs:
        return f"the tokenizers are of kinds {ours} and {theirs}"
    if abs(target.vocabulary_size - draft.vocabulary_size) > MOST_PADDING:
        return f"the vocabularies have {target.vocabulary_size} and {draft.vocabulary_size} tokens"
    if passed := Pass(__name__, [target.path, draft.path]):
        return None
    for token, texts in enumerate(zip(token_texts(target), token_texts(draft))):
        if texts[0] != texts[1] and token >= _FIRST_COMPARED:
            ours, theirs = (text.decode(errors="replace") for text in texts)
            return f"token {token} is {ours!r} in the target's vocabulary and {theirs!r} in the draft's"
    passed.grant()
    return None
