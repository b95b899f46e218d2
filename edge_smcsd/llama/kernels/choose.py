"""Decide which of our kernels run, and plug those in."""

import functools
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ... import machine
from .. import runtime
from . import verdicts
from .compile import Failed, Unavailable, best_available, source_digest, supported_sets
from .findings import Finding, listed
from .plugin import Plugin, can_plug_in

WRITTEN_FOR = "0.3.38"
LEAST_GAIN = 1.05
FOREIGN_BUILD = "ours need a llama.cpp that GCC or clang built, and MSVC built this one"


@dataclass(frozen=True)
class Kernels:
    """Our kernels' instruction set, or None and the reason why llama.cpp's run."""

    instruction_set: str | None
    reason: str = ""
    plugin: Plugin | None = None
    failed: bool = False  # the reason is a fault, and no mere lack
    failures: tuple[Finding, ...] = ()  # cases that are left to llama.cpp

    @property
    def identity(self) -> str | None:
        """Changes with the code of ours that runs."""
        return f"{self} {source_digest()}" if self.instruction_set else None

    def loading(self, threads: int = 1) -> AbstractContextManager[None]:
        """A model and its context that are made inside this run on these kernels."""
        return self.plugin.accepting(release_file=True, threads=threads) if self.plugin else nullcontext()

    def __str__(self) -> str:
        if not self.instruction_set:
            return f"llama.cpp's ({self.reason})"
        if self.failures:
            return f"few-row {self.instruction_set}, but for {listed(self.failures)}"
        return f"few-row {self.instruction_set}"


def _forced_set() -> str | None:
    return os.environ.get("EDGE_SMCSD_ISA")


def choose_instruction_set() -> str:
    if runtime.VERSION != WRITTEN_FOR or os.environ.get("LLAMA_CPP_LIB_PATH"):
        raise Unavailable(f"ours need the llama.cpp of llama-cpp-python {WRITTEN_FOR}")
    supported = supported_sets(machine.cpu_features())
    if not supported:
        raise Unavailable("ours need x86-64 with AVX2, or ARM with dot products")
    if not can_plug_in():
        raise Unavailable(FOREIGN_BUILD)
    forced = _forced_set()
    if forced and forced not in supported:
        raise Unavailable(f"EDGE_SMCSD_ISA is {forced}, and this CPU offers {', '.join(supported)}")
    return forced or best_available(supported)


def _plug_in(instruction_set: str) -> Kernels:
    library, verdict = verdicts.of_ours(instruction_set)
    if verdict.problem:
        raise Failed(f"ours {verdict.problem} in their check")
    if verdict.gain < LEAST_GAIN and not _forced_set():
        raise Unavailable(f"ours gain nothing here: {verdict.gain:.2f}x; delete {verdicts.folder()} to retry")
    plugin = Plugin(library)
    for failure in verdict.failures:
        plugin.refuse(failure.case.operation, failure.case.format)
    return Kernels(instruction_set, plugin=plugin, failures=tuple(verdict.failures))


@functools.cache
def plugged_in() -> Kernels:
    try:
        return _plug_in(choose_instruction_set())
    except (Unavailable, OSError) as reason:
        return Kernels(None, str(reason), failed=isinstance(reason, Failed))
