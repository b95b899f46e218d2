"""llama.cpp as a whole: its library, log, backends and devices."""

import ctypes
import functools
import logging
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..system import libraries
from . import build

build.check()
try:
    import llama_cpp
except (ImportError, OSError, RuntimeError) as error:
    raise ModelError(f"llama-cpp-python does not load ({error}); reinstall it for this machine") from None

api: Any = llama_cpp
log = logging.getLogger("edge_smcsd")
VERSION: str = api.__version__
_LIBRARY_PATH = Path(api.llama_cpp._lib._name)
LIBRARY_FOLDER = _LIBRARY_PATH.parent
# Loading reads process-wide switches.
loading = threading.RLock()

_libraries = libraries.with_dependencies(_LIBRARY_PATH, ("ggml", "ggml-base"))
_ERROR_LEVEL = 4
# ggml's types of device.
_GPU = 1
_INTEGRATED_GPU = 2
_thread = threading.local()  # its `error` and its `record`: llama.cpp logs on the thread that called it
_verbose = False


@api.llama_log_callback
def on_log(level: int, text: bytes, _: c_void_p) -> None:
    if _verbose:
        sys.stderr.write(text.decode(errors="replace"))
    if hasattr(_thread, "record"):
        _thread.record.append(text.decode(errors="replace"))
    if level == _ERROR_LEVEL:
        vars(_thread).setdefault("error", text.decode(errors="replace"))


def set_verbose(verbose: bool) -> None:
    global _verbose
    _verbose = verbose


def forget_errors() -> None:
    vars(_thread).pop("error", None)


@contextmanager
def recording() -> Iterator[list[str]]:
    """All that llama.cpp logs on this thread meanwhile."""
    _thread.record = []
    try:
        yield _thread.record
    finally:
        del _thread.record


def first_error() -> str:
    """The cause that llama.cpp logged first; the later lines only pass it on."""
    line = " ".join(getattr(_thread, "error", "no reason given").split())
    return re.sub(r"^\w+: ", "", line)[:300]  # without the name of its function


@functools.cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """A ggml function, which the binding leaves out."""
    for library in [cpu_library(), *_libraries] if name.startswith("ggml_backend_cpu_") else _libraries:
        if hasattr(library, name):
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))
    raise AttributeError(f"llama.cpp has no {name}")


def _start() -> None:
    """A portable build's backends are modules. Left to itself, llama.cpp would seek them in the current directory."""
    api.llama_log_set(on_log, None)
    if not backends():
        function("ggml_backend_load_all_from_path", None, c_char_p)(bytes(LIBRARY_FOLDER))
    if "CPU" not in backends():
        raise ModelError(f"llama.cpp has no backend for this CPU in {LIBRARY_FOLDER}; reinstall llama-cpp-python")
    api.llama_backend_init()


def registry(name: str) -> int:
    return int(function("ggml_backend_reg_by_name", c_void_p, c_char_p)(name.encode()))


def offered(backend: str, name: str) -> int:
    """The address of one of a backend's own functions."""
    look_up = function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return int(look_up(registry(backend), name.encode()))


@functools.cache
def cpu_library() -> ctypes.CDLL:
    """The CPU backend's library: in a portable build, the variant that was chosen."""
    return libraries.holder_of(offered("CPU", "ggml_backend_get_features"))


def system_info() -> str:
    return str(api.llama_print_system_info().decode())


def build_id() -> str:
    return f"{VERSION} {function('ggml_commit', c_char_p)().decode()} {system_info()}"


def backends() -> list[str]:
    get = function("ggml_backend_reg_get", c_void_p, c_size_t)
    name = function("ggml_backend_reg_name", c_char_p, c_void_p)
    return [name(get(i)).decode() for i in range(function("ggml_backend_reg_count", c_size_t)())]


@dataclass(frozen=True)
class Device:
    handle: int
    name: str
    description: str
    free: int
    total: int
    shares_host_memory: bool


def describe_device(handle: int) -> Device:
    free = c_size_t()
    total = c_size_t()
    function("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)(handle, byref(free), byref(total))
    name = function("ggml_backend_dev_name", c_char_p, c_void_p)(handle).decode()
    return Device(
        handle=handle,
        name=name,
        description=function("ggml_backend_dev_description", c_char_p, c_void_p)(handle).decode(),
        free=free.value,
        total=total.value,
        shares_host_memory=_device_type(handle) == _INTEGRATED_GPU or name.startswith("MTL"),
    )


def _device_type(handle: int) -> int:
    return int(function("ggml_backend_dev_type", c_int, c_void_p)(handle))


def on_gpu(buffer_type: int) -> bool:
    device = function("ggml_backend_buft_get_device", c_void_p, c_void_p)(buffer_type)
    in_host = function("ggml_backend_buft_is_host", c_bool, c_void_p)(buffer_type)
    return bool(device) and not in_host and _device_type(device) in (_GPU, _INTEGRATED_GPU)


def plain_buffer_type() -> int:
    return int(function("ggml_backend_cpu_buffer_type", c_void_p)())


def gpus() -> list[Device]:
    """The local GPUs; an integrated one only if there is no other. llama.cpp lists no software device unasked."""
    get = function("ggml_backend_dev_get", c_void_p, c_size_t)
    handles = [get(i) for i in range(function("ggml_backend_dev_count", c_size_t)())]
    discrete = [handle for handle in handles if _device_type(handle) == _GPU]
    integrated = [handle for handle in handles if _device_type(handle) == _INTEGRATED_GPU]
    return [describe_device(handle) for handle in discrete or integrated]


_start()
