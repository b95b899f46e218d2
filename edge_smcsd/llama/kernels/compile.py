"""Compile the kernels for one instruction set."""

import hashlib
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...files import cache_folder, replacing
from ...system import compiler as compilers
from ...system import libraries

SOURCES = Path(__file__).parent
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512vl")
# Best first, each with the CPU features that it needs, as Linux spells them.
INSTRUCTION_SETS = {
    "amx": (*_AVX512, "avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16"),
    "avx512-vnni": (*_AVX512, "avx512_vnni"),
    "avx-vnni": (*_AVX2, "avx_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon-i8mm": ("asimddp", "i8mm"),
    "neon": ("asimddp",),
}
_ARM_TARGETS = {"neon-i8mm": "-march=armv8.2-a+dotprod+i8mm", "neon": "-march=armv8.2-a+dotprod"}


class Unavailable(Exception):
    """Why llama.cpp's own kernels run instead."""


class Failed(Unavailable):
    """That reason is a fault, which `doctor` must report."""


def supported_sets(features: frozenset[str]) -> list[str]:
    return [name for name, needs in INSTRUCTION_SETS.items() if features.issuperset(needs)]


def sets_of(architecture: str) -> list[str]:
    """Those that a compiler for x86_64 or for aarch64 can build."""
    names = {"x86_64": INSTRUCTION_SETS.keys() - _ARM_TARGETS, "aarch64": {*_ARM_TARGETS}}
    return [name for name in INSTRUCTION_SETS if name in names.get(architecture, ())]


def source_digest() -> str:
    files = sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def file_name(instruction_set: str, suffix: str = libraries.SUFFIX) -> str:
    return f"{instruction_set}-{source_digest()[:16]}{suffix}"


def _library(instruction_set: str) -> Path:
    """A wheel's own, or else the place for one that we compile."""
    shipped = SOURCES / "built" / file_name(instruction_set)
    return shipped if shipped.exists() else cache_folder() / "kernels" / shipped.name


def compiled(instruction_set: str) -> Path:
    library = _library(instruction_set)
    if not library.exists():
        compile_kernels(instruction_set, library)
    return library


def best_available(instruction_sets: Sequence[str]) -> str:
    """A compiler may be older than the CPU. If none is available, compiling the first will say why."""
    available = (name for name in instruction_sets if _library(name).exists() or compiler_knows(name))
    return next(available, instruction_sets[0])


def options_for(instruction_set: str) -> list[str]:
    features = [
        "-m" + feature.replace("amx_", "amx-").replace("_", "") for feature in INSTRUCTION_SETS[instruction_set]
    ]
    targets = [_ARM_TARGETS[instruction_set]] if instruction_set in _ARM_TARGETS else features
    # No contraction: a row's rounding must not depend on how the compiler treats each row count.
    return ["-std=c++17", "-O2", "-ffp-contract=off", "-pthread", *targets]


def compiler_knows(instruction_set: str) -> bool:
    compiler = compilers.find()
    if compiler is None:
        return False
    command = [*compiler, *options_for(instruction_set), "-E", "-x", "c++", "-"]
    return subprocess.run(command, input=b"", capture_output=True).returncode == 0


def _run(compiler: list[str], *arguments: str | Path) -> None:
    command = [*compiler, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [f"status {done.returncode}"]
        raise Failed(f"{compiler[0]} could not compile them ({errors[0]})")


def compile_kernels(
    instruction_set: str, library: Path, extra_flags: Sequence[str] = (), compiler: list[str] | None = None
) -> None:
    compiler = compiler or compilers.find()
    if compiler is None:
        raise Unavailable("no C++ compiler was found")
    logging.getLogger("edge_smcsd").info("Compiling the CPU kernels for this machine (once).")
    options = [*options_for(instruction_set), "-fPIC", "-fvisibility=hidden", *extra_flags]
    # A linker for Windows leaves other files beside the library.
    with replacing(library) as unfinished, tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "plugin.o")
        linked = Path(folder, library.name)
        _run(compiler, *options, "-c", SOURCES / "plugin.cpp", "-o", code)
        # Without the CPU's features, for which zig would first spend minutes on a C++ library of their own.
        _run(compiler, "-O2", "-pthread", "-shared", *extra_flags, code, "-o", linked)
        shutil.copy(linked, unfinished)
