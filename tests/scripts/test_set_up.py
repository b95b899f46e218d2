"""The scripts that choose a backend, compile and install."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import environment
import host
import launch
import psutil
import pytest
import steps
import toolchain
from systems import only_on_linux

from edge_smcsd import files

GB = 10**9


def test_set_up_finds_nvcc_off_the_path_and_rebuilds_when_flags_change(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (nvcc := tmp_path / "bin" / ("nvcc.exe" if host.IS_WINDOWS else "nvcc")).touch(0o755)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    flags = toolchain.cmake_flags("jetson")
    assert f"-DCMAKE_CUDA_COMPILER={nvcc.as_posix()}".lower() in map(str.lower, flags) and "-DGGML_RPC=ON" in flags
    assert f"-DCUDAToolkit_ROOT={tmp_path.as_posix()}" in flags
    assert "-DCMAKE_CUDA_ARCHITECTURES=75;86;89" in toolchain.cmake_flags("cuda")  # no card is seen
    key = toolchain.build_key(flags)
    assert key != toolchain.build_key(toolchain.cmake_flags("cpu"))
    monkeypatch.setattr(toolchain, "pin", lambda *_: "llama-cpp-python==9")
    assert key != toolchain.build_key(flags)
    monkeypatch.setenv("PROGRAMFILES(X86)", str(tmp_path))
    with pytest.raises(SystemExit, match=r"needs a C\+\+ compiler"):
        toolchain.build_environment("cpu", [], tmp_path)


def test_compile_jobs_are_capped_by_memory():
    assert [toolchain.compile_jobs(*case) for case in (("jetson", 8 * GB, 6), ("cpu", 64 * GB, 8), ("cpu", GB, 4))] == [
        2,
        8,
        1,
    ]


@only_on_linux
@pytest.mark.parametrize(
    ("vendor", "node", "sdk", "backend"),
    [
        ("0x1002", True, True, "vulkan"),
        ("0x8086", True, True, "vulkan"),
        ("0x8086", True, False, "cpu"),
        ("0x1002", False, True, "cpu"),
        ("0x1af4", True, True, "cpu"),
    ],
    ids=["AMD", "Intel", "no SDK", "a container", "a virtual machine's"],
)
def test_vulkan_is_chosen_only_for_a_real_gpu(tmp_path, monkeypatch, vendor, node, sdk, backend):
    for name in ("sys/class/drm/renderD128/device/vendor", *["dev/dri/renderD128"] * node):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(vendor + "\n")
    found = host.gpus.has_vulkan_gpu(tmp_path)
    monkeypatch.setattr(host.gpus, "has_vulkan_gpu", lambda: found)
    for name, value in {
        "can_build_vulkan": lambda: sdk,
        "TEGRA": tmp_path / "none",
    }.items():
        monkeypatch.setattr(toolchain, name, value)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("EDGE_SMCSD_BACKEND", raising=False)
    assert toolchain.detect_backend() == backend


def test_a_step_shows_its_progress_and_its_last_words(capsys, monkeypatch):
    monkeypatch.setattr(steps, "LINE_SECONDS", -1)
    lines = ["  [3/12] c++ -c a.cpp", "[ 50%] Building", "m-Q4_0.gguf: 7%", "Downloading a/b:Q4_0 (1 MB).", "error: no"]
    with pytest.raises(SystemExit, match="error: no\nedge-smcsd: could not build"):
        steps.run("build", sys.executable, "-c", f"print(*{lines}, sep='\\n'); exit(1)")
    shown = ["compiling 25%", "compiling 50%", "m-Q4_0.gguf 7%", "edge-smcsd: Downloading a/b:Q4_0 (1 MB)."]
    assert capsys.readouterr().err.splitlines() == shown


def test_a_step_ends_with_its_program_though_a_helper_stays(monkeypatch):
    monkeypatch.setattr(steps, "LAST_LINES_SECONDS", 0.5)
    program = "import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(900)'], stdout=sys.stdout).pid)"
    helper = psutil.Process(int(steps.run("build", sys._base_executable, "-c", program)))
    assert helper.is_running()
    helper.kill()


def test_a_folder_of_wheels_must_hold_both(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_SMCSD_WHEELS", str(tmp_path))
    wheels = [
        tmp_path / f"{name}-py3-none-any.whl"
        for name in (toolchain.pin().replace("-", "_").replace("==", "-"), "edge_smcsd-1")
    ]
    for wheel in wheels:
        with pytest.raises(SystemExit, match="must hold one each"):
            environment.given_wheels()
        wheel.touch()
    assert environment.given_wheels() == wheels


# The assembler's macro replaces the instruction, so any x86 CPU can show the 64 bytes that AMX would be given.
TILE_PROGRAM = r"""
#include <immintrin.h>
#include <cstdio>
unsigned char given[64];
__asm__(".macro ldtilecfg config:vararg\n"
        "  movq %rsi, %xmm14\n  lea \\config, %rsi\n"
        "  .irp at, 0, 16, 32, 48\n    movups \\at(%rsi), %xmm15\n    movups %xmm15, given+\\at(%rip)\n  .endr\n"
        "  movq %xmm14, %rsi\n"
        ".endm");
__attribute__((noinline)) void configure() {
    alignas(64) unsigned char config[64] = {};
    config[0] = 1, config[16] = 64, config[55] = 16;
    _tile_loadconfig(&config);
}
int main() {
    configure();
    for (int i = 0; i < 64; i++) printf("%d ", static_cast<volatile unsigned char *>(given)[i]);
}
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="the mend is for GCC on x86")
def test_amx_is_given_its_whole_configuration(tmp_path):
    (tmp_path / "tiles.cpp").write_text(TILE_PROGRAM)
    command = ["g++", "-O3", "-mamx-tile", "-include", toolchain.AMX_HEADER, "tiles.cpp", "-o", "tiles"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if "-mamx-tile" in built.stderr:
        pytest.skip("this GCC is older than AMX")
    assert built.returncode == 0, built.stderr
    given = map(int, subprocess.check_output(tmp_path / "tiles").split())
    assert {at: value for at, value in enumerate(given) if value} == {0: 1, 16: 64, 55: 16}


@only_on_linux
def test_the_mend_reaches_the_binding_and_the_tools(tmp_path):
    assert str(toolchain.AMX_RECIPE) in toolchain.build_environment("cpu", [], tmp_path)["CMAKE_ARGS"]
    if not (worker := os.environ.get("EDGE_SMCSD_TEST_WORKER")):
        pytest.skip("set EDGE_SMCSD_TEST_WORKER to the ggml-rpc-server that .ci/run builds")
    commands = json.loads((Path(worker).parents[1] / "compile_commands.json").read_text())
    (command,) = (one["command"] for one in commands if one["file"].endswith("amx/mmq.cpp"))
    assert re.search(r"-include \S+/amx\.h", command) or "clang" in command


def test_another_compiler_gets_another_build(monkeypatch):
    key = toolchain.build_key([])
    monkeypatch.setenv("CXX", "another")
    assert toolchain.build_key([]) != key


def test_windows_is_built_for_with_zig_unless_nvcc_needs_msvc(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "IS_WINDOWS", True)
    monkeypatch.setattr(host, "memory", lambda: 8 * GB)
    monkeypatch.setenv("CUDACXX", "nvcc")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    for name in ("bin/glslc.exe", "include/vulkan/vulkan.h", "include/spirv/unified1/spirv.hpp"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    flags = {backend: toolchain.cmake_flags(backend) for backend in ("cpu", "vulkan", "cuda")}
    assert list(map(toolchain.uses_zig, flags.values())) == [True, True, False]
    assert "-DGGML_VULKAN=ON" in toolchain.build_environment("vulkan", flags["vulkan"], tmp_path)["CMAKE_ARGS"]


@pytest.mark.parametrize(
    ("given", "extras", "passed"),
    [
        ((), "", ("chat",)),
        (("-m", "a b"), "", ("chat", "-m", "a b")),
        (("--help",), "", ("--help",)),
        (("bench", "--json"), "evaluate", ("bench", "--json")),
    ],
)
def test_the_launcher_chats_unless_a_command_is_named(monkeypatch, given, extras, passed):
    calls = []
    monkeypatch.setattr(launch, "install", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(host, "hand_over", lambda program, *arguments: calls.append((program.stem, *arguments)))
    launch.run(*given)
    assert calls == [(extras, *passed), ("edge-smcsd", *passed)]


def test_a_program_that_is_handed_over_to_gets_its_arguments_and_gives_its_status():
    program = "import sys; print(sys.argv[1:]); sys.exit(7)"
    code = f"import host, sys; host.hand_over(sys.executable, '-c', {program!r}, 'a b', chr(34))"
    done = subprocess.run([sys.executable, "-c", code], cwd=toolchain.SETUP, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, str(["a b", '"']) + "\n")


def test_the_scripts_and_the_product_share_a_cache_folder(monkeypatch):
    monkeypatch.delenv("EDGE_SMCSD_HOME")
    assert host.cache_folder() == files.cache_folder()
