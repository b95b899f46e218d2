"""Try a risky call in a child process first: llama.cpp aborts on some malformed files instead of failing."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ...errors import ModelError
from .. import child, runtime
from ..gguf.record import VettingRecord
from ..runtime import api

SECONDS = 300


def vet(path: Path) -> None:
    """Raise unless llama.cpp can open this file and stay alive."""
    try_out(__name__, [path], str(path), "the file is damaged or unsupported")


def try_out(module: str, paths: list[Path], subject: str, diagnosis: str, arguments: Sequence[str] = ()) -> None:
    """Raise unless a module ends well on these files, with these further arguments. That is remembered."""
    record = VettingRecord(" ".join([module, *arguments]), paths)
    if record.passed:
        return
    try:
        done = child.run_module(module, *(str(path.absolute()) for path in paths), *arguments, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise ModelError(f"llama.cpp hangs on {subject}; {diagnosis}") from None
    if crash := child.crash_of(done):
        raise ModelError(f"llama.cpp crashes on {subject} ({crash}); {diagnosis}")
    if done.returncode == child.REFUSED:
        raise ModelError(f"llama.cpp cannot load {subject}: {child.last_words(done)}")
    if done.returncode:
        raise ModelError(f"cannot check {subject}: {child.failure_of(done)}")
    record.mark_passed()


def _open_without_weights(path: str) -> None:
    params = api.llama_model_default_params()
    params.n_gpu_layers = 0
    params.no_alloc = True
    params.load_mode = api.LLAMA_LOAD_MODE_NONE
    no_devices = (ctypes.c_void_p * 1)()  # or a driver's crash would be blamed on the file
    params.devices = ctypes.cast(no_devices, ctypes.c_void_p)
    runtime.forget_errors()  # such as that of a backend without a driver
    model = api.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        child.refuse(runtime.first_error())
    api.llama_init_from_model(model, api.llama_context_default_params())


if __name__ == "__main__":
    _open_without_weights(sys.argv[1])
    os._exit(0)  # nothing was freed
