"""Threads, memory and diagnosis, for machines that we describe rather than own."""

import dataclasses
import os
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import systems
import tiny

from edge_smcsd import ModelError, machine
from edge_smcsd.llama import runtime
from edge_smcsd.llama.devices import diagnosis
from edge_smcsd.llama.devices.accounting import Memory, memory_of
from edge_smcsd.llama.gguf.header import Header, read_header
from edge_smcsd.llama.kernels.compile import supported_sets
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.llama.runtime import Device
from edge_smcsd.llama.weights import Placement, Weights
from edge_smcsd.models import fit
from edge_smcsd.models.layout import layout_of, needs, wanted_layout
from edge_smcsd.system import hardware, shell

GB = 10**9


@systems.only_on_linux
@pytest.mark.parametrize(
    ("limits", "threads"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"app/cpu.max": "50000 100000", "app/job/cpu.max": "max 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_respect_cores_affinity_and_quota(tmp_path, monkeypatch, limits, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    siblings = {
        f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)
    }
    for name, text in (
        siblings | {f"sys/fs/cgroup/{k}": v for k, v in limits.items()} | {"proc/self/cgroup": "0::/app/job"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.default_threads(tmp_path) == threads


def header(size, tensors=()):
    numbers = {"block_count": 32, "context_length": 32768, "embedding_length": 4096, "attention.head_count": 32}
    metadata = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in numbers.items()}
    return Header(Path("m.gguf"), metadata, size, size, 1, frozenset(tensors))


PAIR = wanted_layout([header(5 * GB), header(GB)])
MIXTURE = wanted_layout([header(5 * GB, ["blk.0.ffn_up_exps.weight"])])
CARD = Device(0, "CUDA0", "", 9 * GB, 9 * GB, False)


@pytest.fixture
def described(monkeypatch):
    """In place of llama.cpp's account: each cache is 1.1 GB at 8,192 tokens, and experts are nine tenths of a file."""

    def needs(layout, gpus):
        for one in filter(None, [layout.target, layout.draft]):
            size = one.size + layout.window * {"f16": 135_000, "q8_0": 72_000}[layout.kv_type]
            share = 0 if not gpus else 1 if layout.gpu_layers < 0 else layout.gpu_layers / 33
            gpu = share * (size - 0.9 * one.size * layout.cpu_experts / 32)
            yield Memory(size - gpu, gpu, size)

    monkeypatch.setattr(fit, "needs", lambda *given: list(needs(*given)))


@pytest.mark.parametrize(
    ("free", "expected"),
    [(9, ("f16", True, 8192)), (8, ("q8_0", True, 8192)), (6, ("q8_0", False, 8192)), (5.5, ("q8_0", False, 2048))],
)
def test_short_memory_quantizes_then_drops_the_draft_then_shrinks(described, free, expected):
    layout, notice = fit.fit(PAIR, set(), free * GB, [])
    assert (layout.kv_type, layout.draft is not None, layout.window) == expected
    assert notice is None if free == 9 else f"8.5 GB of memory with {free:.1f} GB free" in notice


def test_what_cannot_fit_names_the_need_and_the_setting(described):
    with pytest.raises(ModelError, match=r"needs 5\.9 GB of memory with 5\.5 GB free; lower --ctx"):
        fit.fit(PAIR, {"ctx"}, 5.5 * GB, [])


def test_a_shared_pool_is_counted_once(described):
    assert fit.fit(PAIR, set(), 7 * GB, [CARD])[1] is None
    assert fit.fit(PAIR, set(), 7 * GB, [dataclasses.replace(CARD, shares_host_memory=True)])[0].draft is None


@pytest.mark.parametrize(
    ("wanted", "fixed", "gpu", "host", "expected"),
    [
        (PAIR, set(), 5.5, 16, (4096, 0, 31)),
        (PAIR, set(), 3, 16, (4096, 0, 16)),
        (PAIR, {"ctx"}, 3, 16, (8192, 0, 15)),
        (PAIR, {"gpu_layers"}, 5.5, 16, (1024, 0, -1)),
        (PAIR, set(), 3, 2.97, (2048, 0, 16)),
        (MIXTURE, set(), 3, 16, (4096, 20, -1)),
        (MIXTURE, set(), 0.8, 16, (4096, 32, 16)),
    ],
)
def test_experts_and_then_layers_leave_the_gpu_before_the_context_gets_short(
    described, wanted, fixed, gpu, host, expected
):
    layout, notice = fit.fit(wanted, fixed, host * GB, [dataclasses.replace(CARD, free=gpu * GB)])
    assert (layout.window, layout.cpu_experts, layout.gpu_layers) == expected
    assert ("experts" in notice, "layers on the GPU" in notice) == (expected[1] > 0, expected[2] >= 0)


@pytest.mark.parametrize(
    ("options", "caching_layers"),
    [
        ({}, 4),
        ({"architecture": "qwen35"}, 2),
        ({"architecture": "gemma4", "keys": {"attention.shared_kv_layers": 2}}, 2),
    ],
    ids=["dense", "hybrid", "shared caches"],
)
def test_only_layers_with_a_cache_of_their_own_are_counted(gguf, options, caching_layers):
    layout = wanted_layout([read_header(gguf(layers=4, **options))])
    short, long = (needs(dataclasses.replace(layout, window=window), [])[0].held for window in (256, 512))
    assert long - short == 256 * caching_layers * 2 * tiny.WIDTH * 2


def test_the_need_is_what_loading_takes_and_is_asked_once(gguf, load, monkeypatch):
    models = load(gguf(layers=3), gguf(seed=1), kernels="off").pair.models
    monkeypatch.setattr("edge_smcsd.models.layout.open_pair", None)
    assert np.allclose(
        needs(layout_of(models), runtime.gpus()), [memory_of(model, log="") for model in models], rtol=0.02
    )


def test_loading_says_what_it_gave_up(gguf, load, monkeypatch):
    alone = dataclasses.replace(wanted_layout([read_header(gguf())]), kv_type="q8_0", gpu_layers=0)
    monkeypatch.setattr(machine, "available_memory", lambda: fit.estimate(alone, runtime.gpus())[0])
    llm = load(gguf(), gguf(seed=1), gpu_layers=0)
    assert (llm.info.kv_type, llm.info.draft) == ("q8_0", None)
    assert "dropped the draft" in llm.info.notices[0]
    assert len(llm.complete("x", max_tokens=3, seed=0).tokens) == 3


def test_what_an_open_model_has_yet_to_take_is_not_free(gguf, load, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 500 * GB)
    llm = load(gguf(), "none")
    fit.promise(llm.pair.models, [Memory(100 * GB, 0, 100 * GB)])
    assert 400 * GB < fit.free_memory() < 420 * GB
    llm.close()
    assert fit.free_memory() == 500 * GB


def test_metal_gets_no_copy_of_the_cache_for_each_sequence_id(gguf, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with closing(Weights(read_header(gguf()), Placement(64, 1, kernels=False))) as weights:
        for name, expected in (("CUDA0", None), ("MTL0", "1")):
            placement = Placement(64, 1, gpu_layers=-1, devices=(dataclasses.replace(CARD, name=name),))
            LlamaModel(weights, placement)._close_context()
            assert os.environ.get("LLAMA_KV_ROWS_DISABLE") == expected


def test_a_model_that_is_open_at_exit_is_freed(gguf):
    program = f"""
import edge_smcsd, edge_smcsd.llama.weights as weights
weights.Weights.close = lambda self, close=weights.Weights.close: (close(self), print("freed"))
llm = edge_smcsd.load({str(gguf())!r}, "none")
llm.complete("x")
print("end")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("end\nfreed\n")


def test_a_mac_names_its_features_as_linux_does(monkeypatch):
    answers = {
        "hw.optional.arm.FEAT_DotProd": "1\n",
        "hw.optional.arm.FEAT_I8MM": "0\n",
        "hw.perflevel0.physicalcpu": "6\n",
    }
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        on_a_mac = runpy.run_path(hardware.__file__)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: SimpleNamespace(stdout=answers[command[-1]]))
    assert supported_sets(on_a_mac["cpu_features"]()) == ["neon"] and on_a_mac["physical_cores"](None) == 6


HEALTHY = diagnosis.Facts(["CPU"], "CPU : AVX2 = 1 | FMA = 1 |", frozenset({"avx2"}), None, False)
MODES = "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=1 NAME=7W >\n"


@pytest.mark.parametrize(
    ("facts", "mend"),
    [
        ({}, None),
        ({"gpu_hardware": "cuda"}, "-DGGML_CUDA=ON"),
        ({"gpu_hardware": "cuda", "backends": ["CUDA", "CPU"]}, "nvidia-smi"),
        ({"gpu_hardware": "vulkan"}, "-DGGML_VULKAN=ON"),
        ({"gpu_hardware": "vulkan", "backends": ["Vulkan", "CPU"]}, shell.VULKAN_DRIVER),
        ({"build": "CPU : SSE3 = 1 |"}, "-DGGML_NATIVE=ON"),
        ({"power_mode": "NV Power Mode: 7W\n1", "power_modes": MODES}, "nvpmodel -m 0"),
        ({"power_mode": "NV Power Mode: 15W\n0", "power_modes": MODES}, None),
        (
            {"power_mode": "NV Power Mode: 15W\n0", "power_modes": MODES + "< POWER_MODEL ID=2 NAME=MAXN_SUPER >"},
            "nvpmodel -m 2",
        ),
    ],
)
def test_each_trap_comes_with_its_command(facts, mend):
    commands = [command for _, command in diagnosis.traps(dataclasses.replace(HEALTHY, **facts))]
    assert [mend in command for command in commands] == [True] * bool(mend)


@pytest.mark.parametrize(
    ("threads", "user", "steal", "taken"),
    [(4, 8, 0, 0), (4, 10, 0, 1), (4, 8, 1, 0.5), (2, 14, 0, 1), (1, 10, 0, -2)],
    ids=["our own work", "another program", "the host", "beyond the spare cores", "within them"],
)
def test_contention_counts_what_others_take_from_our_threads(monkeypatch, threads, user, steal, taken):
    """Over 2 seconds we use 8, on four cores of two hyperthreads. A ninth CPU is not ours to use."""
    now = [0]
    cpu = SimpleNamespace
    times = lambda percpu: [cpu(user=now[0] * user / 8, nice=0, system=0, steal=now[0] * steal / 8)] * 8 + [cpu()]  # noqa: E731
    monkeypatch.setattr(machine.psutil, "cpu_times", times)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    monkeypatch.setattr(hardware, "allowed_cpus", lambda: set(range(8)))
    monkeypatch.setattr(
        machine, "time", SimpleNamespace(perf_counter=lambda: 2 * now[0], process_time=lambda: 8 * now[0])
    )
    contention = machine.watch_contention(threads)
    now[0] = 1
    assert contention() == pytest.approx(taken)
