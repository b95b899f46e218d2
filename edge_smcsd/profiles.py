"""Cost tables, measured once for each file and set-up, and kept in versioned files."""

import dataclasses
import hashlib
import math
from pathlib import Path
from typing import Any

from . import files, machine
from .engine import engine
from .llama import runtime
from .llama.model import LlamaModel
from .llama.trial import file_identity
from .smc.costs import Costs, Profile
from .smc.measure import measure

VERSION = 1
TARGET_SECONDS, DRAFT_SECONDS = 5.0, 1.5


def _set_up(model: LlamaModel) -> dict[str, Any]:
    placement = model.placement
    return {
        "file": file_identity(model.header.path),
        "cpu": machine.cpu_name(),
        "threads": placement.threads,
        "devices": [device.description for device in placement.devices if placement.offloaded],
        "gpu_layers": placement.gpu_layers,
        "kv_type": placement.kv_type,
        "kernels": model.kernels.instruction_set,
        "llama.cpp": runtime.build_id(),
    }


def _stored(path: Path, set_up: dict[str, Any]) -> Costs | None:
    content = files.read_versioned(path, VERSION) or {}
    try:
        rows, seconds = tuple(map(int, content["rows"])), tuple(map(float, content["seconds"]))
        rates = {name: float(content[name]) for name in ("attention", "prompt_row", "fetch")}
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    ordered = len(rows) == len(seconds) > 1 and rows[0] == 1 and list(rows) == sorted(set(rows)) and rows[-1] <= 512
    sane = ordered and min(seconds) > 0 and all(0 <= x < math.inf for x in (*seconds, *rates.values()))
    return Costs(rows, seconds, **rates) if sane and content.get("set_up") == set_up else None


def _costs(model: LlamaModel, seconds: float, again: bool, steady: bool) -> Costs:
    set_up = _set_up(model)
    path = files.cache_folder() / "profiles" / f"{hashlib.sha256(repr(set_up).encode()).hexdigest()[:16]}.json"
    if not again and (costs := _stored(path, set_up)):
        return costs
    runtime.log.info("Measuring %s on this device (once).", model.header.path.name)
    costs = engine.call(lambda: measure(model, seconds, steady))
    try:
        files.write_versioned(path, VERSION, {"set_up": set_up, **dataclasses.asdict(costs)})
    except OSError as error:
        runtime.log.warning("Cannot keep the measurements in %s: %s.", path.parent, error.strerror)
    return costs


def profile_of(models: list[LlamaModel], again: bool = False) -> Profile:
    """For a target and, if there is one, its draft. Their caches must be empty."""
    if not models[0].can_rewind:
        return Profile(Costs((1, 2), (1.0, 2.0)))  # it only ever runs plain, so nothing is planned from this
    placement = models[0].placement
    steady = placement.offloaded and not any(device.name.startswith("RPC") for device in placement.devices)
    tables = [_costs(model, seconds, again, steady) for model, seconds in zip(models, (TARGET_SECONDS, DRAFT_SECONDS))]
    return Profile(tables[0], tables[1] if len(tables) > 1 else None, steady)
