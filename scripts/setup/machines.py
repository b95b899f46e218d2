"""What scripts/test-machines runs. Each trial keeps its builds in build/machines, so a second run is quick."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from environment import VENV, install
from host import ROOT
from steps import run
from trying import expect, try_named

WORK = ROOT / "build" / "machines"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0"
QUESTION = ["--ctx", "256", "--temperature", "0", "--max-tokens", "10", "--no-save", "What is the capital of France?"]
KERNEL_TESTS = ["-q", "--tb=line", "-n", "2", "-k", "not neon", "tests/llama/kernels"]


@dataclass(frozen=True)
class Toolchain:
    c: str
    cxx: str
    packages: tuple[str, ...] = ()  # from conda-forge, with a Python. Without any, the system's programs run


_CONDA_GCC = ("x86_64-conda-linux-gnu-gcc", "x86_64-conda-linux-gnu-g++")
TOOLCHAINS = {
    "gcc-9": Toolchain(*_CONDA_GCC, packages=("gxx_linux-64=9", "python=3.10")),
    "gcc-16": Toolchain(*_CONDA_GCC, packages=("gxx_linux-64=16", "python=3.15")),
    "clang-23": Toolchain("clang", "clang++", packages=("clangxx=23", "llvm-openmp", "python=3.13")),
    "debian-gcc-11": Toolchain("gcc-11", "g++-11"),
    "debian-clang": Toolchain("clang", "clang++"),
}


@dataclass(frozen=True)
class OldCpu:
    qemu_name: str
    instruction_set: str = ""  # of our kernels, if it can run them


OLD_CPUS = {
    "nehalem": OldCpu("Nehalem"),
    # Without the features that qemu lacks, of which it would warn in every thread.
    "sandy-bridge": OldCpu("SandyBridge,-x2apic,-tsc-deadline"),
    "haswell": OldCpu("Haswell-noTSX,-x2apic,-tsc-deadline,-pcid,-invpcid", "avx2"),
}


def answers(command: list[str | Path], env: dict[str, str], kernels: str, *options: str) -> None:
    """A real reply, on the kernels that this machine should get, with nothing for doctor to report."""
    reply = run("get a reply", *command, "run", "-m", MODEL, *options, *QUESTION, env=env)
    expect("Paris" in reply, f"the reply is wrong:\n{reply}")
    report = subprocess.run([*command, "doctor"], env=env, capture_output=True, text=True)
    expect(report.returncode == 0, f"doctor found a failure:\n{report.stdout}{report.stderr}")
    expect(re.search(rf"^Kernels +{kernels}", report.stdout, re.M), f"the kernels are not {kernels}:\n{report.stdout}")


def with_toolchain(name: str) -> None:
    toolchain = TOOLCHAINS[name]
    folder = WORK / name
    env = os.environ | {"EDGE_SMCSD_VENV": str(folder / "venv"), "EDGE_SMCSD_HOME": str(folder / "home")}
    programs = None
    if toolchain.packages:
        prefix = folder / "conda"
        programs = prefix / "bin"
        if not programs.exists():
            run(
                f"install {name}", "micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *toolchain.packages
            )
        env["PYTHON"] = str(programs / "python")
    for variable, program in (("CC", toolchain.c), ("CXX", toolchain.cxx)):
        env[variable] = shutil.which(program, path=programs) or sys.exit(f"{program} is not installed")
    answers([ROOT / "scripts" / "run"], env, "few-row", "--draft", MODEL)
    run("pass the kernels' tests", ROOT / "scripts" / "test", *KERNEL_TESTS, env=env)


def emulated(venv: Path, cpu: OldCpu) -> list[str | Path]:
    """edge-smcsd under qemu. Python takes the launcher for itself, so its child processes are emulated too."""
    launcher = venv.resolve() / "bin" / f"python-as-{cpu.qemu_name.partition(',')[0]}"
    command = ["qemu-x86_64", "-cpu", cpu.qemu_name, "-0", str(launcher), str(launcher.with_name("python"))]
    # That variable would hold NumPy to the real CPU's instructions.
    launcher.write_text(f'#!/bin/sh\nunset OPENBLAS_CORETYPE\nexec {shlex.join(command)} "$@"\n')
    launcher.chmod(0o755)
    return [launcher, "-I", "-m", "edge_smcsd"]


@cache
def portable_wheels() -> Path:
    folder = WORK / "wheels"
    shutil.rmtree(folder, ignore_errors=True)
    run("build the portable wheels", ROOT / "scripts" / "build-wheels", folder)
    return folder


def as_old_cpu(name: str) -> None:
    cpu = OLD_CPUS[name]
    folder = WORK / name
    env = os.environ | {
        "EDGE_SMCSD_VENV": str(folder / "venv"),
        "EDGE_SMCSD_HOME": str(folder / "home"),
        "EDGE_SMCSD_WHEELS": str(portable_wheels()),
        "CXX": "none",
        "EDGE_SMCSD_ISA": cpu.instruction_set,  # forced, since emulated times say nothing about which kernels gain
    }
    run("install the wheels and pull a model", ROOT / "scripts" / "run", "pull", MODEL, env=env)
    kernels = f"few-row {cpu.instruction_set}" if cpu.instruction_set else "llama.cpp's"
    answers(emulated(folder / "venv", cpu), env, kernels, "--draft", "none", "--threads", "1")


def moved_build() -> None:
    """This clone's own build, once it has run here, wakes up on CPUs without AVX2."""
    install()
    env = os.environ | {"EDGE_SMCSD_HOME": str(WORK / "moved")}
    run("list the models", VENV / "bin" / "edge-smcsd", "list", env=env)
    for cpu in (OLD_CPUS["nehalem"], OLD_CPUS["sandy-bridge"]):
        done = subprocess.run([*emulated(VENV, cpu), "run", "Hi"], env=env, capture_output=True, text=True)
        told = done.returncode == 1 and "built for another CPU" in done.stderr
        expect(told, f"as {cpu.qemu_name} it ended with status {done.returncode}:\n{done.stderr}")


TRIALS: dict[str, Callable[[], None]] = {
    **{name: partial(with_toolchain, name) for name in TOOLCHAINS},
    **{name: partial(as_old_cpu, name) for name in OLD_CPUS},
    "moved": moved_build,
}


if __name__ == "__main__":
    try_named("scripts/test-machines", TRIALS)
