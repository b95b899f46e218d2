"""Give up the least that lets a model run without crashing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..errors import ModelError
from ..llama import buffers
from ..llama.gguf.header import Header
from ..llama.kernels import verdicts
from ..llama.kernels.findings import broken_buffers, listed
from ..llama.runtime import Device
from ..llama.vetting.rehearsal import Crash, rehearse
from ..llama.weights import Placement, kernels_for
from . import setbacks
from .fit import Fitted
from .layout import Layout, gpu_crash

ADVICE = "`edge-smcsd doctor` says what to do"
Fitter = Callable[[Layout, Sequence[Device]], Fitted]  # into the memory of the host and these GPUs


@dataclass(frozen=True)
class SetUp:
    layout: Layout
    placement: Placement
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Accident:
    set_up: SetUp
    crash: Crash
    drafts_fault: bool

    def __str__(self) -> str:
        header = self.set_up.layout.headers[-1 if self.drafts_fault else 0]
        return f"{header.path.name} crashed while {self.crash.stage} ({self.crash.cause})"


@dataclass
class _Search:
    """Rehearses set-ups, the best first, and keeps the crashes on the way."""

    threads: int
    kernels: bool
    fit: Fitter
    accidents: list[_Accident] = field(default_factory=list)

    def anywhere(self, wanted: Layout, gpus: Sequence[Device]) -> SetUp | None:
        working = self._on(wanted, gpus)
        if working is None and self.accidents[-1].set_up.placement.offloaded:
            return self._on(wanted, ())
        return working

    def _on(self, wanted: Layout, gpus: Sequence[Device]) -> SetUp | None:
        if crash := gpu_crash(wanted, gpus):
            set_up = SetUp(wanted, wanted.placement(gpus, self.threads, self.kernels))
            self.accidents.append(_Accident(set_up, crash, drafts_fault=crash.in_draft))
            return None
        layout, retreat = self.fit(wanted, gpus)
        headers = _rehearsed(layout)
        for placement in _ever_safer(layout.placement(gpus, self.threads, self.kernels)):
            set_up = SetUp(layout, placement, (retreat,) if retreat else ())
            crash = rehearse(headers, placement) if headers else None
            if crash is None:
                return set_up
            self.accidents.append(_Accident(set_up, crash, drafts_fault=crash.in_draft or layout.remote_target))
        return None


def _rehearsed(layout: Layout) -> list[Header]:
    """A target on RPC workers is left out, with its head: they would have to be sent its weights twice."""
    if layout.remote_target:
        return [] if layout.headed else layout.headers[1:]
    return layout.headers


def _ever_safer(wanted: Placement) -> Iterator[Placement]:
    """llama.cpp's special buffers go one by one, and then the same without our kernels, which are worth more."""
    if not wanted.uses_cpu:
        yield wanted
        return
    has_ours = bool(kernels_for(wanted).plugin)  # on first use this runs the check, whose verdict is read next
    broken = broken_buffers(verdicts.known_of_llama_cpp().findings)
    doubtful = tuple(name for name in buffers.special() if name not in broken)
    placements = [wanted, replace(wanted, kernels=False)] if has_ours else [wanted]
    for placement in placements:
        for count in range(len(doubtful) + 1):
            yield replace(placement, avoided=broken + doubtful[:count])


def _failed_checks(placement: Placement) -> list[str]:
    """A notice, if the first-use check has found a fault. It holds for every model."""
    kernels = kernels_for(placement)
    avoided = [buffers.described(name) for name in placement.avoided]
    if kernels.failed:
        avoided.append("its own kernels")
    elif kernels.failures:
        avoided.append(f"its own kernels for {listed(kernels.failures)}")
    if avoided:
        return [f"A check of this machine failed, so edge-smcsd avoids {' and '.join(avoided)}; {ADVICE}."]
    failures = verdicts.known_of_llama_cpp().failures if placement.uses_cpu else []
    if failures:
        return [f"llama.cpp's plain kernels failed their check on {listed(failures)}, and cannot be avoided; {ADVICE}."]
    return []


def _given_up(best: SetUp, working: SetUp, newly_avoided: Sequence[str]) -> str:
    parts = [buffers.described(name) for name in newly_avoided]
    if best.placement.kernels and not working.placement.kernels:
        parts.append("its own kernels")
    if best.placement.offloaded and not working.placement.offloaded:
        parts.append("the GPU")
    if best.layout.draft and not working.layout.draft:
        parts.append("the draft")
    return " and ".join(parts)


def working_set_up(wanted: Layout, gpus: Sequence[Device], threads: int, kernels: bool, fit: Fitter) -> SetUp:
    """The best one that survives its rehearsal, with a notice of all that it goes without."""
    search = _Search(threads, kernels, fit)
    accidents = search.accidents
    hindrance = "no safer set-up works"
    try:
        working = search.anywhere(wanted, gpus)
        if working is None and accidents[-1].drafts_fault:
            working = search.anywhere(replace(wanted, draft=None), gpus)
    except ModelError as error:
        if not accidents:
            raise
        working = None
        hindrance = f"in a safer set-up {error}"
    if working and not accidents:
        return replace(working, notices=(*working.notices, *_failed_checks(working.placement)))

    best = accidents[0].set_up
    if working is None:
        account = f"{accidents[-1]}, and {hindrance}"
        setbacks.record(wanted.headers, account)
        raise ModelError(f"{account}; {ADVICE}")
    newly_avoided = [name for name in working.placement.avoided if name not in best.placement.avoided]
    account = f"{accidents[-1]}, so edge-smcsd goes on without {_given_up(best, working, newly_avoided)}"
    setbacks.record(wanted.headers, account, newly_avoided)
    return replace(working, notices=(*working.notices, *_failed_checks(best.placement), f"{account}; {ADVICE}."))
