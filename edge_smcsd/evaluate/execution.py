"""Run model-written Python in a child process, in a temporary folder, with limits. It is not a security sandbox."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from ..system import confined, processes

SECONDS = 10
MEMORY_BYTES = 1 << 30
FILE_BYTES = 1 << 24


def runs_to_the_end(program: str, seconds: int = SECONDS) -> bool:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # It shows that the tests ran to their end: exiting early with status 0 is no pass.
        marker = Path(folder, secrets.token_hex(8))
        Path(folder, "program.py").write_text(program, "utf-8", "replace")
        limits = map(str, (MEMORY_BYTES, seconds, FILE_BYTES))
        needed = {name: os.environ[name] for name in processes.NEEDED_VARIABLES}
        quiet = subprocess.DEVNULL
        child = subprocess.Popen(
            [sys.executable, "-I", "-X", "utf8", confined.__file__, *limits, marker],
            cwd=folder,
            env={"HOME": folder, "OPENBLAS_NUM_THREADS": "1", **needed},
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(seconds)
        finally:
            processes.end_group(child)
            child.wait()
        return marker.exists()
