"""Cost tables, measured once for each file and set-up, and kept in versioned files."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import files, machine
from ..engine.thread import engine
from ..llama import runtime
from ..llama.model import LlamaModel
from ..planning.costs import Costs, Profile
from ..planning.measure import LEAST_STEPS, measure
from ..progress import progress_bar

VERSION = 4
SECONDS = (5.0, 1.5)  # to measure the target, and the draft
# Cores that other programs take from our threads. A machine must be quieter to be measured again than to count as busy.
BUSY_CORES, QUIET_CORES = 0.4, 0.2
LOOK_SECONDS = 0.25
MOST_BUSY_TRIES = 3  # in a row; then the load is taken to come with the work, as a local RPC worker's does


def _set_up(model: LlamaModel) -> dict[str, Any]:
    placement = model.placement
    return {
        "file": files.identity(model.header.path),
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


def _stored(path: Path, set_up: dict[str, Any]) -> tuple[Costs | None, int]:
    """The table, and how many tries in a row have met a busy machine."""
    content = files.read_versioned(path, VERSION) or {}
    try:
        rows, seconds = tuple(map(int, content["rows"])), tuple(map(float, content["seconds"]))
        rates = {name: float(content[name]) for name in ("attention", "prompt_row", "fetch", "checkpoint", "short")}
        busy_tries, rollback = int(content["busy_tries"]), int(content["rollback"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None, 0
    ordered = len(rows) == len(seconds) > 1 and rows[0] == 1 and list(rows) == sorted(set(rows)) and rows[-1] <= 512
    sane = ordered and min(seconds) > 0 and all(0 <= x < math.inf for x in (*seconds, *rates.values()))
    return (
        (Costs(rows, seconds, rollback=rollback, **rates), busy_tries)
        if sane and content.get("set_up") == set_up
        else (None, 0)
    )


def _quiet(threads: int) -> bool:
    contention = machine.watch_contention(threads)
    time.sleep(LOOK_SECONDS)
    return contention() < QUIET_CORES


def _costs(model: LlamaModel, seconds: float, again: bool, static_shapes: bool) -> Costs:
    set_up, name, threads = _set_up(model), model.header.path.name, model.placement.threads
    path = files.cache_folder() / "profiles" / f"{files.digest(set_up)}.json"
    costs, busy_tries = (None, 0) if again else _stored(path, set_up)
    if costs and not (0 < busy_tries < MOST_BUSY_TRIES and _quiet(threads)):
        return costs
    runtime.log.info("Measuring %s %s.", name, "again: the machine was busy" if costs else "on this device (once)")
    contention = machine.watch_contention(threads)
    with progress_bar("Measuring") as progress:
        started, steps = time.perf_counter(), itertools.count(1)

        def turn(step: Callable[[], Any]) -> Any:
            progress(
                int(99 * min(1, next(steps) / LEAST_STEPS, (time.perf_counter() - started) / max(seconds, 1e-3))), 100
            )
            return engine.call(step)

        costs = measure(model, model.vocabulary.size, seconds, static_shapes, turn)
    busy_tries = busy_tries + 1 if contention() > BUSY_CORES else 0
    try:
        files.write_versioned(path, VERSION, {"set_up": set_up, "busy_tries": busy_tries, **dataclasses.asdict(costs)})
    except OSError as error:
        runtime.log.warning("Cannot keep the measurements in %s: %s.", path.parent, error.strerror)
    return costs


def profile_of(models: list[LlamaModel], again: bool = False) -> Profile:
    """For a target and, if there is one, its draft. Their caches must be empty."""
    placement = models[0].placement
    static = placement.offloaded and not any(device.name.startswith("RPC") for device in placement.devices)
    target, *draft = (_costs(model, seconds, again, static) for model, seconds in zip(models, SECONDS))
    return Profile(target, draft[0] if draft else None, static)
