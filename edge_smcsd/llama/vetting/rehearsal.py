"""Run a model's real paths in a child process, once for each set-up, before they can bring this process down."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ... import files
from ...caches.model import Row
from ...errors import ModelError
from ...planning.measure import PROMPT_ROWS
from .. import build, child, runtime
from ..encoder import Encoder
from ..gguf.adapter import adapters_in
from ..gguf.header import Header, read_header
from ..kernels.compile import source_digest
from ..model import LlamaModel
from ..opening import open_pair
from ..weights import Placement, kernels_for

VERSION = 1
FEW_ROWS = 4
LEAST_SECONDS = 600
SLOWEST_BYTES_PER_SECOND = 5e6  # to read the files from a memory card, and a prompt on a small board
_STAGE = "stage: "


@dataclass(frozen=True)
class Crash:
    cause: str
    stage: str = "starting"  # what the child was doing
    in_draft: bool = False


def folder() -> Path:
    """What happened with this build, CPU and kernels. Deleting it has every model rehearsed again."""
    return files.cache_folder() / "rehearsals" / files.digest((build.fingerprint(), source_digest()))


def key_of(headers: Sequence[Header], placement: Placement) -> object:
    """All that chooses the code that runs. Sizes do not, and they change with the free memory."""
    devices = [device.description for device in placement.devices if placement.offloaded]
    return {
        "files": [header.identity for header in headers],
        "devices": devices,
        "shared with the CPU": (placement.uses_cpu, placement.cpu_experts > 0),
        "kernels": kernels_for(placement).identity,
        "avoided": placement.avoided,
        "kv_type": placement.kv_type,
        "simulated": placement.simulated,
        "rolls back": placement.rollback > 0,
    }


def rehearse(headers: Sequence[Header], placement: Placement) -> Crash | None:
    """For a model and perhaps its draft. A crash and a success are remembered; an ordinary error is raised."""
    memo = files.Memo(folder(), key_of(headers, placement), VERSION)
    try:
        saved = memo.read()["crash"]
        return Crash(**saved) if saved else None
    except (KeyError, TypeError):
        pass
    if not placement.simulated:
        runtime.log.info("Trying %s on this device (once).", headers[0].path.name)
    crash = _in_child(headers, placement)
    memo.write({"crash": asdict(crash) if crash else None})
    return crash


def _in_child(headers: Sequence[Header], placement: Placement) -> Crash | None:
    arguments = asdict(placement)
    arguments["devices"] = [device.name for device in placement.devices]
    arguments["kernels"] = bool(kernels_for(placement).plugin)  # what could not be had here is not sought again there
    models = [json.dumps([str(header.path.absolute()), *map(str, header.adapters)]) for header in headers]
    seconds = LEAST_SECONDS + sum(header.size for header in headers) / SLOWEST_BYTES_PER_SECOND
    try:
        done = child.run_module(__name__, json.dumps(arguments), *models, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return _at_last_stage(f"no answer in {seconds / 60:.0f} minutes", late.stdout)
    if done.returncode == 0:
        return None
    if cause := child.crash_of(done):
        return _at_last_stage(cause, done.stdout)
    if done.returncode == child.REFUSED:
        raise ModelError(child.last_words(done))
    raise ModelError(f"cannot check {headers[0].path}: {child.failure_of(done)}")


def _at_last_stage(cause: str, output: bytes | None) -> Crash:
    lines = (output or b"").decode(errors="replace").splitlines()
    stages = [json.loads(line.removeprefix(_STAGE)) for line in lines if line.startswith(_STAGE)]
    return Crash(cause, **stages[-1]) if stages else Crash(cause)


# The rest is the child's.


def _begin(stage: str, in_draft: bool = False) -> None:
    print(_STAGE + json.dumps({"stage": stage, "in_draft": in_draft}), flush=True)


def _tokens(count: int, vocabulary_size: int) -> list[int]:
    """Equal tokens would all choose the same experts."""
    return random.Random(count).choices(range(vocabulary_size), k=count)


def _decode(model: LlamaModel, is_draft: bool) -> None:
    def chain(sequence: int, start: int, count: int, wants_logits: bool = True) -> list[Row]:
        tokens = _tokens(count, model.vocabulary.size)
        return [Row(token, start + i, [sequence], wants_logits) for i, token in enumerate(tokens)]

    prompt = min(PROMPT_ROWS, model.cells // 4)
    batches = {
        "reading a prompt": chain(0, 0, prompt, wants_logits=False),
        "decoding one row": chain(0, prompt, 1),
        "decoding a few rows": chain(0, prompt + 1, FEW_ROWS),
        "decoding two sequences": chain(1, 0, FEW_ROWS) + chain(2, 0, FEW_ROWS),
    }
    for stage, rows in batches.items():
        _begin(stage, is_draft)
        model.run(rows)
    for sequence in (0, 1, 2):  # a head may use its target's cells
        model.trim(sequence, 0)


def _embed(encoder: Encoder, window: int) -> None:
    for stage, rows in (
        ("embedding one row", 1),
        ("embedding a few rows", FEW_ROWS),
        ("embedding a text", PROMPT_ROWS),
    ):
        _begin(stage)
        encoder.pooled([_tokens(min(rows, window), encoder.vocabulary.size)])


def perform(headers: Sequence[Header], placement: Placement) -> None:
    """A simulated model is only opened. Nothing is freed."""
    target = headers[0]
    draft = headers[1] if headers[1:] else None
    _begin("loading")
    if target.pools:
        _embed(Encoder(target, placement), placement.window)
        return
    opening = open_pair(target, draft, placement)
    models = [next(opening)]
    if draft:
        _begin("loading", in_draft=True)
        models.append(next(opening))
    if placement.simulated:
        return
    for model in models:
        _decode(model, is_draft=model is not models[0])


def _placement_from(text: str) -> Placement:
    given = json.loads(text)
    given["devices"] = tuple(gpu for gpu in runtime.gpus() if gpu.name in given["devices"])
    given["avoided"] = tuple(given["avoided"])
    return Placement(**given)


def _header_from(text: str) -> Header:
    path, *adapters = json.loads(text)
    return replace(read_header(Path(path)), adapters=adapters_in(adapters))


if __name__ == "__main__":
    try:
        perform(list(map(_header_from, sys.argv[2:])), _placement_from(sys.argv[1]))
    except ModelError as error:
        child.refuse(error)
    os._exit(0)
