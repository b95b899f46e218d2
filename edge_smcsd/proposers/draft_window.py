"""What the draft sees of a long text: its opening and its end. Any q is sound under a guard, so the rest may go."""

OPENING = 64  # tokens: the attention sink, and the start of a system prompt
RECENT = 512  # tokens: the draft sees from this many to twice as many


def skipped(length: int, target_window: int = 0, draft_window: int = 0) -> range:
    """The positions to hide from the draft once `length` tokens are final.

    Each move of the window means reading it again, so it moves in long strides: a prompt row for each token.
    It depends on the length alone, so the next turn finds it in the prompt cache.
    """
    opening, recent = OPENING, RECENT
    if draft_window < target_window:
        opening, recent = min(opening, draft_window // 8), max(1, min(recent, draft_window // 3))
    return range(opening, opening + max(0, (length - opening) // recent - 1) * recent)
