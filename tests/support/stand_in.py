"""An environment in which every Python process gets a llama.cpp with the faults of stand_in.cpp."""

import subprocess
from pathlib import Path

from edge_smcsd.llama.kernels.compile import SOURCES
from edge_smcsd.system import compiler

COMPILER = compiler.find()
AT_START = """
import ctypes, os, llama_cpp
from ctypes import c_int64, c_size_t, c_void_p

def call(name, *arguments):
    function = llama_cpp.llama_cpp._lib[name]
    function.restype = c_void_p
    return c_void_p(function(*arguments))

ctypes.CDLL(os.path.join(os.path.dirname(__file__), "stand_in.so")).install(
    call("_Z39ggml_backend_cpu_get_extra_buffer_typesv"),
    call("ggml_backend_cpu_buffer_type"),
    call("ggml_backend_reg_dev_get", call("ggml_backend_cpu_reg"), c_size_t(0)),
    c_int64(int(os.environ.get("FATAL_WIDTH", 0))),
)
"""


def environment(folder):
    source = Path(__file__).with_suffix(".cpp")
    options = ["-std=c++17", "-shared", "-fPIC", f"-iquote{SOURCES}"]
    subprocess.run([*COMPILER, *options, source, "-o", folder / "stand_in.so"], check=True)
    (folder / "sitecustomize.py").write_text(AT_START)
    return {"PYTHONPATH": str(folder)}
