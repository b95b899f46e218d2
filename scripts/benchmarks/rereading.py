"""Have a model read finished replies, to see its logits at each of their tokens."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_smcsd import Reply, machine
from edge_smcsd.caches.model import Row
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.weights import Placement
from edge_smcsd.proposers.draft_model import SHARPNESS
from edge_smcsd.settings import DEFAULTS

CHUNK = 128  # rows
TEMPERATURE = DEFAULTS["temperature"]


class Written(NamedTuple):
    prompt: list[int]
    reply: list[int]


def written(reply: Reply) -> Written:
    return Written(prompt=reply.context[: reply.stats.prompt_tokens], reply=reply.tokens)


def softmax(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Written out over the whole vocabulary, as the engine never needs it."""
    weights = np.exp((logits - logits.max()) / np.float32(temperature))
    return np.asarray(weights / weights.sum())


def distributions(logits: np.ndarray, temperature: float) -> np.ndarray:
    return np.maximum([softmax(row, temperature) for row in logits], 1e-30)


def acceptance(target_logits: np.ndarray, draft_logits: np.ndarray) -> float:
    """The mean of Σ min(p, q)."""
    p = distributions(target_logits, TEMPERATURE)
    q = distributions(draft_logits, TEMPERATURE * SHARPNESS)
    return float(np.minimum(p, q).sum(axis=1).mean())


def divergence(exact_logits: np.ndarray, other_logits: np.ndarray) -> float:
    p = distributions(exact_logits, 1)
    q = distributions(other_logits, 1)
    return float((p * np.log(p / q)).sum(axis=1).mean())


def logits_of(
    path: Path, texts: Sequence[Written], kv_type: str = "f16", skipped: range = range(0)
) -> Iterator[np.ndarray]:
    """For each reply, the rows that predict its tokens. The `skipped` positions of its prompt are hidden."""
    window = max(len(text.prompt) + len(text.reply) for text in texts)
    placement = Placement(window, machine.default_threads(), kv_type)
    with closing(open_model(read_header(path), placement)) as model:
        held: list[int] = []
        for text in texts:
            prompt = text.prompt[: skipped.start] + text.prompt[skipped.stop :]
            tokens = prompt + text.reply[:-1]
            first_wanted = len(prompt) - 1
            shared = 0
            while shared < min(len(held), first_wanted) and held[shared] == tokens[shared]:
                shared += 1
            model.trim(0, shared)
            rows = [Row(token, i, [0], wants_logits=i >= first_wanted) for i, token in enumerate(tokens)]
            yield np.concatenate([model.run(rows[i : i + CHUNK]).copy() for i in range(shared, len(rows), CHUNK)])
            held = tokens
