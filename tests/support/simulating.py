"""Replies on a simulated device."""

from contextlib import contextmanager

import numpy as np

from edge_smcsd.api.loading import load_with
from edge_smcsd.evaluate.simulation.simulator import Simulator

ENDLESS = {"temperature": 1, "logit_bias": {0: -99, 2: -99}}


def blurred(tensors):
    """Makes a draft of a target: some noise in its output layer."""
    output = tensors["output"]
    return tensors | {"output": output * np.random.default_rng(1).normal(1, 0.2, output.shape)}


@contextmanager
def simulating(device, target, draft):
    simulator = Simulator(device)
    with load_with(target, draft, {"threads": 1, **ENDLESS}, device=simulator) as llm:
        yield llm, simulator


def reuse(llm, replies=3, tokens=150):
    """The share of both models' batches for which llama.cpp, by its own count, kept the graph."""
    before = sum(model.reused_graphs for model in llm.pair.models)
    stats = [llm.complete("abc"[i:], max_tokens=tokens, seed=i).stats for i in range(replies)]
    steps = sum(one.draft_steps for one in stats)
    rounds = sum(one.rounds for one in stats)
    assert steps > rounds / 2
    return (sum(model.reused_graphs for model in llm.pair.models) - before) / (steps + rounds)
