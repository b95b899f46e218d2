"""The CPU and memory that this process may really use."""

import functools
import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from .system import hardware
from .system.hardware import read_system_file

SHORTEST_WATCH = 0.2  # seconds. The system counts in ticks of 10 ms, which would swamp a shorter span
# Not every system has them all. `steal` is the time that a virtual machine's host gave to others.
_BUSY_TIMES = ("user", "nice", "system", "steal")


@functools.cache
def cpu_name() -> str:
    return hardware.cpu_name()


@functools.cache
def cpu_features() -> frozenset[str]:
    """By Linux's names."""
    return hardware.cpu_features()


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


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that affinity and the cgroup quota allow."""
    cores = hardware.physical_cores(root)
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
    cpus = hardware.allowed_cpus()
    physical = psutil.cpu_count(logical=False) or logical
    spare_cores = max(0.0, len(cpus) * physical / logical - threads)

    def foreign_seconds() -> float:
        ours = (times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
        return sum(getattr(times, kind, 0) for times in ours for kind in _BUSY_TIMES) - time.process_time()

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
