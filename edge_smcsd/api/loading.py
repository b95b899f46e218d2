"""`load`: from a name to a running pair."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from .. import files, machine
from ..caches import disk
from ..engine.thread import engine
from ..errors import ModelError
from ..llama import last_words, runtime
from ..llama.devices import rpc as workers
from ..llama.encoder import Encoder
from ..llama.gguf.header import MTP, Header, read_header
from ..llama.gguf.pairing import is_head_of, mismatch
from ..llama.opening import open_pair
from ..llama.vetting.head_trial import vet_head
from ..llama.vetting.trial import vet
from ..models import drafts, fit
from ..models.defaults import sampling_defaults
from ..models.fallback import SetUp, working_set_up
from ..models.found import Found
from ..models.layout import Layout, needs, wanted_layout
from ..models.resolve import pair
from ..planning.costs import Profile
from ..settings import DEFAULT_MODEL, DEFAULTS, LoadOptions, Settings, parse, pick
from ..smc.method import resolve
from ..text.templates.template import CHATML
from .embedder import Embedder
from .llm import LLM
from .loaded import Info
from .pair import Pair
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
    profile: Profile | None = None,
    prompt_folder: Path | None = None,
) -> LLM:
    """Measurements may give another device's costs, and a folder that keeps their prompts apart from the user's."""
    given = parse(LoadOptions, options)
    chosen, settings = DEFAULTS | given, pick(Settings, given)
    resolve(settings)
    engine.start()
    last_words.prepare()
    runtime.set_verbose(chosen["verbose"])
    template, rpc, ctx = _template(chosen["chat_template"]), chosen["rpc"], given.get("ctx")
    endpoints = [part.strip() for part in rpc.split(",")] if isinstance(rpc, str) and rpc else list(rpc or ())
    remote = workers.worker_devices(endpoints) if endpoints else []

    found, found_draft = pair(os.fspath(model), None if draft is None else os.fspath(draft), chosen["download"])
    notices = list(found.notices)
    target, threads = _usable(found, may_embed=True), chosen["threads"] or machine.default_threads()
    gpus = runtime.gpus()
    our_kernels = chosen["kernels"] == "auto"

    def fitted(layout: Layout, devices: Sequence[runtime.Device]) -> tuple[Layout, str | None]:
        if not layout.target.embeds:
            return fit.fit(layout, set(given), fit.free_memory(), devices)
        if not fit.fits_now(layout):
            advice = "close other programs or use a smaller model"
            raise ModelError(f"{found.name} does not fit into the free memory; {advice}")
        return layout, None

    if target.embeds:
        wanted = wanted_layout([target], found.ctx, given)
        set_up = working_set_up(wanted, gpus, threads, our_kernels, fitted)
        return LLM(_embedder(found.name, set_up), defaults={})
    if target.lacks_pre_tokenizer and not target.implied_pre_tokenizer:
        notices.append(f"{found.name} names no pre-tokenizer, which may worsen its answers; get a newer file of it.")
    draft_header = _checked_draft(target, found_draft) if found_draft else None
    if draft is None and not found.paired:
        draft_header = _chosen_draft(target, found.draft, notices)
    layout = wanted_layout(list(filter(None, [target, draft_header])), found.ctx, given)
    if ctx and layout.window < ctx:
        notices.append(f"{found.name} was trained on {layout.window} tokens, so that is its context, not {ctx}.")
    if given.get("gpu_layers") and not gpus and not remote:
        notices.append("This llama.cpp sees no GPU, so --gpu-layers has no effect; `edge-smcsd doctor` says why.")

    set_up = working_set_up(replace(layout, remote_target=bool(remote)), gpus, threads, our_kernels, fitted)
    layout = set_up.layout
    placement = set_up.placement
    notices += set_up.notices

    warming = engine.post(warm_up)  # while llama.cpp reads the files
    with ExitStack() as undo:
        models = []
        for opened in open_pair(layout.target, layout.draft, placement, remote):
            models.append(opened)
            undo.callback(engine.call, opened.close)  # the engine may be measuring it
        fit.promise(models[bool(remote) :], (need := needs(layout, placement.devices))[bool(remote) :])
        for notice in notices:
            runtime.log.warning("%s", notice)
        warming.result()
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
            memory=sum(one.held for one in need),
            speculates=True,
            chat_template=template or _own_template(target),
            system=given.get("system", found.system),
            notices=tuple(notices),
            head=layout.draft.sidecar or MTP if layout.draft and layout.headed else None,
        )
        profile = profile or profile_of(models, chosen["remeasure"])
        disk_limit = int(chosen["disk_cache"] * 1e9)
        quota = disk.shared_quota(prompt_folder or disk.folder(), disk_limit) if disk_limit else None
        llm = LLM(Pair(info, models, profile, quota), defaults=sampling_defaults(target) | found.settings | settings)
        undo.pop_all()
    return llm


def _embedder(name: str, set_up: SetUp) -> Embedder:
    layout = set_up.layout
    placement = set_up.placement
    encoder = Encoder(layout.target, placement)
    for notice in set_up.notices:
        runtime.log.warning("%s", notice)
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


def _template(given: PathOrName | None) -> str | None:
    if given is None:
        return None
    text = os.fspath(given)
    return CHATML if text == "chatml" else text if "{{" in text else files.read_text(Path(text).expanduser())


def _own_template(header: Header) -> str | None:
    template = header.metadata.get("tokenizer.chat_template")
    return template if isinstance(template, str) and template else None


def _usable(found: Found, may_embed: bool = False) -> Header:
    if found.problem:
        raise ModelError(f"{found.name} {found.problem}")
    header = read_header(found.path)
    if header.other_purpose and not (may_embed and header.embeds):
        raise ModelError(f"{found.path} is {header.other_purpose}")
    try:
        vet(header.path)
    except ModelError as error:
        if found.owner == "Ollama":
            advice = f"Some of Ollama's files run only there; pull a GGUF of {found.name} from the Hub"
            raise ModelError(f"{error}. {advice}") from None
        raise
    return header


def _chosen_draft(target: Header, stored: Path | None, notices: list[str]) -> Header | None:
    for found in drafts.candidates(target, stored):
        try:
            header = _checked_draft(target, found)
        except ModelError as error:  # nobody asked for this one
            notices.append(f"Passing over {found.name}: {error}.")
            continue
        notices.append(f"Drafting with {found.name}.")
        return header
    notices.append(drafts.advice(target))
    return None


def _checked_draft(target: Header, found: Found) -> Header:
    header = read_header(found.path)
    if not (head := is_head_of(target, header)):
        _usable(found)
    if difference := mismatch(target, header):
        raise ModelError(f"{header.path} cannot draft for {target.path}: {difference}")
    if head:
        vet_head(target, header)
    return header
