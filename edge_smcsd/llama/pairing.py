"""Whether one model can draft for another."""

from .header import Header, token_texts

MOST_PADDING = 128
_FIRST_COMPARED = 5  # as in llama.cpp: fine-tunes rename the first few control tokens


def mismatch(target: Header, draft: Header) -> str | None:
    """The first difference between the two vocabularies that matters.

    Start and end tokens need not agree, since the draft only ever reads the target's tokens.
    """
    ours, theirs = (header.metadata.get("tokenizer.ggml.model") for header in (target, draft))
    if ours != theirs:
        return f"the tokenizers are of kinds {ours} and {theirs}"
    if abs(target.vocabulary_size - draft.vocabulary_size) > MOST_PADDING:
        return f"the vocabularies have {target.vocabulary_size} and {draft.vocabulary_size} tokens"
    for token, texts in enumerate(zip(token_texts(target), token_texts(draft))):
        if texts[0] != texts[1] and token >= _FIRST_COMPARED:
            ours, theirs = (text.decode(errors="replace") for text in texts)
            return f"token {token} is {ours!r} in the target's vocabulary and {theirs!r} in the draft's"
    return None
