"""The usual ways in which a device is set up to be slow, each with the command that mends it."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ... import machine
from ...system import gpus, hardware, shell
from .. import build, runtime

VECTOR_FEATURES = ("AVX2", "AVX512", "AVX512_VNNI", "AVX_VNNI", "DOTPROD", "MATMUL_INT8")  # those that buy speed
_ROOMIEST_MODES = ("MAXN_SUPER", "MAXN")
_CMAKE_OPTIONS: dict[str | None, tuple[str, ...]] = {
    "cuda": ("-DGGML_CUDA=ON",),
    "jetson": ("-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"),
    "metal": ("-DGGML_METAL=ON",),
    "vulkan": ("-DGGML_VULKAN=ON",),
    None: (),
}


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
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _gpu_hardware() -> str | None:
    if Path("/etc/nv_tegra_release").exists():
        return "jetson"
    if hardware.IS_A_MAC:
        return "metal"
    if "GPU" in _output("nvidia-smi", "-L"):
        return "cuda"
    if gpus.has_vulkan_gpu():
        return "vulkan"
    return None


def gather() -> Facts:
    return Facts(
        backends=runtime.backends(),
        build=runtime.system_info(),
        cpu_features=machine.cpu_features(),
        gpu_hardware=_gpu_hardware(),
        sees_gpu=bool(runtime.gpus()),
        power_mode=_output("nvpmodel", "-q"),
        power_modes=hardware.read_system_file(Path("/etc/nvpmodel.conf")),
    )


def vector_features(facts: Facts) -> list[str]:
    """This CPU's, by llama.cpp's names."""
    return [name for name in VECTOR_FEATURES if build.FEATURES[name] in facts.cpu_features]


def _unused_gpu(facts: Facts) -> Problem | None:
    if facts.gpu_hardware is None or facts.sees_gpu:
        return None
    if "CUDA" in facts.backends:
        text = "llama.cpp has CUDA but sees no GPU: it is hidden, or the driver is too old."
        return Problem(text, shell.CUDA_CHECK)
    if "Vulkan" in facts.backends:
        text = "llama.cpp has Vulkan but sees no GPU: its driver is missing, or you may not use the device."
        return Problem(text, shell.VULKAN_DRIVER)
    command = build.rebuild_command(*_CMAKE_OPTIONS[facts.gpu_hardware])
    if facts.gpu_hardware == "vulkan":
        command = f"{shell.VULKAN_SDK}\n  {command}"
    return Problem("This machine has a GPU, but llama.cpp was built for the CPU only.", command)


def _unused_features(facts: Facts) -> Problem | None:
    used = build.features_in(facts.build)
    if "AVX512_VNNI" in used:
        used.append("AVX_VNNI")  # the narrower form would add nothing
    unused = [name for name in vector_features(facts) if name not in used]
    if not unused:
        return None
    command = build.rebuild_command(*_CMAKE_OPTIONS[facts.gpu_hardware], "-DGGML_NATIVE=ON")
    return Problem(f"llama.cpp was built without this CPU's {', '.join(unused)}.", command)


def _watts(mode: str) -> int:
    found = re.search(r"(\d+)W", mode)
    return int(found[1]) if found else 0


def _low_power(facts: Facts) -> Problem | None:
    declared = re.findall(r"^<\s*POWER_MODEL ID=(\d+) NAME=(\S+)", facts.power_modes, re.M)
    numbers = {name: number for number, name in declared}
    current = re.search(r"Power Mode:\s*(\S+)", facts.power_mode)
    if not current or not numbers:
        return None
    best = next((name for name in _ROOMIEST_MODES if name in numbers), max(numbers, key=_watts))
    if current[1] == best:
        return None
    command = f"sudo nvpmodel -m {numbers[best]} && sudo jetson_clocks"
    return Problem(f"This Jetson is in power mode {current[1]}, not {best}.", command)


def traps(facts: Facts) -> list[Problem]:
    return list(filter(None, [_unused_gpu(facts), _unused_features(facts), _low_power(facts)]))
