"""The ARM kernels under qemu, behind the same face as a plug-in."""

import ctypes
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from edge_smcsd.llama.kernels.compile import SOURCES, options_for
from edge_smcsd.llama.kernels.graph import Graph, Result
from edge_smcsd.llama.kernels.plugin import Counts
from edge_smcsd.llama.runtime import function, plain_buffer_type

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
# A Jetson Orin's or a Raspberry Pi 5's instructions, so that using any other is a crash.
CPUS = {"neon": "cortex-a76", "neon-i8mm": "max,sve=off"}
BY_CLANG = {f"clang-{name}": name for name in CPUS}  # as on a Mac. It takes GCC's libraries and linker
ATTENTION = 71


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type_to_strides", ctypes.c_int64 * 10),
        ("operation_to_flags", ctypes.c_int32 * 18),
        ("sources", ctypes.c_void_p * 10),
        ("view", ctypes.c_int64 * 2),
        ("data", ctypes.c_void_p),
    )


def _packed(address):
    tensor, size = Tensor.from_address(address), function("ggml_nbytes", ctypes.c_size_t, ctypes.c_void_p)(address)
    return bytes(ctypes.c_uint64(size)) + bytes(tensor) + ctypes.string_at(tensor.data, size)


def _compiler(name):
    return ["clang++", "--target=aarch64-linux-gnu"] if name in BY_CLANG else [COMPILER]


def can_run(name):
    return BY_CLANG.get(name, name) in CPUS and all(map(shutil.which, (COMPILER, EMULATOR, _compiler(name)[0])))


def compile_program(name, program, flags):
    """In two steps, so that ccache can keep the first."""
    options = [*options_for(BY_CLANG.get(name, name)), *flags, f"-iquote{SOURCES}"]
    code = f"{program}.o"
    subprocess.run([*_compiler(name), *options, "-c", Path(__file__).with_suffix(".cpp"), "-o", code], check=True)
    subprocess.run([*_compiler(name), "-pthread", "-static", code, "-o", program], check=True)


class Emulated:
    def __init__(self, name, program):
        self.process = subprocess.Popen(
            [EMULATOR, "-cpu", CPUS[BY_CLANG.get(name, name)], program], stdin=-1, stdout=-1
        )
        self.buffer_type, self._attentions = plain_buffer_type(), 0

    def counts(self):
        return Counts(0, 0, self._attentions, 0)

    @contextmanager
    def accepting(self):
        on_this_cpu = Graph.run

        def run(graph, output, shape, threads, _):
            unfilled = on_this_cpu(graph, output, shape, threads, 0).values
            tensor = Tensor.from_address(output)
            tensors = [output, *filter(None, tensor.sources)]
            self.process.stdin.write(b"".join([bytes(ctypes.c_int32(threads)), *map(_packed, tensors)]))
            self.process.stdin.flush()
            if not ord(self.process.stdout.read(1)):
                return None
            self._attentions += tensor.operation_to_flags[0] == ATTENTION
            return Result(np.frombuffer(self.process.stdout.read(unfilled.nbytes), np.float32).reshape(shape), 0.0)

        with mock.patch.object(Graph, "run", run):
            yield
