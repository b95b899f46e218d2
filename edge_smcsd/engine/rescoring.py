"""Read a finished reply with one model alone, to see what it makes of each token."""

from collections.abc import Callable

import numpy as np

from ..caches.view import CacheView
from ..smc import sampler
from ..smc.distribution import Distribution
from ..smc.round import Steps
from ..smc.state import State

CHUNK = 64
Observer = Callable[[np.ndarray, Distribution, int], None]  # of the logits before a token, their p, and the token


def rescore(state: State, view: CacheView, reply: list[int], observe: Observer) -> Steps[None]:
    if state.settings["cache"]:
        view.resume(state.particles[0])
    yield from view.prefill(state.particles[0])
    for start in range(0, len(reply), CHUNK):
        tokens = reply[start : start + CHUNK]
        nodes = [state.particles[0]]
        for token in tokens:
            nodes.append(state.child(nodes[-1], token))
        logits = yield from view.evaluate([nodes[-2]], set(nodes[:-1]))
        for node, token in zip(nodes, tokens):
            observe(logits[node], sampler.target(state, node, logits[node]), token)
        state.advance(nodes[-1:], [0.0])
        state.commit()
