"""The usual ways in which a device is set up to be slow, each with the command that mends it."""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ... import machine
from .. import build, runtime

VECTOR_FEATURES = ("AVX2", "AVX512", "AVX512_VNNI", "AVX_VNNI", "DOTPROD", "MATMUL_INT8")  # those that buy speed
VULKAN_VENDORS = {"0x1002", "0x8086"}  # AMD and Intel
_ROOMIEST_MODES = ("MAXN_SUPER", "MAXN")


class Problem(NamedTuple):
    text: str
    command: str  # that mends it


@dataclass(frozen=True)
class Facts:
    backends: list[str]
    build: str  # llama.cpp's list of the features that it was built with
    cpu_features: frozenset[str]
    gpu_hardware: str | None  # "jetson", "cuda", "metal" or "vulkan"
    sees_gpu: bool
    power_mode: str = ""  # what `nvpmodel -q` prints
    power_modes: str = ""  # /etc/nvpmodel.conf


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _render_vendors() -> set[str]:
    nodes = Path("/dev/dri").glob("renderD*")
    return {machine.read_system_file(Path("/sys/class/drm", node.name, "device/vendor")) for node in nodes}


def gather() -> Facts:
    hardware = "metal" if sys.platform == "darwin" else "cuda" if "GPU" in _output("nvidia-smi", "-L") else None
    if Path("/etc/nv_tegra_release").exists():
        hardware = "jetson"
    if not hardware and VULKAN_VENDORS & _render_vendors():
        hardware = "vulkan"
    power = _output("nvpmodel", "-q"), machine.read_system_file(Path("/etc/nvpmodel.conf"))
    return Facts(
        runtime.backends(), runtime.system_info(), machine.cpu_features(), hardware, bool(runtime.gpus()), *power
    )


def vector_features(facts: Facts) -> list[str]:
    """This CPU's, by llama.cpp's names."""
    return [name for name in VECTOR_FEATURES if build.FEATURES[name] in facts.cpu_features]


def traps(facts: Facts) -> Iterator[Problem]:
    cuda = "-DGGML_CUDA=ON"
    gpu_flags = {"cuda": cuda, "jetson": f"{cuda} -DCMAKE_CUDA_ARCHITECTURES=native", "metal": "-DGGML_METAL=ON"}
    flags = (gpu_flags | {"vulkan": "-DGGML_VULKAN=ON"}).get(facts.gpu_hardware or "", "")
    if flags and not facts.sees_gpu:
        if "CUDA" in facts.backends:
            problem = "llama.cpp has CUDA but sees no GPU: it is hidden, or the driver is too old."
            yield Problem(problem, "unset CUDA_VISIBLE_DEVICES; nvidia-smi")
        elif "Vulkan" in facts.backends:
            problem = "llama.cpp has Vulkan but sees no GPU: its driver is missing, or you may not use the device."
            yield Problem(problem, "sudo apt install mesa-vulkan-drivers; sudo usermod -aG render $USER")
        else:
            sdk = "sudo apt install glslc libvulkan-dev spirv-headers && " * (facts.gpu_hardware == "vulkan")
            problem = "This machine has a GPU, but llama.cpp was built for the CPU only."
            yield Problem(problem, sdk + build.rebuild_command(*flags.split()))
    built = build.features_in(facts.build)
    unused = [name for name in vector_features(facts) if name not in built]
    if unused := [name for name in unused if not (name == "AVX_VNNI" and "AVX512_VNNI" in built)]:
        command = build.rebuild_command(*flags.split(), "-DGGML_NATIVE=ON")
        yield Problem(f"llama.cpp was built without this CPU's {', '.join(unused)}.", command)
    modes = {
        name: number for number, name in re.findall(r"^<\s*POWER_MODEL ID=(\d+) NAME=(\S+)", facts.power_modes, re.M)
    }
    current = re.search(r"Power Mode:\s*(\S+)", facts.power_mode)
    by_watts = sorted(modes, key=lambda name: -int((re.findall(r"(\d+)W", name) or [0])[0]))
    best = next((name for name in (*_ROOMIEST_MODES, *by_watts) if name in modes), None)
    if current and best and current[1] != best:
        command = f"sudo nvpmodel -m {modes[best]} && sudo jetson_clocks"
        yield Problem(f"This Jetson is in power mode {current[1]}, not {best}.", command)
