"""The CPU and memory that this process may really use."""

import ctypes
import functools
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

SHORTEST_WATCH = 0.2  # seconds. The system counts in ticks of 10 ms, which would swamp a shorter span


def read_system_file(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def _cpuinfo(key: str) -> str:
    found = re.search(rf"^(?:{key})\s*:(.*)", read_system_file(Path("/proc/cpuinfo")), re.M)
    return found[1].strip() if found else ""


@functools.cache
def cpu_name() -> str:
    if name := _cpuinfo("model name"):
        # Virtual machines give every generation the same name.
        return f"{name} (family {_cpuinfo('cpu family')}, model {_cpuinfo('model')})"
    return _sysctl("machdep.cpu.brand_string") or platform.machine()


def _denied_features() -> set[str]:
    """Those that an x86 CPU itself says it lacks, without punctuation. Under an emulator, Linux lists the host's."""
    from llvmlite.binding import get_host_cpu_features

    return {re.sub(r"\W", "", name) for name, present in get_host_cpu_features().items() if not present}


@functools.cache
def cpu_features() -> frozenset[str]:
    """By Linux's names."""
    on_a_mac = {"asimddp": "FEAT_DotProd", "i8mm": "FEAT_I8MM"}
    found = [name for name, key in on_a_mac.items() if _sysctl(f"hw.optional.arm.{key}") == "1"]
    listed = [*found, *_cpuinfo("flags|Features").split()]
    denied = _denied_features() if "sse2" in listed else set()
    return frozenset(name for name in listed if name.replace("_", "") not in denied)


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup and its ancestors, in both layouts: any of them may hold the tightest limit."""
    base = root / "sys/fs/cgroup"
    folders = [base, base / controller]
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            hierarchy = base
        elif controller in controllers.split(","):
            hierarchy = base / controller
        else:
            continue
        own = Path(name.lstrip("/"))
        folders += [hierarchy / step for step in (own, *own.parents)]
    return folders


def _physical_cores(root: Path) -> int:
    """Those that affinity allows; on a Mac, the performance cores."""
    if not hasattr(os, "sched_getaffinity"):
        return int(_sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1)
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = read_system_file(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings or cpu)
    return len(cores)


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that affinity and the cgroup quota allow."""
    cores = _physical_cores(root)
    for folder in _cgroups(root, "cpu"):
        # Either layout then reads "QUOTA PERIOD".
        words = " ".join(read_system_file(folder / f"cpu.{name}") for name in ("max", "cfs_quota_us", "cfs_period_us"))
        if limit := re.match(r"\s*(\d+) (\d+)", words):
            quota, period = map(int, limit.groups())
            cores = min(cores, quota // period)
    return max(1, cores)


def watch_contention(threads: int) -> Callable[[], float]:
    """Gives a function for how many of the cores that `threads` need have gone to other programs since this call."""
    logical = psutil.cpu_count() or 1
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(logical))
    physical = psutil.cpu_count(logical=False) or logical
    spare_cores = max(0.0, len(cpus) * physical / logical - threads)

    def foreign_seconds() -> float:
        ours = (times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
        # `steal` is the time that a virtual machine's host gave to others.
        return sum(t.user + t.nice + t.system + getattr(t, "steal", 0) for t in ours) - time.process_time()

    started = time.perf_counter()
    before = foreign_seconds()

    def contention() -> float:
        span = max(SHORTEST_WATCH, time.perf_counter() - started)
        return (foreign_seconds() - before) / span - spare_cores

    return contention


def available_memory(root: Path = Path("/")) -> int:
    available = psutil.virtual_memory().available
    for folder in _cgroups(root, "memory"):
        limit = read_system_file(folder / "memory.max") or read_system_file(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # The group's file cache gives way when asked, so only its anonymous pages count as used.
            anonymous = re.search(r"^(?:anon|total_rss) (\d+)", read_system_file(folder / "memory.stat"), re.M)
            used = int(anonymous[1]) if anonymous else 0
            available = min(available, int(limit) - used)
    return max(0, available)


def return_free_memory() -> None:
    """glibc keeps what is freed for the thread that had it, and the next load may run on another."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
