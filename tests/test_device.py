"""Threads, memory, diagnosis and the set-up script, for machines that we describe rather than own."""

import dataclasses
import os
from pathlib import Path
from types import SimpleNamespace

import environment
import pytest

from edge_smcsd import ModelError, machine
from edge_smcsd.llama import diagnosis
from edge_smcsd.llama.header import Header
from edge_smcsd.llama.runtime import Device
from edge_smcsd.models import fit

GB = 10**9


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


def header(size):
    numbers = {
        "block_count": 32,
        "context_length": 32768,
        "embedding_length": 4096,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
    }
    return Header(
        Path("m.gguf"), {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in numbers.items()}, size, size, 1
    )


PAIR = fit.wanted_layout([header(5 * GB), header(GB)])  # each KV cache is 1.1 GB


@pytest.mark.parametrize(
    ("free", "expected"),
    [(9, ("f16", True, 8192)), (8, ("q8_0", True, 8192)), (6, ("q8_0", False, 8192)), (5.5, ("q8_0", False, 2048))],
)
def test_short_memory_quantizes_then_drops_the_draft_then_shrinks(free, expected):
    layout, notice = fit.fit(PAIR, set(), free * GB, [])
    assert (layout.kv_type, layout.draft is not None, layout.window) == expected
    assert notice is None if free == 9 else f"8.5 GB of memory with {free:.1f} GB free" in notice


def test_what_cannot_fit_names_the_need_and_the_setting():
    with pytest.raises(ModelError, match=r"needs 5\.9 GB of memory with 5\.5 GB free; lower --ctx"):
        fit.fit(PAIR, {"ctx"}, 5.5 * GB, [])


def test_a_shared_pool_is_counted_once_and_the_gpu_is_left_last():
    card = Device(0, "CUDA0", "", 9 * GB, 9 * GB, False)
    assert fit.fit(PAIR, set(), 7 * GB, [card])[1] is None
    assert fit.fit(PAIR, set(), 7 * GB, [dataclasses.replace(card, shares_host_memory=True)])[0].draft is None
    layout, _ = fit.fit(PAIR, set(), 16 * GB, [dataclasses.replace(card, free=3 * GB)])
    assert (layout.draft, layout.window, layout.gpu_layers) == (None, 1024, 16)


def test_loading_says_what_it_gave_up(gguf, load, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: fit.HOST_OVERHEAD + 800_000)
    llm = load(gguf(), gguf(seed=1))
    assert (llm.info.kv_type, llm.info.draft) == ("q8_0", None)
    assert "dropped the draft" in llm.info.notices[0]
    assert len(llm.complete("x", max_tokens=3, seed=0).tokens) == 3


HEALTHY = diagnosis.Facts(["CPU"], "CPU : AVX2 = 1 | FMA = 1 |", frozenset({"avx2"}), None, False)
MODES = "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=1 NAME=7W >\n"


@pytest.mark.parametrize(
    ("facts", "mend"),
    [
        ({}, None),
        ({"gpu_hardware": "cuda"}, "-DGGML_CUDA=ON"),
        ({"gpu_hardware": "cuda", "backends": ["CUDA", "CPU"]}, "nvidia-smi"),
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


def test_set_up_finds_nvcc_off_the_path_and_rebuilds_when_flags_change(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    flags = environment.cmake_flags("jetson")
    assert f"-DCMAKE_CUDA_COMPILER={tmp_path}/bin/nvcc" in flags and "-DGGML_RPC=ON" in flags
    key = environment.build_key(flags)
    assert key != environment.build_key(environment.cmake_flags("cpu"))
    monkeypatch.setattr(environment, "pin", lambda: "llama-cpp-python==9")
    assert key != environment.build_key(flags)
    with pytest.raises(SystemExit, match=r"needs a C\+\+ compiler"):
        environment.build_environment("cpu", [])


def test_compile_jobs_are_capped_by_memory():
    assert [
        environment.compile_jobs(*case) for case in (("jetson", 8 * GB, 6), ("cpu", 64 * GB, 8), ("cpu", GB, 4))
    ] == [2, 8, 1]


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
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(
        machine, "time", SimpleNamespace(perf_counter=lambda: 2 * now[0], process_time=lambda: 8 * now[0])
    )
    contention = machine.watch_contention(threads)
    now[0] = 1
    assert contention() == pytest.approx(taken)
