"""Random walks of forks, rollbacks and cancellations through a cache, each compared with a fresh read."""

from contextlib import closing

import numpy as np
from toy import costs

from edge_smcsd.caches.model import SLOTS, Row
from edge_smcsd.caches.pool import SlotPool
from edge_smcsd.engine.job import Job
from edge_smcsd.engine.runner import Runner
from edge_smcsd.engine.scheduler import Scheduler
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.weights import Placement
from edge_smcsd.smc.method import resolve
from edge_smcsd.smc.node import Node, chain
from edge_smcsd.smc.state import State


def linear(reference, tip):
    path = tip.since(0)
    logits = reference.run([Row(node.token, node.position, [0], node is tip) for node in path])[0].copy()
    reference.trim(0, 0)
    return logits


def exercise(path, seed, placement, tolerance=0.03):
    rng, header = np.random.default_rng(seed), read_header(path)
    with closing(open_model(header, placement)) as model, closing(open_model(header, Placement(256, 1))) as reference:
        pool, replies, shared = SlotPool(model), {}, rng.integers(7, 200, 20).tolist()
        for _ in range(60):
            if len(replies) < 3:
                view, tip = model.cache(pool), chain(shared[: rng.integers(1, 20)] + rng.integers(7, 200, 3).tolist())
                view.resume(tip)
                replies[view] = [tip]
            batch = []
            for view, tips in replies.items():
                # Resample to any count, some from a few tokens back; then fork, with equal tokens sharing a node.
                parents, children = [tips[i] for i in rng.integers(0, len(tips), rng.integers(5) + 1)], {}
                parents = [node.ancestor(node.position - int(rng.random() < 0.2) * 3) for node in parents]
                tips[:] = [
                    children.setdefault((p, t), Node(t, p)) for p, t in zip(parents, rng.integers(7, 9, 5).tolist())
                ]
                request = next(view.evaluate(tips, tips))
                batch.append((request, request.rows(512)))
            logits = iter(model.run([row for _, rows in batch for row in rows]))
            for request, rows in batch:
                request.view.record(request, rows)
                for node in (node for node in request.nodes if node in request.wanted):
                    np.testing.assert_allclose(next(logits), linear(reference, node), atol=tolerance)
                assert list(map(model.held, request.view.slots)) == [tip.position + 1 for tip in replies[request.view]]
            if rng.random() < 0.15:
                view = list(replies)[rng.integers(len(replies))]
                tips = replies.pop(view)
                view.retire(tips[0]) if rng.random() < 0.7 else view.place([])
        for view in replies:
            view.place([])
        while pool.evict():
            pass
        assert not any(model.held(sequence) for sequence in range(SLOTS))
        model.run([Row(7, i // 4, [i % 4], False) for i in range(model.cells)])  # every cell is free again


KINDS = [("qwen35", 3), ("qwen35", 0), ("lfm2", 7), ("mamba", 3)]  # Mamba has no rollback, whatever is asked
CHEAP_ROWS = costs(lambda rows: max(24, 5 * rows))


def wander(rng, state, view, check):
    """Rounds of random tries, of which random parts survive."""
    tip = state.particles[0]
    view.resume(tip, checkpoint_positions={int(rng.integers(tip.position + 1))})
    yield from view.prefill(tip)
    for _ in range(rng.integers(2, 12)):
        view.settle(roots := state.particles, True)
        view.place(roots)
        nodes, tips = dict.fromkeys(roots), dict.fromkeys(roots)
        stepwise = rng.random() < 0.3  # as a draft reads
        for _ in range(rng.integers(0, 7)):
            parent = list(nodes)[rng.integers(len(nodes))] if len(tips) < 2 else list(tips)[rng.integers(len(tips))]
            if stepwise:
                check((yield from view.evaluate(list(tips), [node for node in nodes if view.unread(node)])))
            tips.pop(parent, None)
            tips[child := Node(int(rng.integers(7, 200)), parent)] = nodes[child] = None
        if not stepwise:
            check(logits := (yield from view.evaluate(list(tips), nodes)))
            assert logits.keys() == nodes.keys()
        state.particles = [
            Node(int(rng.integers(7, 200)), list(nodes)[i]) for i in rng.integers(len(nodes), size=rng.integers(1, 3))
        ]


def stray(model, reference, rng, tolerance=0.03):
    runner, checked, jobs, texts = Runner(model, model.cache, CHEAP_ROWS, False), [], [], [[9] * 40]
    scheduler = Scheduler(runner, [], 3)

    def check(logits):
        for node, row in logits.items():
            np.testing.assert_allclose(row, linear(reference, node), atol=tolerance)
            checked.append(node)

    for _ in range(90):
        if len(scheduler.jobs) < 3:
            texts += [[node.token for node in job.state.particles[0].since(0)] for job in jobs[-3:]]
            prompt = (
                texts[-min(len(texts), rng.integers(1, 4))][: rng.integers(1, 90)] + rng.integers(7, 200, 3).tolist()
            )
            state, view = State(prompt, resolve({}), vocabulary_size=200, window=512), runner.view()
            jobs.append(Job(state, view, (), wander(rng, state, view, check)))
            scheduler.waiting.append(jobs[-1])
        if rng.random() < 0.08:
            scheduler.jobs[rng.integers(len(scheduler.jobs))].cancelled.set()
        elif rng.random() < 0.05 and len(scheduler.running) > 1:
            scheduler._make_room(runner)
        scheduler.step()
    scheduler.abandon(None)
    assert [job.done.result(0) for job in jobs] and len(checked) > 150
    while runner.pool.evict():
        pass
    assert len(runner.pool.free) == model.slots and not any(map(model.held, range(model.slots)))
