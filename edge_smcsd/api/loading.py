"""`load`: from a name to a running pair."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from .. import files, machine
from ..engine.thread import engine
from ..engine.warm_up import warm_up
from ..errors import ModelError
from ..llama import rpc as workers
from ..llama import runtime
from ..llama.header import Header, read_header
from ..llama.model import LlamaModel, Placement
from ..llama.pairing import mismatch
from ..llama.trial import vet
from ..models import drafts, fit
from ..models.found import Found
from ..models.resolve import pair
from ..settings import DEFAULT_MODEL, DEFAULTS, LoadOptions, Settings, parse, pick, resolve
from ..text.template import CHATML
from .llm import LLM, Info
from .profiles import UNPLANNED, profile_of
from .signatures import explained

PathOrName = str | os.PathLike[str]


@explained
def load(model: PathOrName = DEFAULT_MODEL, draft: PathOrName | None = None, **options: Unpack[LoadOptions]) -> LLM:
    """Load a named pair, or a target and a draft. Settings of `chat` become the defaults of its replies.

    model: A pair from models.txt, a model that `edge-smcsd list` shows, owner/repo:QUANT on the Hub, or a GGUF file.
    draft: The same, or "none"; by default the pair's own, or the best on the disk.
    """
    given = parse(LoadOptions, options)
    chosen, settings = DEFAULTS | given, pick(Settings, given)
    resolve(settings)
    engine.start()
    runtime.set_verbose(chosen["verbose"])
    template, rpc, ctx = _template(chosen["chat_template"]), chosen["rpc"], given.get("ctx")
    endpoints = [part.strip() for part in rpc.split(",")] if isinstance(rpc, str) and rpc else list(rpc or ())
    remote = workers.worker_devices(endpoints) if endpoints else []

    found, found_draft = pair(os.fspath(model), None if draft is None else os.fspath(draft), chosen["download"])
    notices = list(found.notices)
    target = _usable(found)
    draft_header = _draft_for(target, found_draft, draft is None and not found.paired, notices)
    gpus = runtime.gpus()
    layout = fit.wanted_layout(list(filter(None, [target, draft_header])), found.ctx, given)
    if ctx and layout.window < ctx:
        notices.append(f"{found.name} was trained on {layout.window} tokens, so that is its context, not {ctx}.")
    if given.get("gpu_layers") and not gpus and not remote:
        notices.append("This llama.cpp sees no GPU, so --gpu-layers has no effect; `edge-smcsd doctor` says why.")
    layout, retreat = fit.fit(replace(layout, remote_target=bool(remote)), set(given), machine.available_memory(), gpus)
    notices += filter(None, [retreat])

    placement = Placement(
        layout.window,
        chosen["threads"] or machine.default_threads(),
        layout.kv_type,
        layout.gpu_layers,
        tuple(gpus),
        chosen["kernels"] == "auto",
        chosen["parallel"],
    )
    with ExitStack() as undo:
        models = _open(layout, placement, remote, undo)
        if not models[-1].cache.speculates:
            outcome = "only the context drafts" if models[1:] else "it runs plain"
            notices.append(f"{models[-1].header.path.name} is recurrent or hybrid and cannot go back, so {outcome}.")
            if models[1:]:
                models.pop().close()
        for notice in notices:
            runtime.log.warning("%s", notice)
        warm_up()
        info = Info(
            name=found.name,
            target=target.path,
            draft=models[1].header.path if len(models) > 1 else None,
            ctx=layout.window,
            threads=placement.threads,
            gpu_layers=layout.gpu_layers if models[0].placement.offloaded else 0,
            kv_type=layout.kv_type,
            kernels=str(models[0].kernels),
            parallel=placement.parallel,
            memory=sum(m.header.size + fit.kv_bytes(m.header, m.window, layout.kv_type) for m in models),
            speculates=models[0].cache.speculates,
            chat_template=template or _own_template(target),
            system=given.get("system", found.system),
            notices=tuple(notices),
        )
        profile = profile_of(models, chosen["remeasure"]) if info.speculates else UNPLANNED
        llm = LLM(info, models, profile, {**found.settings, **settings})
        undo.pop_all()
    return llm


def _template(given: PathOrName | None) -> str | None:
    if given is None:
        return None
    text = os.fspath(given)
    return CHATML if text == "chatml" else text if "{{" in text else files.read_text(Path(text).expanduser())


def _own_template(header: Header) -> str | None:
    template = header.metadata.get("tokenizer.chat_template")
    return template if isinstance(template, str) and template else None


def _usable(found: Found) -> Header:
    if found.problem:
        raise ModelError(f"{found.name} {found.problem}")
    header = read_header(found.path)
    if header.other_purpose:
        raise ModelError(f"{found.path} is {header.other_purpose}")
    try:
        vet(header.path)
    except ModelError as error:
        if found.owner == "Ollama":
            advice = f"Some of Ollama's files run only there; pull a GGUF of {found.name} from the Hub"
            raise ModelError(f"{error}. {advice}") from None
        raise
    return header


def _draft_for(target: Header, given: Found | None, choose: bool, notices: list[str]) -> Header | None:
    if given is None and choose:
        given = next(iter(drafts.candidates(target)), None)
        notices += filter(None, [f"Drafting with {given.name}." if given else drafts.advice(target)])
    if given is None:
        return None
    header = _usable(given)
    if difference := mismatch(target, header):
        raise ModelError(f"{header.path} cannot draft for {target.path}: {difference}")
    return header


def _open(layout: fit.Layout, placement: Placement, remote: list[runtime.Device], undo: ExitStack) -> list[LlamaModel]:
    models = [LlamaModel(layout.target, replace(placement, devices=(*remote, *placement.devices)))]
    undo.callback(engine.call, models[0].close)  # the engine may be measuring it
    if layout.draft and models[0].cache.speculates:
        models.append(LlamaModel(layout.draft, replace(placement, window=fit.window_of(layout.draft, layout.window))))
        undo.callback(engine.call, models[1].close)
    return models
