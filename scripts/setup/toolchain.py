"""Which backend this machine gets, and how llama.cpp is compiled for it. Standard library only."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import host
from host import ROOT
from steps import say

SETUP = Path(__file__).resolve().parent
RECIPE = SETUP / "binding.cmake"
ACCOUNTING = SETUP / "accounting.cpp"
AMX_RECIPE = SETUP / "amx.cmake"
AMX_HEADER = SETUP / "amx.h"
TEGRA = Path("/etc/nv_tegra_release")
JETSON_ARCHITECTURES = {"tegra194": "72", "tegra234": "87", "tegra264": "110"}
USUAL_ARCHITECTURES = "75;86;89"  # the driver compiles for newer cards from these
# The name under which each backend registers in ggml.
REGISTRY_NAMES = {"cpu": "CPU", "cuda": "CUDA", "jetson": "CUDA", "metal": "MTL", "vulkan": "Vulkan"}
WINDOWS_RECIPE = SETUP / "windows.cmake"
WINDOWS_EXPORTS = SETUP / "unexported.s"
# zig has no OpenMP, so the product keeps the threads itself.
FOR_WINDOWS = [f"-DCMAKE_TOOLCHAIN_FILE={WINDOWS_RECIPE.as_posix()}", "-DGGML_OPENMP=OFF"]


def pin(package: str = "llama-cpp-python") -> str:
    return re.findall(rf'"({package}==[^"]+)"', (ROOT / "pyproject.toml").read_text("utf-8"))[0]


def uses_zig(flags: list[str]) -> bool:
    return FOR_WINDOWS[0] in flags


def has_nvidia_gpu() -> bool:
    """A toolkit without a card is common in containers, so ask the driver."""
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def in_vulkan_sdk(name: str) -> Path | None:
    prefixes = [Path(folder) for folder in (os.environ.get("VULKAN_SDK"), "/usr", "/usr/local") if folder]
    return next((prefix / name for prefix in prefixes if (prefix / name).exists()), None)


def can_build_vulkan() -> bool:
    glslc = "bin/glslc.exe" if host.IS_WINDOWS else "bin/glslc"
    return all(map(in_vulkan_sdk, (glslc, "include/vulkan/vulkan.h", "include/spirv/unified1/spirv.hpp")))


def detect_backend() -> str:
    if chosen := os.environ.get("EDGE_SMCSD_BACKEND"):
        if chosen not in REGISTRY_NAMES:
            sys.exit(f"edge-smcsd: EDGE_SMCSD_BACKEND must be one of {', '.join(REGISTRY_NAMES)}, not {chosen}")
        return chosen
    if host.IS_A_MAC:
        return "metal"
    if TEGRA.exists():
        return "jetson"
    if has_nvidia_gpu():
        return "cuda"
    return "vulkan" if host.gpus.has_vulkan_gpu() and can_build_vulkan() else "cpu"


def find_nvcc() -> str | None:
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    homes += [Path("/usr/local/cuda"), Path("/opt/cuda"), *sorted(Path("/usr/local").glob("cuda-*"), reverse=True)]
    search = os.pathsep.join([os.environ.get("PATH", ""), *(str(home / "bin") for home in homes)])
    return os.environ.get("CUDACXX") or shutil.which("nvcc", path=search)


def cmake_flags(backend: str) -> list[str]:
    flags = ["-DMTMD_VIDEO=OFF", "-DGGML_RPC=ON"]  # with video, libmtmd hands what it cannot read to ffmpeg
    if backend in ("cuda", "jetson"):
        nvcc = find_nvcc()
        if nvcc is None:
            sys.exit(
                "edge-smcsd: this machine has an NVIDIA GPU but no nvcc. Install the CUDA toolkit "
                "(Jetson: sudo apt install nvidia-jetpack), or set EDGE_SMCSD_BACKEND to vulkan or cpu."
            )
        toolkit = Path(nvcc).resolve().parents[1]  # unless it is named, another one's libraries may be found
        flags += ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={Path(nvcc).as_posix()}"]
        flags.append(f"-DCUDAToolkit_ROOT={toolkit.as_posix()}")
    if backend == "cuda" and not has_nvidia_gpu():
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={USUAL_ARCHITECTURES}")  # CMake cannot ask the card
    if backend == "jetson":
        board = Path("/proc/device-tree/compatible")
        chips = board.read_text(errors="replace") if board.exists() else ""
        architecture = next((number for chip, number in JETSON_ARCHITECTURES.items() if chip in chips), "87")
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={architecture}")
    if backend == "vulkan":
        if not can_build_vulkan():
            sys.exit(f"edge-smcsd: a Vulkan build needs its SDK. Set VULKAN_SDK, or: {host.shell.VULKAN_SDK}")
        flags.append("-DGGML_VULKAN=ON")
    if host.IS_WINDOWS and backend != "cuda":  # nvcc works only with MSVC there
        flags += FOR_WINDOWS
    return flags + host.shell.split(os.environ.get("CMAKE_ARGS", ""))


def compile_jobs(backend: str, memory: int, cores: int) -> int:
    gibibytes_a_job = 3 if backend in ("cuda", "jetson", "vulkan") else 1.5
    return max(1, min(cores, int(memory / 2**30 / gibibytes_a_job)))


def build_key(flags: list[str]) -> str:
    """Changes whenever a compiled llama.cpp would: a native build is tied to the CPU's features."""
    recipes = [path.read_bytes() for path in (RECIPE, ACCOUNTING, AMX_RECIPE, AMX_HEADER)]
    if uses_zig(flags):
        recipes += [WINDOWS_RECIPE.read_bytes(), WINDOWS_EXPORTS.read_bytes(), pin("ziglang").encode()]
    compilers = [os.environ.get(name) for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS")]
    inputs = (pin(), flags, recipes, compilers, platform.machine(), host.cpu_kind())
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def with_mends(flags: list[str]) -> list[str]:
    """What CMake is given. The build's key holds the mends' text and not their path, so that clones share a build."""
    return [f"-DCMAKE_PROJECT_ggml_INCLUDE={AMX_RECIPE.as_posix()}", *flags]


def _require_compiler() -> None:
    if host.IS_WINDOWS:
        installer = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
        is_found = installer.exists() or shutil.which("cl")
        remedy = "Visual Studio's Build Tools for C++. CUDA needs it, but EDGE_SMCSD_BACKEND=vulkan or cpu does not"
    else:
        is_found = host.compiler.find()
        remedy = "xcode-select --install" if host.IS_A_MAC else "sudo apt install build-essential"
    if not is_found:
        sys.exit(f"edge-smcsd: llama.cpp needs a C++ compiler and none was found. Install one: {remedy}")


def zig_environment(zig: str) -> dict[str, str]:
    return {
        "EDGE_SMCSD_ZIG": zig,
        "CMAKE_GENERATOR": "Ninja",
        "CMAKE_TOOLCHAIN_FILE": str(WINDOWS_RECIPE),  # also for the program that prepares Vulkan's shaders
        "SKBUILD_INSTALL_STRIP": "false",  # this system's strip may not know a DLL
    }


def build_environment(backend: str, flags: list[str], programs: Path) -> dict[str, str]:
    if not uses_zig(flags):
        _require_compiler()
    if backend == "cpu" and "EDGE_SMCSD_BACKEND" not in os.environ and host.gpus.has_vulkan_gpu():
        say(f"building for the CPU. To use this machine's GPU instead: {host.shell.VULKAN_SDK}")
    jobs = compile_jobs(backend, host.memory(), os.cpu_count() or 1)
    path = os.pathsep.join([os.environ.get("PATH", ""), str(programs)])
    arguments = shlex.join(with_mends(flags))
    return {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs), **os.environ, "CMAKE_ARGS": arguments, "PATH": path}
