"""Whether a model computes the same on a device as on the CPU, and the same after forks as in one read."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from ..caches.model import Row
from ..caches.view import CacheView
from ..engine.job import Job
from ..engine.runner import Runner
from ..engine.scheduler import Scheduler
from ..llama.gguf.header import Header
from ..llama.model import LlamaModel
from ..llama.opening import open_model
from ..llama.weights import Placement
from ..planning.costs import Profile
from ..smc.method import resolve
from ..smc.node import Node
from ..smc.round import Logits, Steps
from ..smc.state import State
from ..system.waiting import result_of

TEXT = (
    "The ferry left the harbour at six, an hour before sunrise. On deck, a girl counted the lights along the shore "
    "while her grandfather explained how the tides had shaped the bay, and why the old lighthouse stood so far inland."
)
TOKENS = 40
WINDOW = 256
BATCHES = (1, 2, 3, 5, 9, 20)  # each size may take another of the device's kernels
# Of the check after forks.
PROMPT_TOKENS = 4
ROUNDS = 4
BRANCHES = 3


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    exact = logits.astype(float)
    return exact - np.logaddexp.reduce(exact, axis=1, keepdims=True)


def _divergence(expected: np.ndarray, found: np.ndarray) -> float:
    """The mean KL of rows of logits, or NaN if any is."""
    log_p = _log_softmax(expected)
    log_q = _log_softmax(found)
    return float((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean())


def _read(model: LlamaModel, tokens: Sequence[int], batches: Sequence[int] = (TOKENS,)) -> np.ndarray:
    """The logits after each token, from batches of these sizes."""
    rows = (Row(token, position, [0], wants_logits=True) for position, token in enumerate(tokens))
    logits = []
    for size in batches:
        if batch := list(itertools.islice(rows, size)):
            logits.append(model.run(batch).copy())
    model.trim(0, 0)
    return np.vstack(logits)


def _branching(root: Node, view: CacheView, tokens: Iterator[int], branches: int, last: Logits) -> Steps[None]:
    """Each round forks, and goes on from the middle of its last branch."""
    yield from view.prefill(root)
    for _ in range(ROUNDS):
        view.settle([root], refusable=True)
        middles = [Node(next(tokens), root) for _ in range(branches)]
        tips = [Node(next(tokens), middle) for middle in middles]
        logits = yield from view.evaluate(tips, {root, *middles, *tips})
        last.clear()
        last.update({tip: logits[tip].copy() for tip in tips})
        root = Node(next(tokens), middles[-1])


def _after_forks(model: LlamaModel, profile: Profile, tokens: list[int]) -> float:
    runner = Runner(model, model.cache, profile.target, profile.static_shapes)
    settings = resolve({"cache": False})
    state = State(tokens[:PROMPT_TOKENS], settings, vocabulary_size=model.vocabulary.size, window=model.window)
    view = runner.view()
    found: Logits = {}
    branches = min(BRANCHES, runner.most_particles)
    steps = _branching(state.particles[0], view, itertools.cycle(tokens[PROMPT_TOKENS:]), branches, found)
    job = Job(state, view, (), steps)
    scheduler = Scheduler(runner, [])
    scheduler.waiting.append(job)
    while scheduler.jobs:
        scheduler.step()
    result_of(job.done)
    fresh = [_read(model, [node.token for node in tip.since(0)])[-1] for tip in found]
    return _divergence(np.array(fresh), np.array(list(found.values())))


def divergences(header: Header, placement: Placement, profile: Profile) -> dict[str, float]:
    with closing(open_model(header, replace(placement, window=WINDOW))) as model:
        tokens = [*filter(None, [model.vocabulary.start]), *model.vocabulary.encode(TEXT)][:TOKENS]
        found = _read(model, tokens, BATCHES)
        forks = _after_forks(model, profile, tokens)
    plain = Placement(WINDOW, placement.threads, placement.kv_type, kernels=False, mapped=True)
    with closing(open_model(header, plain)) as reference:
        return {"logits": _divergence(_read(reference, tokens), found), "forks": forks}
