"""The installed llama.cpp, seen from outside: which build it is, whether this CPU can run it, and how to redo it."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from .. import files, machine
from ..errors import ModelError
from ..system import endings, libraries, shell
from .child import crash_of, run_module

VERSION = 1  # of the saved lists of features
START_SECONDS = 120
# llama.cpp's name for a CPU feature, and Linux's. AMX is left out, since llama.cpp asks the system before using it.
FEATURES = {
    "AVX": "avx",
    "AVX2": "avx2",
    "F16C": "f16c",
    "FMA": "fma",
    "BMI2": "bmi2",
    "AVX_VNNI": "avx_vnni",
    "AVX512": "avx512f",
    "AVX512_VBMI": "avx512vbmi",
    "AVX512_VNNI": "avx512_vnni",
    "AVX512_BF16": "avx512_bf16",
    "DOTPROD": "asimddp",
    "MATMUL_INT8": "i8mm",
    "SVE": "sve",
}
_BASE_FEATURES = {"sse2", "asimd"}  # a system that lists neither does not list the rest in full
_GPU_OPTIONS = {"cuda": "-DGGML_CUDA=ON", "vulkan": "-DGGML_VULKAN=ON", "hip": "-DGGML_HIP=ON"}
_OPTIONS_WITHOUT = {"CPU_REPACK": "-DGGML_CPU_REPACK=OFF", "CPU_KLEIDIAI": "-DGGML_CPU_KLEIDIAI=OFF"}
_WITHOUT_AMX = "-mno-amx-tile -mno-amx-int8 -mno-amx-bf16"


def _libraries() -> list[Path]:
    """Found as the binding finds them, but without importing it, which runs their code."""
    if folder := os.environ.get("LLAMA_CPP_LIB_PATH"):
        return libraries.all_in(Path(folder))
    binding = find_spec("llama_cpp")
    if binding is None or binding.origin is None:
        return []
    return libraries.all_in(Path(binding.origin).with_name("lib"))


@functools.cache
def fingerprint() -> str:
    """Changes with the build or the CPU. A sound build and a broken one may describe themselves alike."""
    identities = [files.identity(path) for path in _libraries() if path.is_file()]
    return files.digest((identities, machine.cpu_name(), sorted(machine.cpu_features())))


def features_in(system_info: str) -> list[str]:
    return re.findall(r"(\w+) = 1\b", system_info)


def rebuild_command(*options: str, without: Collection[str] = ()) -> str:
    """A shell command that compiles the binding for this machine, for the GPUs that it serves now.

    options: Further ones for CMake.
    without: The names of llama.cpp's special buffers that it should leave out.
    """
    from importlib.metadata import version

    names = " ".join(path.name for path in _libraries())
    gpus = [option for backend, option in _GPU_OPTIONS.items() if f"ggml-{backend}" in names]
    left_out = [_OPTIONS_WITHOUT[name] for name in without if name in _OPTIONS_WITHOUT]
    cmake = list(dict.fromkeys([*gpus, *options, *left_out, "-DGGML_RPC=ON"]))
    # Some GCCs miscompile llama.cpp's AMX kernels, and only scripts/run has the mend that keeps them.
    has_amx = "AMX" in without or "amx_int8" in machine.cpu_features()
    python = shell.program(sys.executable)
    pip = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    afresh = "--force-reinstall --no-deps --no-cache-dir --no-binary llama-cpp-python"
    install = f"{pip} {afresh} llama-cpp-python=={version('llama-cpp-python')}"
    return shell.building(install, cmake, compiler_flags=_WITHOUT_AMX if has_amx else "")


def _unusable(cause: str) -> ModelError:
    return ModelError(f"llama.cpp {cause}; use {shell.RUN_SCRIPT}, or rebuild it with: {rebuild_command()}")


def _built_with() -> list[str]:
    """The CPU features that the build relies on. Merely loading it may use them, so a child asks, once."""
    memo = files.Memo(files.cache_folder() / "bindings", fingerprint(), VERSION)
    saved = memo.read().get("system_info")
    if isinstance(saved, str):
        return features_in(saved)
    try:
        done = run_module(__name__, timeout=START_SECONDS)
    except subprocess.TimeoutExpired:
        raise _unusable("hangs as it starts") from None
    crash = crash_of(done)
    if crash == endings.ILLEGAL_INSTRUCTION:
        raise _unusable("was built for another CPU, and uses instructions that this one lacks")
    if crash:
        raise _unusable(f"crashes as it starts ({crash})")
    if done.returncode:
        return []  # importing it here will name the cause
    system_info = done.stdout.decode(errors="replace")
    memo.write({"system_info": system_info})
    return features_in(system_info)


def check() -> None:
    """Raise unless this process can load llama.cpp and live."""
    built_with = _built_with()
    offered = machine.cpu_features()
    lacking = [name for name in built_with if name in FEATURES and FEATURES[name] not in offered]
    if lacking and offered & _BASE_FEATURES:
        raise _unusable(f"was built for another CPU, and this one lacks {', '.join(lacking)}")


if __name__ == "__main__":
    import llama_cpp

    # A portable build has no backend yet, so it lists nothing. It will choose a variant that suits the CPU.
    print(llama_cpp.llama_print_system_info().decode())
