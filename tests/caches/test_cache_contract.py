"""On real llama.cpp: whatever happens to the sequence ids, each particle sees its own history and nothing leaks."""

import socket
from contextlib import closing

import pytest
from conftest import user
from contract import exercise

from edge_smcsd import ModelError
from edge_smcsd.caches.model import CacheFull, Row
from edge_smcsd.llama.devices.rpc import worker_devices
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.weights import Placement


@pytest.fixture(autouse=True)
def no_prefills(monkeypatch):
    monkeypatch.setattr("edge_smcsd.caches.view.CacheView.inline_prefill", 512)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_particles_match_a_fresh_decode(gguf, architecture, seed):
    exercise(gguf(architecture=architecture), seed, Placement(512, 1))


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_replicated_cells_take_room_and_give_it_back(gguf, architecture):
    with closing(open_model(read_header(gguf(architecture=architecture)), Placement(256, 1))) as model:
        model.run([Row(7, i, [1], False) for i in range(128)])
        assert model.replicate(1, 5, spare=0) == 3  # which fills the pool
        with pytest.raises(CacheFull):
            model.run([Row(7, 128, [1], True)])
        model.trim(1, 0)
        model.run([Row(7, i, [0], False) for i in range(model.cells)])


def test_particles_match_a_fresh_decode_on_workers(gguf, workers):
    exercise(gguf(layers=4), 0, Placement(512, 1, gpu_layers=-1, devices=tuple(worker_devices(workers))))


def test_greedy_text_on_two_workers_is_the_local_text(gguf, workers, load):
    target, draft = gguf(layers=4), gguf(seed=1)
    remote = load(target, draft, rpc=",".join(workers))
    assert (remote.info.gpu_layers, remote.pair.models[1].placement.offloaded) == (-1, False)
    expected = load(target, draft).chat(user("Hi"), mode="plain", temperature=0, max_tokens=30).tokens
    for settings in ({"mode": "plain"}, {"particles": 3, "draft_tokens": 3}):
        assert remote.chat(user("Hi"), temperature=0, max_tokens=30, **settings).tokens == expected
    remote.close()


def test_a_worker_that_is_absent_or_foreign_is_explained(gguf, load, monkeypatch):
    monkeypatch.setattr("edge_smcsd.llama.devices.rpc.CONNECT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ModelError, match="does not answer as a free RPC worker"):
            load(gguf(), rpc=endpoint)
    with pytest.raises(ModelError, match="cannot reach the RPC worker"):
        load(gguf(), rpc=endpoint)
    monkeypatch.setattr("edge_smcsd.llama.runtime.backends", lambda: ["CPU"])
    with pytest.raises(ModelError, match="built without RPC"):
        load(gguf(), rpc=endpoint)


def test_what_would_abort_llama_cpp_raises_instead(gguf):
    with closing(open_model(read_header(gguf()), Placement(64, 1))) as model:
        with pytest.raises(CacheFull):
            model.run([Row(7, i, [0], False) for i in range(2000)])
        for call in (
            lambda: model.run([Row(7, 0, [], True)]),
            lambda: model.trim(300, 0),
            lambda: model.share(0, 300, 0, 1),
        ):
            with pytest.raises(ValueError, match="out of range"):
                call()
        with pytest.raises(IndexError):
            model.vocabulary.piece(10**6)
