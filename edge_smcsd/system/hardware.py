"""What the system says of the CPU. Features go by Linux's names everywhere."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil

# Those that are asked about, where the system lists none. Without punctuation, LLVM's names are the same.
_X86_FEATURES = """
    sse2 avx avx2 f16c fma bmi2 avx_vnni avx512f avx512bw avx512vl avx512vbmi avx512_vnni avx512_bf16
    amx_tile amx_bf16 amx_int8
"""


def read_system_file(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace").strip()
    except OSError:
        return ""


def _by_the_cpu() -> dict[str, bool]:
    """Whether an x86 CPU has each feature, and the system lets it be used. The names have no punctuation."""
    from llvmlite.binding import get_host_cpu_features

    return {re.sub(r"\W", "", name): present for name, present in get_host_cpu_features().items()}


def _x86_features() -> frozenset[str]:
    present = _by_the_cpu()
    return frozenset(name for name in _X86_FEATURES.split() if present.get(name.replace("_", "")))


def architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


if sys.platform == "win32":
    from .registry import setting

    IS_A_MAC = False
    _PROCESSOR = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"

    def cpu_name() -> str:
        return f"{setting(_PROCESSOR, 'ProcessorNameString')} ({setting(_PROCESSOR, 'Identifier')})"

    def cpu_features() -> frozenset[str]:
        return _x86_features() if architecture() == "x86_64" else frozenset()

    def allowed_cpus() -> set[int]:
        return set(psutil.Process().cpu_affinity())

    def physical_cores(root: Path) -> int:
        """The share of them that affinity allows."""
        logical = psutil.cpu_count() or 1
        return len(allowed_cpus()) * (psutil.cpu_count(logical=False) or logical) // logical

elif sys.platform == "darwin":
    IS_A_MAC = True

    def _sysctl(name: str) -> str:
        return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()

    def cpu_name() -> str:
        return _sysctl("machdep.cpu.brand_string") or platform.machine()

    def cpu_features() -> frozenset[str]:
        """An Intel Mac lists none: the binding is built without AVX there, whatever the CPU has."""
        keys = {"asimddp": "FEAT_DotProd", "i8mm": "FEAT_I8MM"}
        return frozenset(name for name, key in keys.items() if _sysctl(f"hw.optional.arm.{key}") == "1")

    def allowed_cpus() -> set[int]:
        return set(range(psutil.cpu_count() or 1))

    def physical_cores(root: Path) -> int:
        """The performance cores."""
        return int(_sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1)

else:
    IS_A_MAC = False

    def _cpuinfo(key: str) -> str:
        found = re.search(rf"^(?:{key})\s*:(.*)", read_system_file(Path("/proc/cpuinfo")), re.M)
        return found[1].strip() if found else ""

    def cpu_name() -> str:
        if name := _cpuinfo("model name"):
            # Virtual machines give every generation the same name.
            return f"{name} (family {_cpuinfo('cpu family')}, model {_cpuinfo('model')})"
        return platform.machine()

    def cpu_features() -> frozenset[str]:
        """Under an emulator Linux lists the host's, so an x86 CPU is asked too."""
        listed = _cpuinfo("flags|Features").split()
        present = _by_the_cpu() if "sse2" in listed else {}
        return frozenset(name for name in listed if present.get(name.replace("_", ""), True))

    def allowed_cpus() -> set[int]:
        return os.sched_getaffinity(0)

    def physical_cores(root: Path) -> int:
        """Those that affinity allows."""
        cores = set()
        for cpu in allowed_cpus():
            siblings = read_system_file(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            cores.add(siblings or cpu)
        return len(cores)
