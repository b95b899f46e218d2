"""What scripts/build-wheels runs. Those for Linux suit any whose glibc is as new as this machine's."""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import host
import windows_vulkan
from environment import PIP, PROGRAMS, PYTHON, builds_folder, compiled_wheel, install, installed_zig
from host import ROOT
from steps import run, say
from toolchain import FOR_WINDOWS, build_environment, can_build_vulkan, cmake_flags

PORTABLE = [
    "-DGGML_NATIVE=OFF",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_CPU_ALL_VARIANTS=ON",
    "-DCMAKE_INSTALL_BINDIR=llama_cpp/lib",  # where the variants go
]
COMPILE_KERNELS = """
import pathlib, sys
from edge_smcsd.llama.kernels.compile import compile_kernels, file_name, sets_of
from edge_smcsd.system import compiler, hardware

folder = pathlib.Path(sys.argv[1], "edge_smcsd/llama/kernels/built")
if sys.argv[2] == "win_amd64":
    for name in sets_of("x86_64"):
        compile_kernels(name, folder / file_name(name, ".dll"), compiler=compiler.for_windows())
else:
    for name in sets_of(hardware.architecture()):
        compile_kernels(name, folder / file_name(name))
"""


def _compiled(backend: str, flags: list[str]) -> Path:
    warning = "compiling llama.cpp for every CPU variant; this takes a quarter of an hour or more on two cores, once"
    return compiled_wheel(backend, [*flags, *PORTABLE], partial(say, warning))


def _tagged(wheel: Path, tag: str) -> Path:
    run("tag a wheel", *PYTHON, "-m", "wheel", "tags", "--remove", "--platform-tag", tag, wheel)
    return next(wheel.parent.glob("*.whl"))


def for_linux(folder: Path) -> Path:
    raw = _compiled("cpu", [*cmake_flags("cpu"), "-DCMAKE_INSTALL_RPATH=$ORIGIN"])
    run("install the packaging tools", *PIP, "install", "auditwheel", "patchelf")
    # This adds OpenMP's library, which a machine without a compiler may lack, and finds the platform's tag.
    repair = [*PYTHON, "-m", "auditwheel", "repair", "--wheel-dir", folder, raw]
    run("make the binding portable", *repair, env=build_environment("cpu", [], PROGRAMS))
    return next(folder.glob("*.whl"))


def for_a_mac(folder: Path) -> Path:
    """With Metal, and without an OpenMP that Homebrew may have left here."""
    flags = [*cmake_flags("metal"), "-DGGML_OPENMP=OFF", "-DCMAKE_INSTALL_RPATH=@loader_path"]
    return Path(shutil.copy(_compiled("metal", flags), folder))


def for_windows(folder: Path) -> Path:
    """Vulkan is a module of its own, which a machine without a driver passes over."""
    backend = "vulkan" if can_build_vulkan() else "cpu"
    if backend == "cpu":
        say(f"building without Vulkan. To have it, set VULKAN_SDK, or: {host.shell.VULKAN_SDK}")
    if host.IS_WINDOWS:
        flags = cmake_flags(backend)
    else:
        flags = [*cmake_flags("cpu"), *FOR_WINDOWS]
        if backend == "vulkan":
            flags += windows_vulkan.cross_flags(builds_folder() / "vulkan-for-windows", installed_zig())
    installed_zig()  # for our kernels, even if the binding was built before
    return _tagged(Path(shutil.copy(_compiled(backend, flags), folder)), "win_amd64")


def ours(work: Path, tag: str) -> Path:
    project = work / "project"
    shutil.copytree(ROOT / "edge_smcsd", project / "edge_smcsd", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "models.txt"):
        shutil.copy(ROOT / name, project)
    say("compiling our kernels")
    run("compile our kernels", *PYTHON, "-c", COMPILE_KERNELS, project, tag)
    run("build our wheel", *PIP, "wheel", "--no-deps", "--wheel-dir", work / "ours", project)
    return _tagged(next(work.glob("ours/*.whl")), tag)


def build(folder: Path, windows: bool) -> None:
    binding_in = {"linux": for_linux, "darwin": for_a_mac, "win32": for_windows}["win32" if windows else sys.platform]
    install()
    run("install the packaging tools", *PIP, "install", "wheel")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        binding = binding_in(Path(work))
        for wheel in (binding, ours(Path(work), tag=binding.stem.split("-")[-1])):
            print(wheel.replace(folder / wheel.name))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/build-wheels")
    parser.add_argument("folder", nargs="?", default="dist", type=Path, help="by default, dist")
    parser.add_argument("--windows", action="store_true", help="for 64-bit Windows on x86, and not for this system")
    arguments = parser.parse_args()
    build(arguments.folder.resolve(), arguments.windows)
