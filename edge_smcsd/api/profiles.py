"""Cost tables, measured once for each file and set-up, and kept in versioned files."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, model_validator

from .. import files, machine
from ..engine.thread import engine
from ..llama import runtime
from ..llama.model import LlamaModel
from ..planning.costs import Costs, Profile
from ..planning.measure import LEAST_STEPS, measure
from ..progress import progress_bar
from .host_costs import host_costs

VERSION = 5
SECONDS = (5.0, 1.5)  # to measure the target, and the draft
# Cores that other programs take from our threads. A machine must be quieter to be measured again than to count as busy.
BUSY_CORES = 0.4
QUIET_CORES = 0.2
LOOK_SECONDS = 0.25
LARGEST_BATCH = 512  # rows: a saved table with a larger one is damaged
MOST_BUSY_TRIES = 3  # in a row; then the load is taken to come with the work, as a local RPC worker's does


_Rate = Annotated[float, Field(ge=0)]


class Table(BaseModel, allow_inf_nan=False):
    """The fields of `Costs`, as a file has them. The first reports of `doctor --check` lack the last three."""

    rows: tuple[Annotated[int, Field(le=LARGEST_BATCH)], ...] = Field(min_length=2)
    seconds: tuple[Annotated[float, Field(gt=0)], ...]
    attention: _Rate
    prompt_row: _Rate
    fetch: _Rate
    rollback: int
    checkpoint: _Rate
    short: _Rate
    rebuild: _Rate = 0.0
    sliding_window: Annotated[int, Field(ge=0)] = 0
    sliding_share: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="after")
    def _is_a_table(self) -> "Table":
        rising = list(self.rows) == sorted(set(self.rows))
        if not rising or self.rows[0] != 1 or len(self.rows) != len(self.seconds):
            raise ValueError("the rows must rise from 1, each with its seconds")
        return self

    @property
    def costs(self) -> Costs:
        return Costs(**self.model_dump(include=set(Table.model_fields)))


class _Saved(Table):
    """With how it came about."""

    set_up: dict[str, Any]
    busy_tries: int  # how many in a row have met a busy machine


def _set_up(model: LlamaModel) -> dict[str, Any]:
    """All that a table depends on."""
    placement = model.placement
    return {
        "file": model.header.identity,
        "use": [type(model).__name__, list(model.taps), placement.rollback],
        "cpu": machine.cpu_name(),
        "threads": placement.threads,
        "devices": [device.description for device in placement.devices if placement.offloaded],
        "gpu_layers": [placement.gpu_layers, placement.cpu_experts],
        "kv_type": placement.kv_type,
        "kernels": model.kernels.identity,
        "avoided": list(placement.avoided),
        "llama.cpp": runtime.build_id(),
    }


def _saved(memo: files.Memo, set_up: dict[str, Any]) -> _Saved | None:
    try:
        saved = _Saved.model_validate(memo.read())
    except ValidationError:
        return None
    return saved if saved.set_up == set_up else None


def _deserves_another_try(saved: _Saved, threads: int) -> bool:
    """If the machine was busy then, and is quiet now."""
    if not 0 < saved.busy_tries < MOST_BUSY_TRIES:
        return False
    contention = machine.watch_contention(threads)
    time.sleep(LOOK_SECONDS)
    return contention() < QUIET_CORES


def _measured(model: LlamaModel, seconds: float, static_shapes: bool) -> Costs:
    """A step at a time on the engine's thread, so that other models' replies go on."""
    started = time.perf_counter()
    steps = itertools.count(1)
    with progress_bar("Measuring") as progress:

        def turn(step: Callable[[], Any]) -> Any:
            share_of_steps = next(steps) / LEAST_STEPS
            share_of_time = (time.perf_counter() - started) / max(seconds, 1e-3)
            progress(int(99 * min(1, share_of_steps, share_of_time)), 100)
            return engine.call(step)

        return measure(model, model.vocabulary.size, seconds, static_shapes, turn)


def _costs(model: LlamaModel, seconds: float, again: bool, static_shapes: bool) -> Costs:
    set_up = _set_up(model)
    threads = model.placement.threads
    memo = files.Memo(files.cache_folder() / "profiles", set_up, VERSION)
    saved = None if again else _saved(memo, set_up)
    if saved and not _deserves_another_try(saved, threads):
        return saved.costs

    occasion = "again: the machine was busy" if saved else "on this device (once)"
    runtime.log.info("Measuring %s %s.", model.header.path.name, occasion)
    contention = machine.watch_contention(threads)
    costs = _measured(model, seconds, static_shapes)
    earlier_busy_tries = saved.busy_tries if saved else 0
    busy_tries = earlier_busy_tries + 1 if contention() > BUSY_CORES else 0
    if error := memo.write({"set_up": set_up, "busy_tries": busy_tries, **dataclasses.asdict(costs)}):
        runtime.log.warning("Cannot keep the measurements in %s: %s.", memo.path.parent, error.strerror)
    return costs


def profile_of(models: list[LlamaModel], again: bool = False) -> Profile:
    """For a target and, if there is one, its draft. Their caches must be empty."""
    placement = models[0].placement
    static_shapes = placement.offloaded and not placement.remote
    tables = [_costs(model, seconds, again, static_shapes) for model, seconds in zip(models, SECONDS)]
    # On a CPU a rebuild can be lost in the noise of the target's batches. It takes no less than the draft's.
    return Profile(
        target=dataclasses.replace(tables[0], rebuild=max(table.rebuild for table in tables)),
        draft=tables[1] if len(tables) > 1 else None,
        static_shapes=static_shapes,
        host=host_costs(models[0].vocabulary, again),
    )
