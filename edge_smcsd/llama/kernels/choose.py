"""Decide whether our kernels run: compile, check once, remember the verdict, and plug them in."""

import functools
import hashlib
import json
import os
import subprocess
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ... import files, machine
from .. import runtime
from ..trial import run_module
from .compile import Unavailable, compiled, source_digest, supported_sets
from .plugin import Plugin

WRITTEN_FOR = "0.3.38"
VERDICT_VERSION = 1
LEAST_GAIN = 1.05


@dataclass(frozen=True)
class Kernels:
    """Our kernels' instruction set, or None and the reason why llama.cpp's run."""

    instruction_set: str | None
    reason: str = ""
    plugin: Plugin | None = None

    def loading(self, threads: int = 1) -> AbstractContextManager[None]:
        """A model and its context that are made inside this run on these kernels."""
        return self.plugin.accepting(release_file=True, threads=threads) if self.plugin else nullcontext()

    def __str__(self) -> str:
        return f"few-row {self.instruction_set}" if self.instruction_set else f"llama.cpp's ({self.reason})"


def choose_instruction_set() -> str:
    if runtime.VERSION != WRITTEN_FOR or os.environ.get("LLAMA_CPP_LIB_PATH"):
        raise Unavailable(f"ours need the llama.cpp of llama-cpp-python {WRITTEN_FOR}")
    supported = supported_sets(machine.cpu_features())
    if not supported:
        raise Unavailable("ours need x86-64 with AVX2, or ARM with dot products")
    forced = os.environ.get("EDGE_SMCSD_ISA")
    if forced and forced not in supported:
        raise Unavailable(f"EDGE_SMCSD_ISA is {forced}, and this CPU offers {', '.join(supported)}")
    return forced or supported[0]


def run_check(library: Path) -> dict[str, object]:
    try:
        done = run_module(f"{__package__}.check", str(library), timeout=120)
    except subprocess.TimeoutExpired:
        raise Unavailable("the check of ours timed out") from None
    if done.returncode:
        return {"problem": f"the check ended with status {done.returncode}"}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _digest(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()


def trusted_library(instruction_set: str) -> Path:
    key = (source_digest(), instruction_set, machine.cpu_name(), sorted(machine.cpu_features()), runtime.build_id())
    folder = files.cache_folder() / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "verdict.json"
    with FileLock(folder / "lock"):
        library, verdict = compiled(instruction_set), files.read_versioned(record, VERDICT_VERSION)
        if verdict and verdict.get("library") != _digest(library) and library.parent == folder.parent:
            library.unlink()  # damaged
            library = compiled(instruction_set)
        if verdict is None or verdict.get("library") != _digest(library):
            runtime.log.info("Checking the CPU kernels (once).")
            verdict = {"library": _digest(library), **run_check(library)}
            files.write_versioned(record, VERDICT_VERSION, verdict)
    if "gain" not in verdict:
        raise Unavailable(f"ours failed their check: {verdict.get('problem')}; delete {folder.parent} to retry")
    if verdict["gain"] < LEAST_GAIN:
        raise Unavailable(f"ours gain nothing here: {verdict['gain']:.2f}x; delete {folder.parent} to retry")
    return library


@functools.cache
def plugged_in() -> Kernels:
    try:
        instruction_set = choose_instruction_set()
        return Kernels(instruction_set, plugin=Plugin(trusted_library(instruction_set)))
    except (Unavailable, OSError) as reason:
        return Kernels(None, str(reason))
