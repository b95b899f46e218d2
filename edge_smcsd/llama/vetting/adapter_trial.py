"""Hold a LoRA adapter against its base model. A child process runs the two together, since a misfit may abort."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from ... import machine
from ...caches.model import Row
from ...errors import ModelError
from ..child import refuse
from ..encoder import Encoder
from ..gguf.adapter import Adapter
from ..gguf.header import Header, read_header
from ..opening import open_model
from ..weights import Placement
from .trial import try_out


def vet_adapter(base: Header, path: Path) -> Header:
    adapter = read_header(path)
    if adapter.metadata.get("adapter.type") != "lora":
        raise ModelError(f"{path} is not a LoRA adapter; llama.cpp's convert_lora_to_gguf.py makes one")
    if adapter.architecture != base.architecture:
        raise ModelError(f"{path} is for a {adapter.architecture} model, and {base.path.name} is {base.architecture}")
    if "adapter.alora.invocation_tokens" in adapter.metadata:
        raise ModelError(f"{path} is an activated LoRA, which is meant to start mid-text; edge-smcsd cannot do that")
    subject = f"{path.name} as an adapter of {base.path.name}"
    try_out(__name__, [base.path, path], subject, "the two do not fit, or one is damaged")
    return adapter


def _run(base: Path, adapter: Path) -> None:
    header = replace(read_header(base), adapters=(Adapter(adapter),))
    placement = Placement(window=64, threads=machine.default_threads(), kernels=False, mapped=True)
    if header.pools:
        Encoder(header, placement).pooled([[0]])
    else:
        open_model(header, placement).run([Row(token=0, position=0, sequences=[0], wants_logits=True)])


if __name__ == "__main__":
    try:
        _run(*map(Path, sys.argv[1:]))
    except ModelError as error:
        refuse(error)
    os._exit(0)  # nothing was freed
