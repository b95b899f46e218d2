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

from steps import say

SETUP = Path(__file__).resolve().parent
ROOT = SETUP.parents[1]
RECIPE = SETUP / "binding.cmake"
ACCOUNTING = SETUP / "accounting.cpp"
AMX_RECIPE = SETUP / "amx.cmake"
AMX_HEADER = SETUP / "amx.h"
TEGRA = Path("/etc/nv_tegra_release")
JETSON_ARCHITECTURES = {"tegra194": "72", "tegra234": "87", "tegra264": "110"}
USUAL_ARCHITECTURES = "75;86;89"  # the driver compiles for newer cards from these
# The name under which each backend registers in ggml.
REGISTRY_NAMES = {"cpu": "CPU", "cuda": "CUDA", "jetson": "CUDA", "metal": "MTL", "vulkan": "Vulkan"}
VULKAN_VENDORS = ("0x1002", "0x8086")  # AMD and Intel
VULKAN_PACKAGES = "sudo apt install glslc libvulkan-dev spirv-headers mesa-vulkan-drivers"


def pin() -> str:
    return re.findall(r'"(llama-cpp-python==[^"]+)"', (ROOT / "pyproject.toml").read_text())[0]


def has_nvidia_gpu() -> bool:
    """A toolkit without a card is common in containers, so ask the driver."""
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def has_vulkan_gpu(root: Path = Path("/")) -> bool:
    """A software device has no render node, and a container may not see the host's."""
    vendors = (root / "sys/class/drm" / node.name / "device/vendor" for node in root.glob("dev/dri/renderD*"))
    return any(vendor.exists() and vendor.read_text().strip() in VULKAN_VENDORS for vendor in vendors)


def can_build_vulkan() -> bool:
    prefixes = [Path(folder) for folder in (os.environ.get("VULKAN_SDK"), "/usr", "/usr/local") if folder]
    needed = ("bin/glslc", "include/vulkan/vulkan.h", "include/spirv/unified1/spirv.hpp")
    return all(any((prefix / name).exists() for prefix in prefixes) for name in needed)


def detect_backend() -> str:
    if chosen := os.environ.get("EDGE_SMCSD_BACKEND"):
        if chosen not in REGISTRY_NAMES:
            sys.exit(f"edge-smcsd: EDGE_SMCSD_BACKEND must be one of {', '.join(REGISTRY_NAMES)}, not {chosen}")
        return chosen
    if sys.platform == "darwin":
        return "metal"
    if TEGRA.exists():
        return "jetson"
    if has_nvidia_gpu():
        return "cuda"
    return "vulkan" if has_vulkan_gpu() and can_build_vulkan() else "cpu"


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
                "(Jetson: sudo apt install nvidia-jetpack), or set EDGE_SMCSD_BACKEND=cpu."
            )
        toolkit = Path(nvcc).resolve().parents[1]  # unless it is named, another one's libraries may be found
        flags += ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DCUDAToolkit_ROOT={toolkit}"]
    if backend == "cuda" and not has_nvidia_gpu():
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={USUAL_ARCHITECTURES}")  # CMake cannot ask the card
    if backend == "jetson":
        board = Path("/proc/device-tree/compatible")
        chips = board.read_text(errors="replace") if board.exists() else ""
        architecture = next((number for chip, number in JETSON_ARCHITECTURES.items() if chip in chips), "87")
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={architecture}")
    if backend == "vulkan":
        if not can_build_vulkan():
            sys.exit(f"edge-smcsd: a Vulkan build needs its SDK. Set VULKAN_SDK, or: {VULKAN_PACKAGES}")
        flags.append("-DGGML_VULKAN=ON")
    return flags + shlex.split(os.environ.get("CMAKE_ARGS", ""))


def compile_jobs(backend: str, memory: int, cores: int) -> int:
    gibibytes_a_job = 3 if backend in ("cuda", "jetson", "vulkan") else 1.5
    return max(1, min(cores, int(memory / 2**30 / gibibytes_a_job)))


def build_key(flags: list[str]) -> str:
    """Changes whenever a compiled llama.cpp would: a native build is tied to the CPU's features."""
    cpuinfo = Path("/proc/cpuinfo")
    features = re.findall(r"^(?:flags|Features).*", cpuinfo.read_text(), re.M)[:1] if cpuinfo.exists() else []
    recipes = [path.read_bytes() for path in (RECIPE, ACCOUNTING, AMX_RECIPE, AMX_HEADER)]
    compilers = [os.environ.get(name) for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS")]
    inputs = (pin(), flags, recipes, compilers, platform.machine(), features)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def with_mends(flags: list[str]) -> list[str]:
    """What CMake is given. The build's key holds the mends' text and not their path, so that clones share a build."""
    return [f"-DCMAKE_PROJECT_ggml_INCLUDE={AMX_RECIPE}", *flags]


def build_environment(backend: str, flags: list[str], programs: Path) -> dict[str, str]:
    compilers = [os.environ["CXX"].split()[0]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        remedy = "xcode-select --install" if sys.platform == "darwin" else "sudo apt install build-essential"
        sys.exit(f"edge-smcsd: llama.cpp needs a C++ compiler and none was found. Install one: {remedy}")
    if backend == "cpu" and "EDGE_SMCSD_BACKEND" not in os.environ and has_vulkan_gpu():
        say(f"building for the CPU. To use this machine's GPU instead: {VULKAN_PACKAGES}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        memory = min(memory, int(limit.read_text()))
    jobs = compile_jobs(backend, memory, os.cpu_count() or 1)
    path = os.pathsep.join([os.environ.get("PATH", ""), str(programs)])
    arguments = shlex.join(with_mends(flags))
    return {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs), **os.environ, "CMAKE_ARGS": arguments, "PATH": path}
