"""Recurrent and hybrid models on real llama.cpp: whatever is forked, refused or cancelled, logits are a fresh read's."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
import tiny
from conftest import user
from contract import KINDS, linear, stray
from toy import costs

import edge_smcsd.api.loading
from edge_smcsd import InputError
from edge_smcsd.caches.model import Row
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.recurrent import RecurrentModel
from edge_smcsd.llama.weights import Placement
from edge_smcsd.models.layout import state_bytes
from edge_smcsd.planning.costs import Profile
from edge_smcsd.smc.node import chain
from edge_smcsd.text.templates.template import CHATML


@pytest.fixture
def opened(gguf):
    with ExitStack() as stack:
        yield lambda architecture, rollback=0: stack.enter_context(
            closing(
                open_model(
                    read_header(gguf(architecture=architecture)), Placement(512, 1, parallel=8, rollback=rollback)
                )
            )
        )


@pytest.mark.parametrize("architecture", ["qwen35", "lfm2"])
def test_a_fork_straight_after_a_rollback_has_the_state_that_was_returned_to(opened, architecture):
    model, reference = opened(architecture, 3), opened(architecture)
    model.run([Row(token, i, [0], False) for i, token in enumerate((10, 20, 30, 40))])
    assert model.rewind(0, 2) and not model.rewind(0, 1)
    model.fork(0, 1)
    logits = model.run([Row(50, 2, [0], True), Row(60, 2, [1], True)])
    np.testing.assert_allclose(logits, [linear(reference, chain([10, 20, last])) for last in (50, 60)], atol=0.03)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("architecture", "rollback"), KINDS)
def test_any_forks_rollbacks_and_cancellations_give_a_fresh_reads_logits(opened, architecture, rollback, seed):
    stray(opened(architecture, rollback), opened(architecture), np.random.default_rng(seed))


@pytest.fixture
def batches(monkeypatch):
    found, run = [], RecurrentModel.run
    monkeypatch.setattr(RecurrentModel, "run", lambda model, rows, *_: found.append((model, rows)) or run(model, rows))
    return found


@pytest.mark.parametrize("target", ["qwen35", "mamba"])
@pytest.mark.parametrize("draft", ["llama", "qwen35"])
def test_a_hybrid_speculates_and_drafts_in_every_mode(gguf, load, target, draft):
    llm = load(gguf(architecture=target), gguf(architecture=draft), temperature=0, max_tokens=30)
    judge = load(gguf(architecture=target), "none")
    expected = llm.complete("ho ho ho, a river", mode="plain", cache=False).tokens
    for settings in (
        {"draft_tokens": 3},
        {"draft_tokens": 6},
        {"particles": 4, "lag": 4, "draft_tokens": 2},
        {"mode": "paper"},
    ):
        replies = [llm.complete("ho ho ho, a river", seed=0, **settings) for _ in range(3)]
        assert [reply.tokens for reply in replies] == [expected] * 3
        assert replies[0].stats.draft_steps and (target != draft or replies[0].stats.rounds <= 11)
    for settings in ({"particles": 5, "lag": 6, "guard": 4}, {"mode": "paper", "top_k": 5}, {"power": 2}):
        reply = llm.complete("x", temperature=1, logprobs=0, seed=0, logit_bias={0: -99, 2: -99}, **settings)
        assert reply.stats.particles > 1 and len(reply.tokens) > 9
        if "power" not in settings:
            assert llm.surprise(reply).excess == pytest.approx(judge.surprise(reply).excess, abs=0.1)


def test_a_rollback_reads_nothing_twice_and_a_checkpoint_little(gguf, load, batches):
    rows = {}
    for architecture in ("qwen35", "mamba"):
        llm = load(gguf(architecture=architecture), gguf(seed=1), temperature=0, max_tokens=40, draft_tokens=3)
        batches.clear()
        rounds = llm.complete("x").stats.rounds
        rows[architecture] = sum(not row.wants_logits for _, batch in batches for row in batch), rounds
    assert rows["qwen35"][0] == 0 < rows["mamba"][0] < 24 * rows["mamba"][1]


def test_the_planner_replays_in_a_plain_round_where_rows_are_dear(gguf, load, batches, monkeypatch):
    table = costs(lambda rows: 20 + 4 * rows)
    profile = Profile(type(table)(table.rows, table.seconds, checkpoint=1e-3), costs(lambda rows: 0.1))
    monkeypatch.setattr(edge_smcsd.api.loading, "profile_of", lambda *_: profile)
    stats = load(gguf(architecture="mamba"), gguf(seed=1)).complete("x", max_tokens=30, seed=0).stats
    replaying = [batch for _, batch in batches if sum(not row.wants_logits for row in batch) > 1]
    assert stats.draft_steps and replaying
    assert all(sum(row.wants_logits for row in batch) == 1 for batch in replaying)


def test_particles_are_limited_to_the_states_that_were_set_aside(gguf, load):
    llm = load(gguf(architecture="lfm2"), gguf(seed=1), parallel=2, max_tokens=9)
    assert llm.complete("x", mode="paper").stats.particles == 2
    with pytest.raises(InputError, match="--parallel 8"):
        llm.complete("x", power=2)
    assert load(gguf(architecture="lfm2"), "none").complete("x", mode="paper", max_tokens=1).stats.mode == "plain"


@pytest.mark.parametrize("architecture", ["qwen35", "mamba"])
def test_a_turn_reads_only_the_last_two_messages_although_the_template_rewrites_one(gguf, load, architecture):
    template = CHATML + "{% if add_generation_prompt %}<think>\n\n</think>\n\n{% endif %}"
    path = gguf(architecture=architecture, template=template, context=4096)
    llm = load(path, gguf(architecture="lfm2"), temperature=0, max_tokens=8, logit_bias={tiny.token_of("a"): 3})
    chats = [[{"role": "system", "content": "Be brief. " * 9}] for _ in range(2)]
    for turn in range(10):
        for number, chat in enumerate(chats):
            before = llm.prompt_length(chat[:-1]) if turn else 0
            chat += user(f"Question {turn} of chat {number}, which is long enough to count")
            reply = llm.chat(chat)
            assert turn == 0 or before - 21 <= reply.stats.cached_tokens
            if turn == 0 and number:
                assert reply.stats.cached_tokens > 90  # the system prompt
            chat.append({"role": "assistant", "content": reply.text})
    for asked in (chats[0][:-1], chats[0][:-2] + user("Edited")):
        reply = llm.chat(asked)
        assert reply.stats.prompt_tokens - reply.stats.cached_tokens < 100
        assert reply.tokens == llm.chat(asked, cache=False).tokens


@pytest.mark.parametrize("architecture", ["qwen35", "lfm2", "mamba"])
def test_the_estimate_of_a_state_is_its_size(opened, architecture):
    model = opened(architecture)
    model.run([Row(7, 0, [0], False)])
    assert 0 <= len(model.save(0)) - state_bytes(model.header) < 200
