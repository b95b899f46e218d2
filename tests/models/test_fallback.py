"""The order in which set-ups are tried, and what is made of a child's end, on machines that we only describe."""

import shutil
import subprocess
from contextlib import closing

import pytest
import systems

from edge_smcsd import ModelError, machine
from edge_smcsd.llama import buffers, build, child, runtime
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.kernels import verdicts
from edge_smcsd.llama.kernels.choose import Kernels
from edge_smcsd.llama.kernels.findings import Case, Finding
from edge_smcsd.llama.kernels.plugin import Operation
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.runtime import Device
from edge_smcsd.llama.vetting import rehearsal
from edge_smcsd.llama.vetting.rehearsal import Crash
from edge_smcsd.llama.weights import Placement
from edge_smcsd.models import fallback, fit, setbacks
from edge_smcsd.models.layout import wanted_layout
from edge_smcsd.system import hardware

CARD = Device(0, "CUDA0", "a card", 1 << 33, 1 << 33, False)


def ended(status, stdout=b"", stderr=b""):
    return subprocess.CompletedProcess([], status, stdout, stderr)


@pytest.fixture
def choose(gguf, root, monkeypatch):
    """The working set-up on a machine with our kernels and two special buffers, where some placements crash."""
    monkeypatch.setattr("edge_smcsd.llama.weights.plugged_in", lambda: Kernels("any", plugin=object()))
    monkeypatch.setattr(buffers, "special", lambda: {"AMX": 1, "CPU_REPACK": 2})

    def working(crashes, gpus=(), fit=lambda layout, _: (layout, None)):
        def rehearse(_, placement):
            return Crash("Bus error") if crashes(placement) else None

        monkeypatch.setattr(fallback, "rehearse", rehearse)
        monkeypatch.setattr("edge_smcsd.models.layout.rehearse", rehearse)
        return fallback.working_set_up(wanted_layout([read_header(gguf())]), gpus, 1, True, fit)

    return working


@pytest.mark.parametrize(
    ("crashes", "gpus", "expected", "without"),
    [
        (lambda _: False, [CARD], (True, True, ()), None),
        (lambda one: "AMX" not in one.avoided, [], (False, True, ("AMX",)), "llama.cpp's AMX kernels"),
        (lambda one: one.kernels, [], (False, False, ()), "its own kernels"),
        (lambda one: one.offloaded and not one.simulated, [CARD], (False, True, ()), "the GPU"),
        (lambda one: one.simulated, [CARD], (False, True, ()), "the GPU"),
        (
            lambda one: one.offloaded or one.kernels or "CPU_REPACK" not in one.avoided,
            [CARD],
            (False, False, ("AMX", "CPU_REPACK")),
            "llama.cpp's AMX kernels and llama.cpp's REPACK kernels and its own kernels and the GPU",
        ),
    ],
    ids=["nothing", "a special buffer", "ours", "the GPU", "opening the GPU", "all but the plainest"],
)
def test_only_what_crashes_is_given_up(choose, crashes, gpus, expected, without):
    set_up = choose(crashes, gpus)
    assert (set_up.placement.offloaded, set_up.placement.kernels, set_up.placement.avoided) == expected
    for told in (set_up.notices, [setback.account + ";" for setback in setbacks.current()]):
        assert [f"goes on without {without};" in line for line in told] == ([True] if without else [])


@pytest.mark.parametrize(
    ("buffer", "avoided", "notice"),
    [("AMX", ("AMX",), "avoids llama.cpp's AMX kernels;"), ("CPU", (), "failed their check on Q4_K products")],
)
def test_wrong_results_of_llama_cpp_are_avoided_or_told(choose, monkeypatch, buffer, avoided, notice):
    failure = Finding(Case(buffer, Operation.PRODUCTS, "Q4_K"), "gave wrong results")
    monkeypatch.setattr(verdicts, "known_of_llama_cpp", lambda: verdicts.Verdict((failure,)))
    set_up = choose(lambda _: False)
    assert set_up.placement.avoided == avoided and [notice in line for line in set_up.notices] == [True]


def test_a_gpu_that_crashes_as_it_opens_is_never_opened_here(choose, gguf, monkeypatch):
    opened = []
    choose(lambda one: one.offloaded, [CARD], lambda layout, gpus: (layout, opened.extend(gpus)))
    monkeypatch.setattr(runtime, "gpus", lambda: [CARD])
    monkeypatch.setattr(fit, "needs", lambda _, gpus: opened.extend(gpus) or [])
    assert fit.fits_now(wanted_layout([read_header(gguf())])) and not opened


def test_a_crash_is_named_even_if_the_safer_set_up_does_not_fit(choose):
    def only_with_the_gpu(layout, gpus):
        if not gpus:
            raise ModelError("it needs more memory")
        return layout, None

    with pytest.raises(ModelError, match=r"crashed while starting \(Bus error\), .* it needs more memory"):
        choose(lambda _: True, [CARD], only_with_the_gpu)


def test_an_avoided_buffer_gets_no_weights_and_is_offered_again_afterwards(gguf, capfd):
    if buffers.REPACK not in (usual := buffers.special()) or "avx2" not in machine.cpu_features():
        pytest.skip("this llama.cpp repacks nothing")
    header, used = read_header(gguf(layer_type="Q4_0")), []
    others = tuple(name for name in usual if name != buffers.REPACK)
    runtime.set_verbose(True)
    try:
        for avoided in (tuple(usual), others):
            with closing(open_model(header, Placement(64, 1, kernels=False, avoided=avoided))):
                used.append("CPU_REPACK model buffer size" in capfd.readouterr().err)
    finally:
        runtime.set_verbose(False)
    assert used == [False, True] and buffers.special() == usual


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (ended(systems.ENDED_FROM_OUTSIDE), "lack of memory"),
        (ended(child.REFUSED, stderr=b"lower --ctx\n"), "^lower --ctx$"),
        (ended(1, stderr=b"MemoryError\n"), r"status 1 \(MemoryError\)"),
    ],
)
def test_what_is_no_crash_is_not_held_against_a_set_up(gguf, root, monkeypatch, end, message):
    subject = [read_header(gguf())], Placement(64, 1, kernels=False)
    monkeypatch.setattr(child, "run_module", lambda *_, timeout: end)
    with pytest.raises(ModelError, match=message):
        rehearsal.rehearse(*subject)
    monkeypatch.setattr(child, "run_module", lambda *_, timeout: ended(0))
    assert rehearsal.rehearse(*subject) is None


def test_a_rehearsal_is_repeated_for_a_new_build_device_or_kernels_alone(gguf, root, monkeypatch):
    runs = []
    monkeypatch.setattr(child, "run_module", lambda *given, timeout: runs.append(given) or ended(0))

    def is_new(window=64, threads=1, **placed):
        before = len(runs)
        rehearsal.rehearse([read_header(gguf())], Placement(window, threads, **{"kernels": False} | placed))
        return len(runs) > before

    assert is_new() and not is_new(window=128, threads=2, parallel=4)
    assert is_new(kv_type="q8_0") and is_new(gpu_layers=-1, devices=(CARD,))
    for kernels in (Kernels("avx2"), Kernels("avx512")):
        monkeypatch.setattr("edge_smcsd.llama.weights.plugged_in", lambda kernels=kernels: kernels)
        assert is_new(kernels=True)
    monkeypatch.setattr(build, "fingerprint", lambda: "rebuilt")
    assert is_new()


def test_a_hang_counts_as_a_crash_at_its_stage(gguf, root, monkeypatch):
    def hang(*_, timeout):
        raise subprocess.TimeoutExpired([], timeout, b'noise\nstage: {"stage": "loading", "in_draft": true}\n')

    monkeypatch.setattr(child, "run_module", hang)
    crash = rehearsal.rehearse([read_header(gguf())], Placement(64, 1, kernels=False))
    assert crash == Crash("no answer in 10 minutes", "loading", in_draft=True)


def test_a_rebuild_is_a_new_build_though_it_describes_itself_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    library = next(runtime.LIBRARY_FOLDER.glob("ggml-base.dll" if systems.WINDOWS else "libggml-base*"))
    shutil.copy2(library, tmp_path)
    first = build.fingerprint.__wrapped__()
    assert build.fingerprint.__wrapped__() == first
    shutil.copy(library, tmp_path)
    assert build.fingerprint.__wrapped__() != first


@pytest.mark.parametrize(
    ("end", "offered", "message"),
    [
        (ended(systems.ILLEGAL_INSTRUCTION), "sse2", "built for another CPU"),
        (ended(0, b"CPU : AVX2 = 1 | AVX512 = 1 | OPENMP = 1 |"), "sse2 avx2", "this one lacks AVX512;"),
        (ended(0, b"CPU : NEON = 1 | DOTPROD = 1 |"), "asimd", "this one lacks DOTPROD;"),
        (ended(systems.SEGMENTATION_FAULT), "sse2", r"crashes as it starts \(Segmentation fault"),
        (ended(0, b"CPU : AVX2 = 1 | AMX_INT8 = 1 |"), "sse2 avx2", None),
        (ended(0, b"CPU : AVX2 = 1 |"), "", None),
    ],
    ids=["as it loads", "later", "on ARM", "a driver", "AMX is asked for", "features unknown"],
)
def test_a_build_for_another_cpu_is_refused_before_it_is_loaded(root, monkeypatch, end, offered, message):
    monkeypatch.setattr(build, "run_module", lambda *_, timeout: end)
    monkeypatch.setattr(machine, "cpu_features", lambda: frozenset(offered.split()))
    if message is None:
        build.check()
        monkeypatch.setattr(build, "run_module", None)  # a warm start has no child
        assert build.check() is None
    else:
        with pytest.raises(ModelError, match=f"{message}.*rebuild it with: .*-DGGML_RPC=ON"):
            build.check()


@systems.only_on_linux
def test_the_cpu_overrules_what_linux_lists(monkeypatch):
    binding = pytest.importorskip("llvmlite.binding")
    monkeypatch.setattr(hardware, "_cpuinfo", lambda _: "sse2 avx avx2 avx512_vnni amx_int8")
    answers = {"sse2": True, "avx": True, "avx2": False, "avx512vnni": False, "amx-int8": False}
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: answers)
    assert machine.cpu_features.__wrapped__() == {"sse2", "avx"}
