"""The kernels with clang and libc++, as on macOS and Windows."""

import shutil
import subprocess

import pytest
from systems import WINE

from edge_smcsd import machine
from edge_smcsd.llama.kernels import verdicts
from edge_smcsd.llama.kernels.compile import SOURCES, compile_kernels, options_for, supported_sets
from edge_smcsd.system import compiler

STRICT = ["-Wall", "-Wextra", "-Werror"]
# On macOS, the threads that llama.cpp starts have 512 KiB of stack.
SMALL_FRAMES = "-Wframe-larger-than=131072"
MACH_O_FOR_ARM = bytes.fromhex("cffaedfe0c000001")
COFF_FOR_X86_64 = bytes.fromhex("6486")
needs_zig = pytest.mark.skipif(WINE or not compiler.zig(), reason="it needs zig, which Wine cannot run")


@needs_zig
def test_the_kernels_compile_for_a_mac(tmp_path):
    options = [option for option in options_for("neon-i8mm") if not option.startswith("-march")]
    for_an_m2 = [
        compiler.zig(),
        "c++",
        "-target",
        "aarch64-macos",
        "-mcpu=apple_m2",
        "-g0",
        "-Wno-nullability-completeness",
    ]
    subprocess.run(
        [*for_an_m2, *options, *STRICT, SMALL_FRAMES, "-c", SOURCES / "plugin.cpp", "-o", tmp_path / "a.o"], check=True
    )
    assert (tmp_path / "a.o").read_bytes().startswith(MACH_O_FOR_ARM)


@needs_zig
def test_what_the_kernels_ask_of_the_system_compiles_for_windows(tmp_path):
    source = tmp_path / "a.cpp"
    source.write_text(
        '#include "system.h"\nEXPORT bool f(void * at) { return Pages(at, 1).release() && matrices_allowed(); }'
    )
    subprocess.run(
        [*compiler.for_windows(), *STRICT, f"-iquote{SOURCES}", "-c", source, "-o", tmp_path / "a.o"], check=True
    )
    assert (tmp_path / "a.o").read_bytes().startswith(COFF_FOR_X86_64)


def test_kernels_built_with_libcxx_pass_their_check_in_this_llama_cpp(tmp_path):
    """They add to a std::vector of llama.cpp's, and it calls their classes."""
    clang = ["clang++", "-stdlib=libc++"]
    sets = supported_sets(machine.cpu_features())
    if not (sets and shutil.which("clang++")):
        pytest.skip("it needs clang++, and a CPU that the kernels are for")
    if subprocess.run([*clang, "-E", "-x", "c++", "-"], input=b"#include <vector>", capture_output=True).returncode:
        pytest.skip("clang++ has no libc++")
    library = tmp_path / "kernels.so"
    compile_kernels(sets[-1], library, STRICT, compiler=clang)
    assert b"libc++" in library.read_bytes()
    verdict = verdicts.run_check(library)
    assert verdict.findings and not verdict.problem and not verdict.failures
