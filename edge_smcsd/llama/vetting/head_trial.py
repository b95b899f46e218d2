"""Run a head with its target in a child process first: only a real batch shows all the misfits that abort llama.cpp."""

import os
import sys
from pathlib import Path

from ... import machine
from ...caches.model import Row
from ...errors import ModelError
from ..child import refuse
from ..gguf.header import Header, read_header
from ..opening import open_head, open_model
from ..weights import Placement
from .trial import try_out


def vet_head(target: Header, head: Header) -> None:
    subject = f"{head.path.name} as a head of {target.path.name}"
    try_out(__name__, [target.path, head.path], subject, "the two do not fit, or one is damaged")


def _run(target_header: Header, head_header: Header) -> None:
    placement = Placement(window=64, threads=machine.default_threads(), kernels=False, mapped=True)
    target = open_model(target_header, placement, mtp=not head_header.sidecar)
    head = open_head(head_header, target)
    target.run([Row(token=0, position=0, sequences=[0], wants_logits=True)])
    assert target.states is not None
    for wanted in (False, True):
        head.run([Row(token=0, position=head.held(0), sequences=[0], wants_logits=wanted, state=target.states[0])])


if __name__ == "__main__":
    try:
        _run(*(read_header(Path(name)) for name in sys.argv[1:]))
    except (ModelError, ValueError) as error:
        refuse(error)
    os._exit(0)  # nothing was freed
