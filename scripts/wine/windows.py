"""A Windows under Wine, with a Python and a clone of ours, but no compiler."""

import os
import shutil
import subprocess
import zipfile
from functools import cache
from pathlib import Path

from host import ROOT

from edge_smcsd.system import compiler

WORK = ROOT / "build" / "wine"
PREFIX = WORK / "prefix"
DRIVE = PREFIX / "drive_c"
FOLDER = DRIVE / "José Núñez 模型"  # so that every path has spaces, accents, and letters past the code page
CLONE = FOLDER / "edge-smcsd"
PYTHON = CLONE / ".venv/Scripts/python.exe"
PROGRAM = PYTHON.with_name("edge-smcsd.exe")
# Rust's libraries take random numbers from a DLL that Wine 8 lacks.
RANDOM_NUMBERS = """
extern "C" unsigned char SystemFunction036(void *, unsigned long);
extern "C" __declspec(dllexport) int ProcessPrng(void * to, unsigned long long size) {
    return SystemFunction036(to, size);
}
"""


def named(path: Path) -> str:
    """As Windows calls it."""
    whole = f"C:/{path.relative_to(DRIVE)}" if path.is_relative_to(DRIVE) else f"Z:{path}"
    return whole.replace("/", "\\")


def environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("EDGE_SMCSD_", "PYTHON"))}
    return inherited | {
        "WINEPREFIX": str(PREFIX),
        "WINEDEBUG": "-all",
        # No .NET, browser or debugger is started, and numpy needs Microsoft's own C runtime.
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;winedbg.exe=;ucrtbase=n,b",
        "HF_HUB_ETAG_TIMEOUT": "3600",  # a much longer one, which Linux takes, is too long for Windows' sockets
        "LC_ALL": "C.UTF-8",
        "CXX": "none",  # zig does not run there: Wine lacks the locks that it takes on files
        "PYTHON": named(DRIVE / "Python/python.exe"),
        "EDGE_SMCSD_HOME": named(FOLDER / "home"),
        "EDGE_SMCSD_WHEELS": named(WORK / "wheels"),
    }


def run(*command: str | Path, text: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
    """In the clone. Python under Wine takes pipes for its streams, but no files."""
    words = ["wine", *(named(word) if isinstance(word, Path) else word for word in command)]
    env = environment() | variables
    return subprocess.run(
        words, input=text, capture_output=True, encoding="utf-8", errors="replace", cwd=CLONE, env=env
    )


def _from_conda(folder: Path, *arguments: str, **variables: str) -> None:
    if not folder.exists():
        command = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *arguments]
        subprocess.run(command, env=os.environ | variables, check=True)


def _build_wheels() -> None:
    sdk = Path(os.environ.get("VULKAN_SDK") or WORK / "sdk")
    _from_conda(sdk, "shaderc=2023.7", "spirv-headers", "libvulkan-headers")
    shutil.rmtree(WORK / "wheels", ignore_errors=True)
    command = [ROOT / "scripts/build-wheels", "--windows", WORK / "wheels"]
    subprocess.run(command, env=os.environ | {"VULKAN_SDK": str(sdk)}, check=True)


def _make_prefix() -> None:
    if not DRIVE.exists():
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=environment(), check=True)
    _from_conda(DRIVE / "Python", "--platform", "win-64", "python=3.11", CONDA_OVERRIDE_WIN="10")
    library = DRIVE / "windows/system32/bcryptprimitives.dll"
    if not library.exists():
        (source := WORK / "random.cpp").write_text(RANDOM_NUMBERS)
        subprocess.run([*compiler.for_windows(), "-O2", "-shared", source, "-ladvapi32", "-o", library], check=True)


def _copy_clone() -> None:
    """The tests import the clone's package, so it gets the wheel's kernels."""
    for old in CLONE.glob("*/"):
        if old.is_dir() and not old.name.startswith("."):
            shutil.rmtree(old)
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (CLONE / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, CLONE / name)
    with zipfile.ZipFile(next(WORK.glob("wheels/edge_smcsd-*.whl"))) as wheel:
        wheel.extractall(CLONE, [name for name in wheel.namelist() if name.endswith(".dll")])


@cache
def prepare() -> None:
    _build_wheels()
    _make_prefix()
    _copy_clone()
    done = run("cmd", "/c", r"scripts\test", "--version")
    if done.returncode:
        raise SystemExit(f"scripts\\test could not install the wheels:\n{done.stdout}{done.stderr}")
