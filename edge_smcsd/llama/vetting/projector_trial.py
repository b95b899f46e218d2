"""Run a projector in a child process first. Only encoding shows all that would abort llama.cpp."""

import io
import os
import sys
import wave
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...errors import EdgeError, ModelError
from ...media.medium import AUDIO, IMAGE, Medium
from .. import runtime
from ..child import refuse
from ..gguf.header import Header, read_header
from ..gguf.projector import ProjectorFile
from ..projector import Chunk, Part, Projector
from ..weights import Placement, Weights, kernels_for
from .trial import try_out

TOKENS = 64  # of the picture that is tried
SAMPLE_RATE = 16_000
_PLAIN = "plain"
_OURS = "ours"


def _ever_safer(wanted: Placement) -> Iterator[tuple[Placement, str]]:
    """Each with what it goes without."""
    yield wanted, ""
    on_cpu = replace(wanted, devices=(), gpu_layers=0)
    if wanted.offloaded:
        yield on_cpu, "the GPU"
    if kernels_for(on_cpu).plugin:
        yield replace(on_cpu, kernels=False), "the GPU and our kernels" if wanted.offloaded else "our kernels"


def _way(placement: Placement) -> list[str]:
    """The child's arguments. The last is only there to tell the records of different kernels apart."""
    if placement.offloaded:
        return [placement.devices[0].name, str(placement.threads), placement.devices[0].description]
    kernels = kernels_for(placement)
    return [_OURS if kernels.plugin else _PLAIN, str(placement.threads), str(kernels.identity)]


def working_placement(target: Header, file: ProjectorFile, wanted: Placement) -> Placement:
    """The best on which it survives. That is remembered."""
    paths = [target.path, file.header.path]
    subject = f"{file.header.path.name} as a projector of {target.path.name}"
    failures: list[ModelError] = []
    for placement, given_up in _ever_safer(wanted):
        try:
            try_out(__name__, paths, subject, "the two do not fit, or one is damaged", _way(placement))
        except ModelError as error:
            failures.append(error)
            continue
        if failures:
            runtime.log.warning("%s fails its trial with %s, and so runs without.", file.header.path.name, given_up)
        return placement
    raise failures[-1]


def _silence() -> Medium:
    stored = io.BytesIO()
    with wave.open(stored, "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes(bytes(2 * SAMPLE_RATE))
    return Medium(kind=AUDIO, data=stored.getvalue(), name="a second of silence")


def _run(target: str, path: str, way: str, threads: str, _: str) -> None:
    from PIL import Image

    weights = Weights(read_header(Path(target)), Placement(window=64, threads=1, kernels=False, simulated=True))
    devices = tuple(gpu for gpu in runtime.gpus() if gpu.name == way)
    placement = Placement(window=64, threads=int(threads), gpu_layers=-1, devices=devices, kernels=way == _OURS)
    file = ProjectorFile(read_header(Path(path)))
    projector = Projector(file, weights, placement, TOKENS)
    parts: list[Part] = []
    if IMAGE in file.kinds:
        parts += projector.picture_parts(Image.new("RGB", (256, 256), "grey"), "a grey square")
    if AUDIO in file.kinds:
        parts += projector.sound_parts(_silence())
    for chunk in {part.kind: part for part in parts if isinstance(part, Chunk)}.values():
        projector.encode(chunk)


if __name__ == "__main__":
    try:
        _run(*sys.argv[1:])
    except EdgeError as error:
        refuse(error)
    os._exit(0)  # nothing was freed
