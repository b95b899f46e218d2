"""What differs between the systems on which these scripts run. Standard library only."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

if sys.version_info < (3, 10):  # noqa: UP036 (these scripts run on whatever Python is found)
    sys.exit("edge-smcsd: Python 3.10 or later is needed; name one in the variable PYTHON")

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # the product knows some of it, and is not installed yet

from edge_smcsd.system import compiler, gpus, shell  # noqa: E402

__all__ = ["compiler", "gpus", "shell"]
IS_WINDOWS = sys.platform == "win32"
IS_A_MAC = sys.platform == "darwin"


def program_in(venv: Path, name: str) -> Path:
    return venv / "Scripts" / f"{name}.exe" if IS_WINDOWS else venv / "bin" / name


def cache_folder() -> Path:
    """The product's."""
    if home := os.environ.get("EDGE_SMCSD_HOME"):
        return Path(home).expanduser().resolve()
    if IS_WINDOWS:
        return Path(os.environ["LOCALAPPDATA"], "edge-smcsd", "Cache")
    default = Path.home() / ("Library/Caches" if IS_A_MAC else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or default) / "edge-smcsd"


def memory() -> int:
    """The bytes that a build may use."""
    if IS_WINDOWS:
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, and then the total
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return status[1]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        return min(total, int(limit.read_text()))
    return total


def cpu_kind() -> list[str]:
    """Changes with the CPU's features."""
    if IS_WINDOWS:
        return [platform.processor()]
    cpuinfo = Path("/proc/cpuinfo")
    return re.findall(r"^(?:flags|Features).*", cpuinfo.read_text(), re.M)[:1] if cpuinfo.exists() else []


def require_long_paths() -> None:
    """pip unpacks llama.cpp's source, whose deepest files are past Windows' usual limit of 260 characters."""
    if not IS_WINDOWS:
        return
    from edge_smcsd.system.registry import setting

    key = r"SYSTEM\CurrentControlSet\Control\FileSystem"
    if setting(key, "LongPathsEnabled") != "1":
        sys.exit(
            "edge-smcsd: compiling llama.cpp needs long paths. Name our wheels in EDGE_SMCSD_WHEELS, or run this "
            rf"once as an administrator: reg add HKLM\{key} /v LongPathsEnabled /t REG_DWORD /d 1 /f"
        )


def hand_over(program: Path, *arguments: str) -> NoReturn:
    """It gets the terminal and its signals, and its status is ours."""
    if not IS_WINDOWS:
        os.execv(program, [str(program), *arguments])
    # Windows cannot replace a process. Its console tells every process of Ctrl-C.
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)
    sys.exit(ctypes.c_int32(subprocess.call([program, *arguments])).value)
