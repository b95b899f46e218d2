"""Run model-written Python in a child process, in a temporary folder, with limits. It is not a security sandbox."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

SECONDS = 10
MEMORY_BYTES = 1 << 30
FILE_BYTES = 1 << 24
# The marker file shows that the tests ran to their end: exiting early with status 0 is no pass.
_RUNNER = """
import resource, runpy
for limit, value in ((resource.RLIMIT_AS, {memory}), (resource.RLIMIT_CPU, {seconds}), (resource.RLIMIT_FSIZE, {file})):
    try:
        resource.setrlimit(limit, (value, value))
    except ValueError:
        pass
runpy.run_path("program.py")
open({marker!r}, "w").close()
"""


def runs_to_the_end(program: str, seconds: int = SECONDS) -> bool:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        marker = Path(folder, secrets.token_hex(8))
        Path(folder, "program.py").write_text(program, "utf-8", "replace")
        runner = _RUNNER.format(memory=MEMORY_BYTES, seconds=seconds, file=FILE_BYTES, marker=str(marker))
        quiet = subprocess.DEVNULL
        child = subprocess.Popen(
            [sys.executable, "-I", "-c", runner],
            cwd=folder,
            env={"HOME": folder, "OPENBLAS_NUM_THREADS": "1"},
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        return marker.exists()
