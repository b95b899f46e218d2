"""`load`: from a name to a running pair."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from .. import files, machine
from ..caches import disk
from ..engine.thread import engine
from ..errors import ModelError
from ..llama import last_words, runtime
from ..llama.devices import rpc
from ..llama.encoder import Encoder
from ..llama.gguf.header import Header
from ..llama.opening import open_pair
from ..llama.runtime import Device
from ..models import fit
from ..models.defaults import sampling_defaults
from ..models.fallback import SetUp, working_set_up
from ..models.layout import Layout, needs, wanted_layout
from ..settings import DEFAULT_MODEL, DEFAULTS, LoadOptions, Settings, parse, pick
from ..smc.method import resolve
from ..text.templates.template import CHATML
from .choosing import Choice, choose
from .embedder import Embedder
from .llm import LLM
from .loaded import Info
from .pair import OtherDevice, Pair
from .profiles import profile_of
from .signatures import explained
from .warm_up import warm_up

PathOrName = str | os.PathLike[str]


@explained
def load(model: PathOrName = DEFAULT_MODEL, draft: PathOrName | None = None, **options: Unpack[LoadOptions]) -> LLM:
    """Load a named pair, or a target and a draft. Settings of `chat` become the defaults of its replies.

    model: A pair from models.txt, a model that `edge-smcsd list` shows, owner/repo:QUANT on the Hub, or a GGUF file.
    draft: The same, or "none"; by default the pair's own, or the best on the disk.
    """
    return load_with(model, draft, options)


def load_with(
    model: PathOrName,
    draft: PathOrName | None,
    options: LoadOptions,
    *,
    device: OtherDevice | None = None,
    prompt_folder: Path | None = None,
) -> LLM:
    """Measurements may give a device to simulate, and a folder that keeps their prompts apart from the user's."""
    given = parse(LoadOptions, options)
    effective = DEFAULTS | given
    settings = pick(Settings, given)
    resolve(settings)
    engine.start()
    last_words.prepare()
    runtime.set_verbose(effective["verbose"])
    template = _given_template(effective["chat_template"])
    workers = _workers(effective["rpc"])

    choice = choose(os.fspath(model), None if draft is None else os.fspath(draft), effective["download"])
    if choice.target.embeds:
        return LLM(_embedder(choice.found.name, _set_up(choice, given, workers=[])), defaults={})
    set_up = _set_up(choice, given, workers)
    notices = (*choice.notices, *set_up.notices)

    warming = engine.post(warm_up)  # while llama.cpp reads the files
    with ExitStack() as undo:
        models = []
        for opened in open_pair(set_up.layout.target, set_up.layout.draft, set_up.placement, workers):
            models.append(opened)
            undo.callback(engine.call, opened.close)  # the engine may be measuring it
        memory = needs(set_up.layout, set_up.placement.devices)
        first_local = 1 if workers else 0
        fit.promise(models[first_local:], memory[first_local:])
        _warn(notices)
        warming.result()
        info = Info(
            name=choice.found.name,
            target=choice.target.path,
            draft=models[1].header.path if len(models) > 1 else None,
            ctx=set_up.layout.window,
            threads=set_up.placement.threads,
            gpu_layers=set_up.layout.gpu_layers if models[0].placement.offloaded else 0,
            kv_type=set_up.layout.kv_type,
            kernels=str(models[0].kernels),
            parallel=set_up.placement.parallel,
            memory=sum(one.held for one in memory),
            speculates=True,
            chat_template=template or _own_template(choice.target),
            system=given.get("system", choice.found.system),
            notices=notices,
            head=set_up.layout.head,
        )
        profile = device.profile(has_draft=len(models) > 1) if device else profile_of(models, effective["remeasure"])
        disk_limit = int(effective["disk_cache"] * 1e9)
        quota = disk.shared_quota(prompt_folder or disk.folder(), disk_limit) if disk_limit else None
        defaults = sampling_defaults(choice.target) | choice.found.settings | settings
        llm = LLM(Pair(info, models, profile, quota, device), defaults)
        undo.pop_all()
    return llm


def _workers(given: str | Sequence[str] | None) -> list[Device]:
    if not given:
        return []
    endpoints = [part.strip() for part in given.split(",")] if isinstance(given, str) else list(given)
    return rpc.worker_devices(endpoints)


def _set_up(choice: Choice, given: dict[str, Any], workers: Sequence[Device]) -> SetUp:
    """The best that fits into memory and does not crash, with a notice of each option that it cannot honour."""
    name = choice.found.name
    gpus = runtime.gpus()
    wanted = replace(wanted_layout(choice.headers, choice.found.ctx, given), remote_target=bool(workers))
    notices = []
    if wanted.window < given.get("ctx", 0):
        notices.append(f"{name} was trained on {wanted.window} tokens, so that is its context, not {given['ctx']}.")
    if given.get("gpu_layers") and not gpus and not workers:
        notices.append("This llama.cpp sees no GPU, so --gpu-layers has no effect; `edge-smcsd doctor` says why.")

    def fitted(layout: Layout, devices: Sequence[Device]) -> fit.Fitted:
        if not layout.target.embeds:
            return fit.fit(layout, set(given), fit.free_memory(), devices)
        if not fit.fits_now(layout):
            raise ModelError(f"{name} does not fit into the free memory; close other programs or use a smaller model")
        return fit.Fitted(layout, notice=None)

    threads = given.get("threads") or machine.default_threads()
    our_kernels = given.get("kernels") != "off"
    set_up = working_set_up(wanted, gpus, threads, our_kernels, fitted)
    return replace(set_up, notices=(*notices, *set_up.notices))


def _warn(notices: Sequence[str]) -> None:
    for notice in notices:
        runtime.log.warning("%s", notice)


def _embedder(name: str, set_up: SetUp) -> Embedder:
    layout = set_up.layout
    placement = set_up.placement
    encoder = Encoder(layout.target, placement)
    _warn(set_up.notices)
    info = Info(
        name=name,
        target=layout.target.path,
        draft=None,
        ctx=layout.window,
        threads=placement.threads,
        gpu_layers=layout.gpu_layers if placement.offloaded else 0,
        kv_type=layout.kv_type,
        kernels=str(encoder.kernels),
        parallel=1,
        memory=layout.target.size,
        speculates=False,
        chat_template=None,
        system=None,
        notices=set_up.notices,
    )
    return Embedder(info, encoder)


def _given_template(given: PathOrName | None) -> str | None:
    """It may be named, spelled out, or in a file."""
    if given is None:
        return None
    text = os.fspath(given)
    if text == "chatml":
        return CHATML
    if "{{" in text:
        return text
    return files.read_text(Path(text).expanduser())


def _own_template(header: Header) -> str | None:
    template = header.metadata.get("tokenizer.chat_template")
    return template if isinstance(template, str) and template else None
