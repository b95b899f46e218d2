"""On this build's GPU, which scripts/test-vulkan provides in software. The CPU is the judge."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from conftest import user
from contract import KINDS, exercise, linear, stray
from simulating import ENDLESS, blurred, reuse
from tiny_heads import ALPHABET, BLOCK, write_pair
from tiny_heads import KINDS as HEADS
from toy import fits, published

from edge_smcsd.evaluate.agreement import divergences
from edge_smcsd.llama import runtime
from edge_smcsd.llama.devices.accounting import memory_of
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.heads import DFlash
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.weights import Placement
from edge_smcsd.models import fit
from edge_smcsd.models.layout import layout_of, needs, wanted_layout
from edge_smcsd.planning.costs import Costs, Profile
from edge_smcsd.planning.measure import measure
from edge_smcsd.smc.node import chain

GPUS = tuple(runtime.gpus())
assert GPUS or not os.environ.get("EDGE_SMCSD_TEST_GPU"), "llama.cpp sees no GPU"
pytestmark = pytest.mark.skipif(not GPUS, reason="llama.cpp sees no GPU")
ON_GPU, ON_CPU = Placement(512, 1, gpu_layers=-1, devices=GPUS), Placement(512, 1, kernels=False)
SOFTWARE = any("llvmpipe" in gpu.description for gpu in GPUS)
TOLERANCE = 0.25  # a GPU sums in half precision; a wrong cell moves logits by several units
FREE_ROWS = Profile(
    target=Costs((1, 16, 32, 128), (0.02, 0.0201, 0.0202, 0.021), rebuild=1e-3),
    draft=Costs((1, 16, 32, 128), (1e-3, 1.01e-3, 1.02e-3, 1.1e-3), rebuild=1e-3),
    static_shapes=True,
)


@pytest.fixture(autouse=True)
def planned_as_for_a_real_gpu(monkeypatch):
    """So that batches are wide and padded, even where rows are dear."""
    monkeypatch.setattr("edge_smcsd.api.loading.profile_of", lambda *_: FREE_ROWS)


@pytest.fixture(autouse=True)
def around_lavapipes_fault(monkeypatch):
    """Mesa 26's software device gets some products of over 8 rows wrong, so there llama.cpp splits our batches."""
    usual = LlamaModel._parameters

    def parameters(model):
        params = usual(model)
        if SOFTWARE and model.placement.offloaded and not isinstance(model, DFlash):  # whose blocks cannot be split
            params.n_ubatch = 8
        return params

    monkeypatch.setattr(LlamaModel, "_parameters", parameters)
    monkeypatch.setattr("edge_smcsd.models.layout.ROLLBACKS", (3,))  # a longer one needs larger batches


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
@pytest.mark.parametrize("layers", [-1, 2])
def test_particles_match_a_fresh_decode(gguf, monkeypatch, architecture, layers):
    monkeypatch.setattr("edge_smcsd.caches.view.CacheView.inline_prefill", 512)
    exercise(gguf(architecture=architecture), 0, replace(ON_GPU, gpu_layers=layers), TOLERANCE)


@pytest.mark.parametrize(("architecture", "rollback"), KINDS)
def test_recurrent_states_match_a_fresh_read(gguf, architecture, rollback):
    header = read_header(gguf(architecture=architecture))
    placement = replace(ON_GPU, parallel=8, rollback=min(3, rollback))
    with closing(open_model(header, placement)) as model, closing(open_model(header, ON_CPU)) as reference:
        stray(model, reference, np.random.default_rng(0), TOLERANCE)


@pytest.mark.parametrize(
    "method", [{"mode": "plain"}, {"mode": "exact"}, {"mode": "exact", "particles": 4, "draft_tokens": 2}]
)
def test_lossless_modes_sample_the_cpus_distribution(gguf, load, method):
    llm, expected = load(gguf(), gguf(), temperature=1, top_k=3, max_tokens=3), {(): 1.0}
    with closing(open_model(read_header(gguf()), ON_CPU)) as reference:
        for _ in range(3):
            longer = {}
            for reply, probability in expected.items():
                weights = np.exp(linear(reference, chain([*reference.vocabulary.encode("ab"), *reply])))
                best = np.argsort(-weights)[:3]
                longer |= {(*reply, int(token)): probability * weights[token] / weights[best].sum() for token in best}
            expected = longer
    replies = [llm.complete("ab", seed=seed, **method) for seed in range(400)]
    assert fits([SimpleNamespace(reply=tuple(reply.tokens)) for reply in replies], expected)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_every_mode_replies(gguf, load, kv_type):
    script = tuple(f"{word} " for word in ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
    llm = load(gguf(script=script), gguf(script=script), kv_type=kv_type)
    assert llm.info.gpu_layers == -1
    for settings in (
        {"mode": "plain"},
        {"mode": "exact"},
        {},
        {"mode": "paper"},
        {"power": 2},
        {"particles": 16, "lag": 4},
    ):
        assert llm.chat(user("Hi"), **settings).text == "".join(script)


def test_graphs_are_reused_and_chores_done_during_a_batch_change_no_token(gguf, load, monkeypatch):
    monkeypatch.setattr("edge_smcsd.api.loading.profile_of", lambda *_: published("m2-ultra"))
    llm = load(gguf(), gguf(edit=blurred), cache=False, **ENDLESS)
    assert 0.8 < reuse(llm) < 1
    overlapped = llm.complete("x", max_tokens=60, seed=0).tokens
    run = LlamaModel.run
    monkeypatch.setattr(LlamaModel, "run", lambda model, rows, meanwhile: meanwhile() or run(model, rows))
    assert llm.complete("x", max_tokens=60, seed=0).tokens == overlapped


def test_it_can_be_measured_with_its_sliding_window(gguf):
    with closing(open_model(read_header(gguf(architecture="gemma3")), ON_GPU)) as model:
        costs = measure(model, model.vocabulary.size, seconds=0, on_gpu=True, turn=lambda task: task())
        assert costs.sliding_window == model.sliding_window > 0
        assert 64 in costs.rows and not any(map(model.held, range(model.slots)))


def test_the_widest_rounds_of_several_replies_stay_within_the_room_for_logits(gguf, load):
    llm = load(
        gguf(), gguf(seed=1), mode="paper", temperature=1, max_tokens=16, draft_tokens=14, logit_bias={0: -99, 2: -99}
    )
    replies = [llm.complete("x", particles=particles) for particles in (64, 20, 20, 20)]
    assert [len(reply.tokens) for reply in replies] == [16] * 4


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_predicts_its_target(tmp_path, load, kind):
    llm = load(write_pair(tmp_path, kind)[0], max_tokens=24, draft_tokens=BLOCK - 1)
    reply = llm.complete(ALPHABET * 10, seed=0)
    assert reply.text == (ALPHABET * 24)[:24] and reply.stats.rounds <= 6 and reply.stats.draft_steps


@pytest.mark.parametrize(
    ("architecture", "moved", "products"), [("llama", {"gpu_layers": 2}, 0), ("qwen3moe", {"cpu_experts": 1}, 1)]
)
def test_what_stays_on_the_cpu_runs_on_our_kernels(gguf, architecture, moved, products):
    header, placement = read_header(gguf(architecture=architecture, layer_type="Q8_0")), replace(ON_GPU, **moved)
    with closing(open_model(header, placement)) as model:
        if not model.kernels.plugin:
            pytest.skip(model.kernels.reason)
        before = model.kernels.plugin.counts()[products]
        linear(model, chain([7, 8]))
        assert model.kernels.plugin.counts()[products] - before == (7, 3)[products]
    assert max(divergences(header, placement, FREE_ROWS).values()) < 0.02


@pytest.mark.parametrize("options", [{}, {"gpu_layers": 2}, {"kv_type": "q8_0"}])
def test_the_need_is_what_llama_cpp_then_allocates(gguf, load, options):
    models = load(gguf(layers=4, width=512, context=8192), gguf(architecture="qwen35"), **options).pair.models
    for estimated, model in zip(needs(layout_of(models), GPUS), models):
        assert 0 < memory_of(model, log="").gpu == pytest.approx(estimated.gpu, rel=0.02)


def test_a_software_devices_need_is_what_the_process_takes(gguf, load):
    if not SOFTWARE:
        pytest.skip("a real GPU's memory is not the process's; doctor --check asks its driver")
    path = gguf(layers=8, width=1024, context=8192)
    load(path, "none", ctx=256).complete("x", max_tokens=2, mode="plain").text  # noqa: B018 (compiles the shaders)
    before = psutil.Process().memory_info().rss
    llm = load(path, "none")
    assert llm.complete("x", max_tokens=2, mode="plain").tokens
    (estimated,) = needs(layout_of(llm.pair.models), GPUS)
    assert 0.9 * estimated.held < psutil.Process().memory_info().rss - before < 1.1 * (estimated.host + estimated.gpu)


def test_a_model_too_large_for_the_gpu_keeps_its_context_and_loses_layers(gguf, load, monkeypatch):
    path = gguf(layers=8, width=512, context=8192)
    whole = fit.estimate(replace(wanted_layout([read_header(path)]), window=4096, kv_type="q8_0"), GPUS)[1]
    small = replace(GPUS[0], free=whole - 20_000_000, total=whole - 20_000_000)
    monkeypatch.setattr(runtime, "gpus", lambda: [small])
    llm = load(path, "none")
    assert llm.info.ctx == 4096 and 3 < llm.info.gpu_layers < 9
    assert len(llm.complete("x", max_tokens=3, seed=0, mode="plain").tokens) == 3


def test_a_software_device_is_not_used_unasked(monkeypatch):
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES", raising=False)
    program = "from edge_smcsd.llama.runtime import gpus; print(gpus())"
    assert "llvmpipe" not in subprocess.check_output([sys.executable, "-c", program], text=True)
