"""The devices that can be simulated: four from published figures, and any that `doctor --check` has reported on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from ... import files
from ...api.profiles import Table
from ...errors import InputError
from ...planning.costs import Costs

REBUILD = 1.2e-3  # seconds, as a graph of 28 layers took on a Xeon
VOCABULARY = 152_000  # Qwen's
LARGEST_VOCABULARY = 1_000_000
ASSUMED_REBUILD = f"a rebuild of a graph takes {1e3 * REBUILD:g} ms"
ASSUMED_VOCABULARY = f"the vocabulary has {VOCABULARY:,} tokens"


@dataclass(frozen=True)
class Device:
    name: str
    source: str  # of its costs
    target: Costs
    draft: Costs | None
    on_gpu: bool
    vocabulary_size: int
    assumed: tuple[str, ...]  # all that is not from that source


@dataclass(frozen=True)
class _Published:
    """In milliseconds a batch, by rows."""

    source: str
    known: dict[int, float]
    assumed: dict[int, float]
    draft_step: float  # assumed, for one row


PUBLISHED = {
    "rtx3090": _Published(
        "an 8B Q4_0 model on an RTX 3090, from llama.cpp's pull request 15802",
        known={1: 6.4, 2: 7.1, 4: 8.5, 8: 13.7},
        assumed={16: 14.5, 32: 16.5},
        draft_step=1.5,
    ),
    "m2-ultra": _Published(
        "Qwen2.5-Coder-7B Q8_0 on an M2 Ultra, from llama.cpp's benches/mac-m2-ultra",
        known={1: 12.8, 2: 15.1, 4: 18.3, 8: 31.4, 16: 49.8, 32: 52.4},
        assumed={},
        draft_step=2.5,
    ),
    "dgx-spark": _Published(
        "Qwen2.5-Coder-7B Q8_0 on a DGX Spark, from llama.cpp's benches/dgx-spark",
        known={1: 34.4, 2: 37.0, 4: 38.4, 8: 41.2, 16: 48.2, 32: 54.3},
        assumed={},
        draft_step=3.5,
    ),
    "orin-nano": _Published(
        "Gemma4-E4B on an Orin Nano, from llama.cpp's pull request 28285",
        known={1: 67.6, 2: 58.7, 4: 59.3, 8: 60.7},
        assumed={16: 64.0, 32: 75.0},
        draft_step=7.0,
    ),
}


def _costs(milliseconds: dict[int, float], factor: float = 1.0) -> Costs:
    seconds = tuple(factor * time / 1e3 for time in milliseconds.values())
    return Costs(tuple(milliseconds), seconds, prompt_row=seconds[-1] / max(milliseconds), rebuild=REBUILD)


def _published(name: str) -> Device:
    figures = PUBLISHED[name]
    table = figures.known | figures.assumed
    return Device(
        name=name,
        source=figures.source,
        target=_costs(table),
        draft=_costs(table, factor=figures.draft_step / table[1]),
        on_gpu=True,
        vocabulary_size=VOCABULARY,
        assumed=(
            f"a draft's step takes {figures.draft_step:g} ms, and grows with its rows as the target's batch does",
            *(f"{rows} rows take {time:g} ms" for rows, time in figures.assumed.items()),
            "other sizes lie on straight lines, and context adds nothing",
            ASSUMED_REBUILD,
            ASSUMED_VOCABULARY,
        ),
    )


class _Tables(BaseModel):
    target: Table
    draft: Table | None
    static_shapes: bool


class _Model(BaseModel):
    vocabulary: int | None = Field(default=None, ge=1, le=LARGEST_VOCABULARY)


class _Report(BaseModel):
    version: Literal[1]
    costs: _Tables
    models: list[_Model] = Field(min_length=1)


def _reported(path: Path) -> Device:
    try:
        report = _Report.model_validate(files.read_json(path))
    except ValidationError as invalid:
        first = invalid.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise InputError(f"{path} is not a report of `doctor --check --json`: {place}: {first['msg']}") from None
    tables = report.costs
    vocabulary_size = report.models[0].vocabulary
    has_rebuild = "rebuild" in tables.target.model_fields_set

    def costs(table: Table) -> Costs:
        return table.costs if has_rebuild else replace(table.costs, rebuild=REBUILD)

    assumed = ["its host is as fast as this one"]
    if not has_rebuild:
        assumed.append(ASSUMED_REBUILD)
    if vocabulary_size is None:
        assumed.append(ASSUMED_VOCABULARY)
    return Device(
        name=path.name,
        source="its report",
        target=costs(tables.target),
        draft=costs(tables.draft) if tables.draft else None,
        on_gpu=tables.static_shapes,
        vocabulary_size=vocabulary_size or VOCABULARY,
        assumed=tuple(assumed),
    )


def device_named(name: str) -> Device:
    if name in PUBLISHED:
        return _published(name)
    path = Path(name).expanduser()
    if not path.exists():
        known = ", ".join(PUBLISHED)
        raise InputError(f"--simulate takes one of {known}, or a report of `doctor --check --json`; not {name!r}")
    return _reported(path)
