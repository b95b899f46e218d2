"""A prefix is read once and stored once: among running replies, and on the disk."""

import os
from pathlib import Path

import numpy as np
import pytest
from conftest import cli, user
from systems import is_private
from toy import Bench, ToyModel

from edge_smcsd.caches import disk
from edge_smcsd.llama import runtime

SYSTEM = " ".join(f"Rule {i}." for i in range(90))  # 800 tokens
GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": 0, "system": SYSTEM}
ARCHITECTURES = ["llama", "gemma3", "qwen35", "lfm2"]


def same(reply, expected):
    found, due = ([entry.logprob for entry in one.logprobs] for one in (reply, expected))
    return reply.tokens == expected.tokens and np.allclose(found, due, atol=0.02)


def test_requests_that_come_together_read_their_prefix_once_and_all_fit():
    target, draft = ToyModel(1, window=1024, cells=1400), ToyModel(2, window=1024, cells=1400)
    bench, prefix = Bench(target, draft, parallel=8), np.random.default_rng(0).integers(0, 3, 500).tolist()
    prompts = [[*prefix, i % 3, i // 3, 0, 1] for i in range(8)]
    jobs, most = [bench.submit(prompt, max_tokens=40, temperature=0) for prompt in prompts], 0
    while bench.scheduler.jobs:
        bench.scheduler.step()
        most = max(most, len(bench.scheduler.running))
    assert most == 8
    assert all(sum(row.position < 500 for rows in model.batches for row in rows) == 500 for model in (target, draft))
    alone = Bench(ToyModel(1, window=1024), False)
    assert [job.reply for job in jobs] == [
        alone.one(prompt=one, max_tokens=40, temperature=0, cache=False).reply for one in prompts
    ]


def test_a_paused_reply_shares_again_and_a_private_one_never_does():
    target, prefix = ToyModel(1, window=1024, cells=760), [0, 1, 2] * 100
    bench = Bench(target, False, parallel=4)
    bench.finish([bench.submit([*prefix, i % 3, i // 3], max_tokens=200, mode="plain") for i in range(4)])
    assert sum(len(rows) for rows in target.batches) > 300 + 4 * 202  # so some were paused
    assert sum(row.position == 0 for rows in target.batches for row in rows) == 1
    private = Bench(ToyModel(1, window=1024), False, parallel=2)
    jobs = private.finish([private.submit(prefix, cache=False, max_tokens=50), private.submit(prefix)])
    assert [job.tally.cached_tokens for job in jobs] == [0, 0]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_running_replies_share(gguf, load, architecture):
    llm = load(gguf(architecture=architecture), "none", disk_cache=0)
    questions = [user(f"{animal}? " * 12) for animal in ("Cat", "Dog", "Owl", "Eel")]
    replies = [llm.chat(question, **GREEDY) for question in questions]
    assert [reply.stats.cached_tokens > 790 for reply in replies] == [False, True, True, True]
    assert all(same(reply, llm.chat(question, cache=False, **GREEDY)) for reply, question in zip(replies, questions))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_prefix_comes_back_from_the_disk(root, gguf, load, architecture):
    path = gguf(architecture=architecture)
    with load(path, "none") as llm:
        llm.chat(user("Cat? " * 12), **GREEDY).text  # noqa: B018
        llm.chat(user("Private"), **GREEDY | {"system": SYSTEM[::-1]}, cache=False).text  # noqa: B018
    assert {is_private(name) for *_, name in disk.stored()} == {True}
    llm = load(path, "none")
    for system, least in ((SYSTEM, 768), (SYSTEM[:300], 288 if architecture in ("llama", "gemma3") else 0)):
        reply = llm.chat(user("Dog?"), **GREEDY | {"system": system})
        assert reply.stats.cached_tokens >= least
        assert same(reply, llm.chat(user("Dog?"), **GREEDY | {"system": system}, cache=False))
    assert llm.chat(user("Private"), **GREEDY | {"system": SYSTEM[::-1]}).stats.cached_tokens < 32


def test_damaged_and_foreign_files_are_never_loaded(root, gguf, load, monkeypatch):
    def cached(**options):
        with load(gguf(), "none", **options) as llm:
            return llm.chat(user("x"), **GREEDY).stats.cached_tokens

    def paths():
        return sorted((path for *_, path in disk.stored()), key=lambda path: int(os.path.basename(path).split("-")[0]))

    assert cached() == 0 and cached(disk_cache=0) == 0 and cached() >= 800
    with open(paths()[5], "r+b") as file:
        file.seek(4000)
        file.write(b"damage")
    assert cached() == 5 * 32
    os.truncate(paths()[2], 0)
    assert cached() == 2 * 32
    os.replace(paths()[7], paths()[3])
    assert cached() == 3 * 32
    assert cached(kv_type="q8_0") == 0
    assert cached() >= 800  # a server may still be running with the first set-up
    monkeypatch.setattr(runtime, "build_id", lambda: "another")
    assert cached(kv_type="q8_0") == 0


def test_scoring_a_private_reply_keeps_it_private(root, gguf, load):
    with load(gguf(), "none") as llm:
        reply = llm.chat(user("Private"), system=SYSTEM, max_tokens=5, cache=False)
        assert llm.surprise(reply).tokens == 5
        assert llm.kv_cells == 0
    assert not list(disk.stored())


@pytest.mark.parametrize(("held", "is_granted", "left"), [("", True, "cd"), ("a", True, "ad"), ("abcd", False, "abcd")])
def test_a_file_that_cannot_be_deleted_still_counts(tmp_path, monkeypatch, held, is_granted, left):
    for age, name in enumerate("abcd", start=1):
        (tmp_path / name).write_bytes(bytes(25))
        os.utime(tmp_path / name, (age, age))
    unlink = Path.unlink

    def refusing(path, **options):
        if path.name in held:
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refusing)
    assert disk.Quota(tmp_path, limit=100).reserve(30) == is_granted
    assert sorted(os.listdir(tmp_path)) == list(left)


def test_the_limit_holds_and_a_command_empties_the_folder(root, gguf, load):
    def ask(llm, opening):
        return llm.chat(user("x"), **GREEDY | {"system": opening + SYSTEM}).stats.cached_tokens

    for opening in "abc":
        with load(gguf(), "none", disk_cache=0.001) as llm:
            ask(llm, opening)
        assert 0 < sum(size for _, size, _ in disk.stored()) <= 1e6
    with load(gguf(), "none", disk_cache=0.001) as llm:
        assert ask(llm, "c") >= 800 > ask(llm, "a")
    assert str(disk.folder()) in cli("cache").stdout
    assert cli("cache", "--clear").returncode == 0 and not list(disk.stored())
