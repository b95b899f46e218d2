"""Compile the kernels for one instruction set."""

import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ...files import replacing
from .. import runtime

SOURCES = Path(__file__).parent
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512vl")
# Best first, each with the CPU features that it needs, as Linux spells them.
INSTRUCTION_SETS = {
    "avx512-vnni": (*_AVX512, "avx512_vnni"),
    "avx-vnni": (*_AVX2, "avx_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
}


class Unavailable(Exception):
    """Why llama.cpp's own kernels run instead."""


def supported_sets(features: frozenset[str]) -> list[str]:
    return [name for name, needs in INSTRUCTION_SETS.items() if features.issuperset(needs)]


def source_digest() -> str:
    files = sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def compile_kernels(instruction_set: str, library: Path, extra_flags: Sequence[str] = ()) -> None:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        raise Unavailable("no C++ compiler was found")
    targets = ["-m" + feature.replace("_", "") for feature in INSTRUCTION_SETS[instruction_set]]
    # No contraction: a row's rounding must not depend on how the compiler treats each row count.
    options = ["-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-fvisibility=hidden", *extra_flags]
    linking = [f"-L{runtime.LIBRARY_FOLDER}", "-lggml-cpu", "-lggml-base"]
    with replacing(library) as unfinished:
        command = [*compiler, *options, *targets, str(SOURCES / "plugin.cpp"), *linking, "-o", str(unfinished)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [f"status {done.returncode}"]
            raise Unavailable(f"{compiler[0]} could not compile them ({errors[0]})")
