"""What scripts/build-wheels runs. The wheels suit any Linux whose glibc is as new as this machine's."""

import platform
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from environment import PIP, PYTHON, VENV, compiled_wheel, install
from steps import run, say
from toolchain import ROOT, build_environment, cmake_flags

PORTABLE = [
    "-DGGML_NATIVE=OFF",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_CPU_ALL_VARIANTS=ON",
    "-DCMAKE_INSTALL_BINDIR=llama_cpp/lib",  # where the variants go
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
]
COMPILE_KERNELS = """
import pathlib, sys
from edge_smcsd.llama.kernels.compile import compile_kernels, file_name, sets_of
for name in sets_of(sys.argv[1]):
    compile_kernels(name, pathlib.Path(sys.argv[2], "edge_smcsd/llama/kernels/built", file_name(name)))
"""


def binding(work: Path) -> Path:
    warn = partial(say, "compiling llama.cpp for every CPU variant; this takes a quarter of an hour on two cores, once")
    raw = compiled_wheel("cpu", [*cmake_flags("cpu"), *PORTABLE], warn)
    # This adds OpenMP's library, which a machine without a compiler may lack, and finds the platform's tag.
    repair = [*PYTHON, "-m", "auditwheel", "repair", "--wheel-dir", work / "binding", raw]
    run("make the binding portable", *repair, env=build_environment("cpu", [], VENV / "bin"))
    return next(work.glob("binding/*.whl"))


def ours(work: Path, tag: str) -> Path:
    project = work / "project"
    shutil.copytree(ROOT / "edge_smcsd", project / "edge_smcsd", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "models.txt"):
        shutil.copy(ROOT / name, project)
    say("compiling our kernels")
    run("compile our kernels", *PYTHON, "-c", COMPILE_KERNELS, platform.machine(), project)
    run("build our wheel", *PIP, "wheel", "--no-deps", "--wheel-dir", work / "ours", project)
    run("tag our wheel", *PYTHON, "-m", "wheel", "tags", "--remove", "--platform-tag", tag, *work.glob("ours/*.whl"))
    return next(work.glob("ours/*.whl"))


def main(folder: Path) -> None:
    if sys.platform != "linux":
        sys.exit("edge-smcsd: portable wheels are built on Linux only")
    install()
    run("install the packaging tools", *PIP, "install", "auditwheel", "patchelf", "wheel")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        first = binding(Path(work))
        for wheel in (first, ours(Path(work), first.stem.split("-")[-1])):
            print(wheel.replace(folder / wheel.name))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
