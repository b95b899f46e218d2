"""Trained draft heads. A wrongly wired one still gives the right text, so these tests look at what it drafts."""

import functools
import os
import re
import subprocess
import time

import httpx
import numpy as np
import pytest
import tiny
from conftest import cli, user
from serving import until
from tiny_heads import ALPHABET, BLOCK, KINDS, mtp_inside, write_pair
from toy import costs

from edge_smcsd import ModelError
from edge_smcsd.caches.head import BlockView, HeadView
from edge_smcsd.llama.heads import Head
from edge_smcsd.planning.costs import Profile
from edge_smcsd.proposers.head import DraftHead
from edge_smcsd.proposers.tables import Tables

OPENING, DEPTH = ALPHABET[:6], BLOCK - 1


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return functools.cache(lambda kind, **options: write_pair(tmp_path_factory.mktemp("pair"), kind, **options))


@pytest.fixture
def head_alone(monkeypatch):
    usual = Tables.__init__
    monkeypatch.setattr(Tables, "__init__", lambda tables: usual(tables) or tables.proposers.clear())


@pytest.fixture
def drafted(monkeypatch, head_alone):
    """The head's ten best tokens at each node, with their shares."""
    found, propose = [], DraftHead.propose

    def recording(head, node):
        best = np.argsort(-(logits := head._logits[node]))[:10]
        found.append((best.tolist(), np.exp(logits[best] - logits.max()) / np.exp(logits[best] - logits.max()).sum()))
        return propose(head, node)

    monkeypatch.setattr(DraftHead, "propose", recording)
    return found


def rounds(llm, prompt=OPENING, **settings):
    reply = llm.complete(prompt, **{"max_tokens": 24, "draft_tokens": DEPTH, "seed": 0, **settings})
    assert reply.text == (ALPHABET * 99)[len(prompt) : len(prompt) + len(reply.tokens)]
    return reply.stats.rounds


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_is_found_and_predicts_its_target(pair, load, head_alone, kind):
    target, head = pair(kind)
    llm = load(target)
    assert (llm.info.draft, llm.info.head) == (head, kind.removesuffix("-sidecar"))
    for settings in ({}, {"temperature": 0}, {"particles": 3}, {"mode": "paper"}, {"error_budget": 0.1, "lag": 4}):
        assert rounds(llm, **settings) == 6
    # A long prompt is read in strides, and the next one takes up where it ended.
    assert rounds(llm, ALPHABET * 10) == rounds(llm, ALPHABET * 11 + OPENING) == 6
    assert llm.complete(ALPHABET * 12, max_tokens=1).stats.cached_tokens > 10 * len(ALPHABET)
    replies = [llm.complete(ALPHABET[:length], max_tokens=24, draft_tokens=DEPTH) for length in range(4, 10)]
    assert [reply.stats.rounds for reply in replies] == [6] * 6


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_and_its_target_come_back_from_the_disk(root, pair, load, head_alone, kind):
    system, cached = (ALPHABET * 99)[:601], []
    for question in ("Cat? " * 12, "Dog?"):
        with load(*filter(None, pair(kind)), temperature=0, draft_tokens=DEPTH, max_tokens=20) as llm:
            stats = llm.chat(user(question), system=system).stats
            assert stats.rounds == llm.chat(user(question), system=system, cache=False).stats.rounds
            cached.append(stats.cached_tokens)
    assert cached[0] == 0 and cached[1] > 570


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_state_from_the_wrong_position_would_show(pair, load, head_alone, monkeypatch, kind):
    record, view = HeadView.settle, BlockView if kind == "dflash" else HeadView

    def shifted(head, node, slots, wanted, row=view.row):
        made = row(head, node, slots, wanted)
        earlier = node.parent if view is BlockView else node.parent and node.parent.parent
        return made if made.guessed else made._replace(state=seen.get(earlier))

    seen = {}
    monkeypatch.setattr(
        HeadView,
        "settle",
        lambda head, roots, refusable: seen.update(head._true_states._states) or record(head, roots, refusable),
    )
    monkeypatch.setattr(view, "row", shifted)
    assert rounds(load(*pair(kind)), particles=1) > 7  # against 6


@pytest.mark.parametrize("kind", KINDS[1:])
def test_what_a_head_drafts_does_not_depend_on_the_cache_or_on_other_replies(pair, load, drafted, kind):
    llm = load(*pair(kind, noise=0.3, sharpness=1.0), temperature=0, draft_tokens=DEPTH, max_tokens=20)
    history = [*user(ALPHABET * 2), {"role": "assistant", "content": llm.chat(user(ALPHABET * 2)).text}, *user("ABC")]
    runs = []
    for cache in (True, False):
        drafted.clear()
        assert bool(llm.chat(history, cache=cache).stats.cached_tokens) == cache
        runs.append([shares[:3] for _, shares in drafted])
    np.testing.assert_allclose(*runs, atol=0.01)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_replies_that_outgrow_the_pool_together_keep_their_text_and_their_head(pair, load, head_alone, kind):
    llm = load(*pair(kind), ctx=256, max_tokens=200, draft_tokens=DEPTH)
    replies = [llm.complete(ALPHABET[:length]) for length in range(5, 10)]
    assert [reply.text for reply in replies] == [(ALPHABET * 9)[length : length + 200] for length in range(5, 10)]
    assert max(reply.stats.rounds for reply in replies) < 60


def test_a_head_scores_only_the_frequent_tokens_while_the_text_keeps_to_them(tmp_path, load, drafted, monkeypatch):
    monkeypatch.setattr("edge_smcsd.llama.heads.SHORT_LIST", 128)
    llm = load(*[tiny.write(tmp_path / "owl.gguf", **mtp_inside(), padding=8, output_type="Q8_0")] * 2)
    if not llm.pair.models[1].kernels.plugin:
        pytest.skip("only our kernels can cut a product short")
    widths, run = set(), Head.run
    monkeypatch.setattr(Head, "run", lambda *given: (logits := run(*given), widths.add(logits.shape[1]))[0])
    assert rounds(llm) == 6 and widths == {128}
    assert llm.complete("é" * 9 + "A", max_tokens=24, draft_tokens=DEPTH).stats.rounds == 6 and max(widths) > 256


def test_the_preview_of_a_block_head_pays_for_one_step_and_stays_within_the_block(pair, load, monkeypatch):
    profile = Profile(costs(lambda rows: 100), costs(lambda rows: 10))
    monkeypatch.setattr("edge_smcsd.api.loading.profile_of", lambda *_: profile)
    block, stepwise = (load(*pair(kind)).pair.preview(100, 0.95).shape for kind in ("dflash", "eagle3"))
    assert block.depth == BLOCK - 1 < stepwise.depth
    assert block.seconds == pytest.approx(0.1 + 0.01)


def test_a_head_runs_exact_unless_a_budget_is_given_and_can_be_left_out(pair, load):
    target, _ = pair("mtp")
    modes = [load(target).complete("A", max_tokens=2, **given).stats.mode for given in ({}, {"error_budget": 0.01})]
    assert modes == ["exact", "smc"]
    assert load(target, "none").info.head is None
    assert "is a draft head" in cli("run", "-m", pair("eagle3")[1], "x").stderr


@pytest.mark.parametrize(
    ("kind", "changes", "family", "cause"),
    [
        ("eagle3", {"target_hidden_size": 32}, None, "width 32"),
        ("eagle3", {"target_layers": (0, 1, 7)}, None, "layers .* has 2"),
        ("eagle3", {}, {"architecture": "gemma3"}, "crashes on eagle3-owl.gguf as a head"),
        ("dflash", {}, {"padding": 3}, "vocabularies"),
        ("mtp-sidecar", {}, {}, "a head for qwen35"),
        ("gemma4-assistant", {"attention.key_length": 16, "attention.value_length": 16}, None, "mtp-owl.gguf"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tmp_path, gguf, load, kind, changes, family, cause):
    target, head = write_pair(tmp_path, kind, **{k: list(v) if type(v) is tuple else v for k, v in changes.items()})
    if family is not None:
        tiny.write(target, **family)
    with pytest.raises(ModelError, match=cause):
        load(target, head)
    assert load(target).info.draft is None


@pytest.mark.parametrize("kind", KINDS)
def test_llama_server_drafts_the_same(pair, load, drafted, tmp_path, kind):
    if not (program := os.environ.get("EDGE_SMCSD_TEST_PEER")):
        pytest.skip("set EDGE_SMCSD_TEST_PEER to the path that scripts/build-peer prints")
    (target, head), log = pair(kind, noise=0.3, sharpness=1.0), tmp_path / "log"
    prompt, style = ALPHABET * 5, kind if kind in ("eagle3", "dflash") else "mtp"
    llm = load(target, head, temperature=0, draft_tokens=DEPTH)
    # The server's first token comes with its prompt, undrafted.
    reply = llm.complete(prompt + llm.complete(prompt, mode="plain", max_tokens=1).text, max_tokens=60)
    options = f"-v -np 1 -t 1 --host 127.0.0.1 --port 0 --spec-type draft-{style} --spec-draft-n-max {DEPTH} --spec-draft-p-min 0"
    command = [program, "-m", target, *(["-md", head] if head != target else []), *options.split()]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            url = until(lambda: re.search(r"listening on (http://127.0.0.1:\d+)", log.read_text(errors="replace")))[1]
            request = {"prompt": prompt, "n_predict": 61, "temperature": 0, "return_tokens": True}
            tokens = httpx.post(f"{url}/completion", json=request, trust_env=False).json()["tokens"]
            time.sleep(0.5)
        finally:
            server.kill()
    found = re.findall(r"draft candidate +0, pos +\d+: +(\d+) \( *([\d.]+)\)", log.read_text(errors="replace"))
    assert tokens[1:] == reply.tokens and 18 < reply.stats.rounds < 55  # some drafts are accepted, and some refused
    count = len(drafted) - 2 * DEPTH  # the two stop drafting differently at the end
    assert [int(token) for token, _ in found[:count]] == [best[0] for best, _ in drafted[:count]]
    assert [float(share) for _, share in found[:count]] == pytest.approx(
        [one[0] for _, one in drafted[:count]], abs=0.01
    )
