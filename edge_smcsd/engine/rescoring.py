"""Read a finished reply with the target alone, to score its tokens."""

from ..caches.view import CacheView
from ..smc import sampler
from ..smc.round import Steps
from ..smc.scoring import TokenScore, score_token
from ..smc.state import State

CHUNK = 64


def rescore(state: State, view: CacheView, reply: list[int], scores: list[TokenScore]) -> Steps[None]:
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
            probs = sampler.target(state, node, logits[node])
            scores.append(score_token(logits[node], probs, token, top=0))
        state.advance(nodes[-1:], [0.0])
        state.commit()
