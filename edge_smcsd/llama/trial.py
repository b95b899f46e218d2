"""Try a risky call in a child process first: llama.cpp aborts on some malformed files instead of failing."""

import contextlib
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from .. import files
from ..errors import ModelError
from . import runtime
from .runtime import api

VERSION = 2  # of the verdicts
REFUSED = 3


def run_module(module: str, *arguments: str, timeout: float) -> subprocess.CompletedProcess[bytes]:
    package = Path(__file__).parents[1]
    search = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    # Not in the caller's folder, whose files would shadow modules. An abort prints no backtrace, which is slow.
    environment = {**os.environ, "PYTHONPATH": search, "GGML_NO_BACKTRACE": "1"}
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, timeout=timeout, cwd=package.parent, env=environment
    )


def survives(module: str, *arguments: str, timeout: float) -> bool:
    try:
        return run_module(module, *arguments, timeout=timeout).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def file_identity(path: Path) -> str:
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def vet(path: Path) -> None:
    """Raise unless llama.cpp can open this file and stay alive."""
    try_out(__name__, [path], str(path), "the file is damaged or unsupported")


class Pass:
    """The record that some files have passed a test."""

    def __init__(self, test: str, paths: list[Path]) -> None:
        key = f"{test} {' '.join(map(file_identity, paths))} {runtime.VERSION} {VERSION}"
        self._path = files.cache_folder() / "vetted" / hashlib.sha256(key.encode()).hexdigest()[:16]

    def __bool__(self) -> bool:
        return self._path.exists()

    def grant(self) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()


def try_out(module: str, paths: list[Path], subject: str, diagnosis: str) -> None:
    """Raise unless a module ends well on these files. That is remembered."""
    if passed := Pass(module, paths):
        return
    try:
        done = run_module(module, *(str(path.absolute()) for path in paths), timeout=300)
    except subprocess.TimeoutExpired:
        raise ModelError(f"llama.cpp hangs on {subject}; {diagnosis}") from None
    reason = (done.stderr.decode(errors="replace").strip().splitlines() or ["no reason given"])[-1][:300]
    if done.returncode < 0:
        raise ModelError(f"llama.cpp crashes on {subject} ({reason.split(': ', 1)[-1]}); {diagnosis}")
    if done.returncode == REFUSED:
        raise ModelError(f"llama.cpp cannot load {subject}: {reason}")
    if done.returncode:
        raise ModelError(f"cannot check {subject}: the child process ended with status {done.returncode} ({reason})")
    passed.grant()


def _open_without_weights(path: str) -> None:
    params = api.llama_model_default_params()
    params.n_gpu_layers, params.no_alloc, params.load_mode = 0, True, api.LLAMA_LOAD_MODE_NONE
    model = api.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        print(runtime.first_error(), file=sys.stderr, flush=True)
        os._exit(REFUSED)
    api.llama_init_from_model(model, api.llama_context_default_params())


if __name__ == "__main__":
    _open_without_weights(sys.argv[1])
    os._exit(0)  # nothing was freed
