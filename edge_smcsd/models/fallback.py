"""Give up the least that lets a model run without crashing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..errors import ModelError
from ..llama import buffers
from ..llama.header import Header
from ..llama.kernels import verdicts
from ..llama.kernels.findings import broken_buffers, listed
from ..llama.rehearsal import Crash, rehearse
from ..llama.runtime import Device
from ..llama.weights import Placement, kernels_for
from . import setbacks
from .layout import Layout

ADVICE = "`edge-smcsd doctor` says what to do"
# Fits a layout into the memory of the host and these GPUs. It may add a notice of what that cost.
Fitter = Callable[[Layout, Sequence[Device]], tuple[Layout, str | None]]


@dataclass(frozen=True)
class SetUp:
    layout: Layout
    placement: Placement
    notices: tuple[str, ...] = ()


def _safer_kernels(first: Placement) -> Iterator[Placement]:
    """llama.cpp's special buffers go one by one, and then the same without our kernels, which are worth more."""
    if not first.uses_cpu:
        yield first
        return
    special = tuple(name for name in buffers.special() if name not in first.avoided)
    placements = [first, replace(first, kernels=False)] if kernels_for(first).plugin else [first]
    for placement in placements:
        for count in range(len(special) + 1):
            yield replace(placement, avoided=first.avoided + special[:count])


def _set_ups(wanted: Layout, gpus: Sequence[Device], threads: int, kernels: bool, fit: Fitter) -> Iterator[SetUp]:
    """The best first. The last has llama.cpp's plain kernels alone, on the CPU."""
    for devices in (gpus, ()):
        layout, retreat = fit(wanted, devices)
        placement = layout.placement(devices, threads, kernels)
        kernels_for(placement)  # on first use this runs the check, whose verdict is read next
        broken = broken_buffers(verdicts.known_of_llama_cpp().findings) if placement.uses_cpu else ()
        for safer in _safer_kernels(replace(placement, avoided=broken)):
            yield SetUp(layout, safer, (retreat,) if retreat else ())
        if not placement.offloaded:
            return


def _rehearsed(layout: Layout) -> list[Header]:
    """A target on RPC workers is left out, with its head: they would have to be sent its weights twice."""
    headers = [layout.target, layout.draft] if layout.draft else [layout.target]
    if layout.remote_target:
        return [] if layout.headed else headers[1:]
    return headers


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
    if placement.uses_cpu and (failures := verdicts.known_of_llama_cpp().failures):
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


@dataclass(frozen=True)
class _Accident:
    set_up: SetUp
    crash: Crash

    @property
    def drafts_fault(self) -> bool:
        return self.crash.in_draft or self.set_up.layout.remote_target

    def __str__(self) -> str:
        layout = self.set_up.layout
        header = layout.draft if layout.draft and self.drafts_fault else layout.target
        return f"{header.path.name} crashed while {self.crash.stage} ({self.crash.cause})"


def _first_to_survive(set_ups: Iterator[SetUp], accidents: list[_Accident]) -> SetUp | None:
    """Each crash on the way is added to `accidents`."""
    for set_up in set_ups:
        headers = _rehearsed(set_up.layout)
        crash = rehearse(headers, set_up.placement) if headers else None
        if crash is None:
            return set_up
        accidents.append(_Accident(set_up, crash))
    return None


def working_set_up(wanted: Layout, gpus: Sequence[Device], threads: int, kernels: bool, fit: Fitter) -> SetUp:
    """The best one that survives its rehearsal, with a notice of all that it goes without."""
    accidents: list[_Accident] = []
    hindrance = "no safer set-up works"
    try:
        working = _first_to_survive(_set_ups(wanted, gpus, threads, kernels, fit), accidents)
        if working is None and accidents[-1].drafts_fault:
            alone = replace(wanted, draft=None)
            working = _first_to_survive(_set_ups(alone, gpus, threads, kernels, fit), accidents)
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
        setbacks.record(_rehearsed(best.layout), account)
        raise ModelError(f"{account}; {ADVICE}")
    newly_avoided = [name for name in working.placement.avoided if name not in best.placement.avoided]
    account = f"{accidents[-1]}, so edge-smcsd runs it without {_given_up(best, working, newly_avoided)}"
    setbacks.record(_rehearsed(best.layout), account, newly_avoided)
    return replace(working, notices=(*working.notices, *_failed_checks(best.placement), f"{account}; {ADVICE}."))
