"""`load`: from a name to a running pair."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from .. import files, machine
from ..caches import disk
from ..engine.thread import engine
from ..errors import ModelError
from ..llama import runtime
from ..llama.devices import rpc
from ..llama.encoder import Encoder
from ..llama.gguf.header import Header
from ..llama.model import LlamaModel
from ..llama.opening import open_pair
from ..llama.runtime import Device
from ..models import fit
from ..models.defaults import sampling_defaults
from ..models.fallback import SetUp, working_set_up
from ..models.layout import Layout, needs, wanted_layout
from ..settings import DEFAULT_MODEL, DEFAULTS, Loading, LoadOptions, PathOrName, Settings, parse, pick
from ..smc.method import resolve
from ..system import last_words
from ..system.waiting import result_of
from ..text.templates.template import CHATML
from .choosing import Choice, choose
from .embedder import Embedder
from .llm import LLM
from .loaded import Info
from .pair import OtherDevice, Pair
from .profiles import profile_of
from .reranker import Reranker
from .sight import Sight
from .signatures import explained
from .warm_up import warm_up

# Loading options that change nothing in memory, or that count by what they name.
_NOT_IN_THE_KEY = ("system", "download", "verbose", "remeasure", "lora", "chat_template", "mmproj")


@explained
def load(model: PathOrName = DEFAULT_MODEL, draft: PathOrName | None = None, **options: Unpack[LoadOptions]) -> LLM:
    """Load a named pair, or a target and a draft. Settings of `chat` become the defaults of its replies.

    model: A name that `edge-smcsd list` shows, with its set-up; owner/repo:QUANT on the Hub; or a GGUF file.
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
    return Prepared(model, draft, options).load(device, prompt_folder)


class Prepared:
    """Models that are found and vetted, with all their options, and not yet in memory."""

    def __init__(self, model: PathOrName, draft: PathOrName | None, options: LoadOptions) -> None:
        given = parse(LoadOptions, options)
        resolve(pick(Settings, given))
        engine.start()
        last_words.prepare()
        template = _given_template(given.get("chat_template"))  # before any download
        drafting = None if draft is None else os.fspath(draft)
        download = given.get("download", True)
        self._choice = choose(os.fspath(model), drafting, download, given.get("lora"), given.get("mmproj"))
        found = self._choice.found
        self._given = found.fixed_options | given
        self._effective = DEFAULTS | found.options | given
        self._template = (
            template or _given_template(found.options.get("chat_template")) or _own_template(self._choice.target)
        )

    @cached_property
    def memory_key(self) -> str:
        """The same for names that differ only in how they answer. One loaded model can serve them all."""
        loading = {name: value for name, value in pick(Loading, self._effective).items() if name not in _NOT_IN_THE_KEY}
        own_name = self._choice.found.name if self._choice.target.pools else None  # those are small, and not shared
        projector = self._choice.projector
        headers = [*self._choice.headers, *([projector.header] if projector else [])]
        return files.digest(([header.identity for header in headers], loading, self._template, own_name))

    def sharing(self, other: LLM) -> LLM:
        """On the models of one with the same `memory_key`. Closing either closes both."""
        return self._named(other.pair)

    def _named(self, pair: Pair) -> LLM:
        options = self._effective
        info = replace(pair.info, name=self._choice.found.name, system=options["system"], think=options.get("think"))
        return LLM(pair, sampling_defaults(self._choice.target) | pick(Settings, self._given), info=info)

    def load(self, device: OtherDevice | None = None, prompt_folder: Path | None = None) -> LLM:
        choice = self._choice
        runtime.set_verbose(self._effective["verbose"])
        workers = _workers(self._effective["rpc"])
        if choice.target.pools:
            return LLM(_pooling(choice, _set_up(choice, self._given, workers=[])), defaults={})
        set_up = _set_up(choice, self._given, workers)

        warming = engine.post(warm_up)  # while llama.cpp reads the files
        with ExitStack() as undo:
            models = []
            for opened in open_pair(set_up.layout.target, set_up.layout.draft, set_up.placement, workers):
                models.append(opened)
                undo.callback(engine.call, opened.close)  # the engine may be measuring it
            memory = needs(set_up.layout, set_up.placement.devices)
            first_local = 1 if workers else 0
            fit.promise(models[first_local:], memory[first_local:])
            info = replace(
                _info(choice, set_up, str(models[0].kernels), offloaded=models[0].placement.offloaded),
                draft=models[1].header.path if len(models) > 1 else None,
                parallel=set_up.placement.parallel,
                memory=sum(one.held for one in memory),
                speculates=True,
                chat_template=self._template,
                head=set_up.layout.head,
            )
            _warn(info.notices)
            result_of(warming)
            remeasure = self._effective["remeasure"]
            profile = device.profile(has_draft=len(models) > 1) if device else profile_of(models, remeasure)
            disk_limit = int(self._effective["disk_cache"] * 1e9)
            quota = disk.shared_quota(prompt_folder or disk.folder(), disk_limit) if disk_limit else None
            sight = _sight(set_up, models[0], quota)
            llm = self._named(Pair(info, models, profile, quota, device, sight))
            undo.pop_all()
        return llm


def _sight(set_up: SetUp, target: LlamaModel, quota: disk.Quota | None) -> Sight | None:
    layout = set_up.layout
    return Sight(layout.projector, target, set_up.placement, layout.image_tokens, quota) if layout.projector else None


def _workers(given: str | Sequence[str] | None) -> list[Device]:
    if not given:
        return []
    endpoints = [part.strip() for part in given.split(",")] if isinstance(given, str) else list(given)
    return rpc.worker_devices(endpoints)


def _set_up(choice: Choice, given: dict[str, Any], workers: Sequence[Device]) -> SetUp:
    """The best that fits into memory and does not crash, with a notice of each option that it cannot honour."""
    name = choice.found.name
    gpus = runtime.gpus()
    wanted = wanted_layout(choice.headers, choice.found.ctx, given, choice.projector)
    wanted = replace(wanted, remote_target=bool(workers))
    notices = []
    asked = given.get("ctx") or choice.found.set_up.get("ctx", 0)
    if wanted.window < asked:
        notices.append(f"{name} was trained on {wanted.window} tokens, so that is its context, not {asked}.")
    if given.get("gpu_layers") and not gpus and not workers:
        notices.append("This llama.cpp sees no GPU, so --gpu-layers has no effect; `edge-smcsd doctor` says why.")

    def fitted(layout: Layout, devices: Sequence[Device]) -> fit.Fitted:
        if not layout.target.pools:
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


def _info(choice: Choice, set_up: SetUp, kernels: str, offloaded: bool) -> Info:
    """As it is for a model that writes no text."""
    layout = set_up.layout
    return Info(
        name=choice.found.name,
        target=layout.target.path,
        draft=None,
        ctx=layout.window,
        threads=set_up.placement.threads,
        gpu_layers=layout.gpu_layers if offloaded else 0,
        kv_type=layout.kv_type,
        kernels=kernels,
        parallel=1,
        memory=layout.target.size,
        speculates=False,
        chat_template=None,
        system=None,
        notices=(*choice.notices, *set_up.notices),
        adapters=layout.target.adapters,
        projector=layout.projector.header.path if layout.projector else None,
        inputs=("text", *(layout.projector.kinds if layout.projector else ())),
    )


def _pooling(choice: Choice, set_up: SetUp) -> Embedder | Reranker:
    encoder = Encoder(choice.target, set_up.placement)
    info = _info(choice, set_up, str(encoder.kernels), offloaded=set_up.placement.offloaded)
    _warn(info.notices)
    return Reranker(info, encoder) if choice.target.ranks else Embedder(info, encoder)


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
