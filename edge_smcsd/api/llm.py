"""A loaded pair."""

import copy
import json
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from .. import machine
from ..engine.generation import Generation
from ..engine.job import Job
from ..engine.rescoring import rescore
from ..engine.runner import Runner
from ..engine.scheduler import Scheduler
from ..engine.thread import engine
from ..errors import InputError, ModelError
from ..llama.heads import DFlash, Head
from ..llama.mapped import Mapped
from ..llama.model import LlamaModel
from ..planning.costs import Profile
from ..planning.proposer import Proposer
from ..proposers.draft_model import DraftModel
from ..proposers.head import BlockHead, DraftHead
from ..proposers.tables import Tables
from ..settings import EMBEDDING_MODEL, Settings, parse, resolve
from ..smc.method import Method
from ..smc.scoring import TokenScore
from ..smc.state import State
from ..text.prompt import Chat, Prompt, Prompter
from .archives import archive_of
from .conversation import Conversation
from .delivery import Delivery, public, surprise_of
from .reply import Embeddings, Reply, Surprise
from .signatures import explained

CLOSED = "this model has been closed"


@dataclass(frozen=True)
class Info:
    """What was loaded, and how."""

    name: str
    target: Path
    draft: Path | None
    ctx: int
    threads: int
    gpu_layers: int
    kv_type: str
    kernels: str
    parallel: int
    memory: int  # bytes of the files and the KV caches
    speculates: bool  # unless it is an embedding model
    chat_template: str | None
    system: str | None
    notices: tuple[str, ...]
    head: str | None = None  # the kind of trained head, if the draft is one


class LLM:
    """Made by `load`. Any number of threads may use it at once, and their replies share batches."""

    def __init__(
        self, info: Info, models: list[LlamaModel], profile: Profile, defaults: dict[str, Any], disk_cache: float = 0
    ) -> None:
        self.info, self.defaults, self.profile = info, defaults, profile
        self._models = models
        self._vocabulary = vocabulary = models[0].vocabulary
        self._recurrent = not all(model.cache.shares_rows for model in models)
        self._prompter = Prompter(vocabulary, info.chat_template, info.system, info.ctx, self._recurrent)
        pairs = zip(models, filter(None, [profile.target, profile.draft]))
        target, *drafts = (
            Runner(model, model.cache, costs, profile.static_shapes, archive_of(model, models[0], disk_cache))
            for model, costs in pairs
        )
        self._scheduler = Scheduler(target, drafts, info.parallel)
        self._drafts = [partial(_proposer(model), draft.view, draft.costs) for model, draft in zip(models[1:], drafts)]
        self._tables: Callable[[Settings], Tables] = Tables().shared_with
        self._alone, self._files = False, Mapped(model.header.path for model in models)
        self._lock = threading.RLock()
        self._finalizer = weakref.finalize(self, engine.post, partial(_free, self._scheduler, models))

    @explained
    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Mapping[str, Any] | str | type | None = None,
        think: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        context: Sequence[int] | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply:
        """Answer a conversation through the model's chat template.

        messages, tools: In OpenAI's shape, or just the user's text. Their text never becomes a control token.
        system: The system prompt, unless the messages open with one.
        tool_choice: "auto", "none", "required", or a tool's name.
        schema: A JSON Schema or a pydantic model for the reply to keep to, or "json" for any object.
        think: Whether a reasoning model reasons first.
        chat_template_kwargs: Further variables for the template.
        continue_final_message: If the last message is the assistant's, go on with its text.
        context: An earlier `Reply.context`, which the messages follow.
        watch: Keep `Reply.latest_round` up to date.
        """
        with self._open():
            checked = self._settings(settings)
            asked = (tools, tool_choice, schema, think, chat_template_kwargs, continue_final_message, context)
            messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
            return self._start(self._prompter.chat(Chat(messages, system, *asked)), checked, watch, schema)

    def conversation(self, **options: Any) -> Conversation:
        """One that keeps its turns. The options are those of `chat`, for all its replies."""
        return Conversation(self.chat, options)

    @explained
    def complete(
        self,
        prompt: str,
        *,
        suffix: str | None = None,
        schema: Mapping[str, Any] | str | type | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply:
        """Continue raw text, with no chat template.

        prompt: The text, in which control spellings are control tokens.
        suffix: The text that follows, to fill in the middle.
        schema, watch: As for `chat`.
        """
        with self._open():
            checked = self._settings(settings)
            return self._start(self._prompter.completion(prompt, suffix, schema), checked, watch, schema)

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        dimensions: int | None = None,
        truncate: bool = True,
        normalize: bool = True,
    ) -> Embeddings:
        """With an embedding model: a vector for each text, by the file's own pooling.

        dimensions: Keep only this many of the first. Models that were not trained for it lose much.
        truncate: Cut a text that is longer than the context, and do not raise `ContextError`.
        normalize: Scale each vector to length 1.
        """
        raise InputError(f"{self.info.name} writes text and makes no embeddings; {EMBEDDING_MODEL} does", "model")

    def prompt_length(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        think: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """The tokens that `chat` would read. Raises `ContextError` if they do not fit."""
        with self._open():
            chat = Chat(messages, system, tools, think=think, variables=chat_template_kwargs)
            return len(self._prompter.chat(chat).tokens)

    @property
    def stale(self) -> bool:
        """Whether one of its files was written over, so that it must be loaded again."""
        return bool(self._files.changed())

    @property
    def kv_cells(self) -> int:
        """The target's cells that replies and the prompt cache hold. One that they share counts for each."""
        return self._scheduler.cells_held()

    def surprise(self, reply: Reply) -> Surprise:
        """How a finished reply, of any model with this vocabulary, looks to this target under the reply's settings.

        The target reads the reply again, unless it wrote it itself with `logprobs` on.
        """
        channel, scores = reply._finished(), list[TokenScore]()
        with self._open():
            if channel.surprise and channel.vocabulary is self._vocabulary:
                return channel.surprise
            settings: Settings = {**channel.settings, "mode": "plain"}
            state = State(channel.prompt_tokens, settings, self._vocabulary.size, self.info.ctx)
            view = self._scheduler.target.view()
            job = Job(state, view, (), rescore(state, view, channel.generated, scores))
            engine.submit(self._scheduler, job)
        if error := job.done.exception():
            raise public(error)
        if len(scores) < len(channel.generated):
            raise ModelError(CLOSED)
        return surprise_of(scores)

    @contextmanager
    def _open(self) -> Iterator[None]:
        """Keeps the models from being closed while their vocabulary is in use outside the engine."""
        engine.check()
        with self._lock:
            if not self._models:
                raise ModelError(CLOSED)
            self._files.check()
            yield

    def _settings(self, given: Settings) -> Settings:
        settings = resolve(self.defaults | parse(Settings, given))
        if (token := max(settings["logit_bias"], default=0)) > (last := self._vocabulary.size - 1):
            raise InputError(f"logit_bias names token {token}, and the last is {last}", "logit_bias")
        settings["logit_bias"] = {**settings["logit_bias"], **dict.fromkeys(self._vocabulary.banned, -math.inf)}
        if settings["mode"] == "paper" and len(self._models) == 1:
            if not self._recurrent:
                raise InputError("mode paper needs a draft model; give one with --draft", "mode")
            settings["mode"] = "plain"
        unasked = (settings["mode"], settings["error_budget"], settings["guard"], settings["power"]) == (
            "smc",
            None,
            None,
            1,
        )
        if self.info.head and unasked:
            settings["mode"] = "exact"  # what a head's errors do to answers has not been measured
        if (particles := Method.of(settings).particles or 1) > (most := self._scheduler.most_particles):
            if settings["power"] != 1:
                raise InputError(
                    f"a recurrent model holds {most} particles; for power, load it with --parallel {particles}", "power"
                )
            settings["particles"] = most
        return settings

    def _start(self, prompt: Prompt, settings: Settings, watch: bool, schema: Any) -> Reply:
        vocabulary, delivery = self._vocabulary, Delivery(prompt, settings, self._vocabulary, watch)
        state = State(prompt.tokens, settings, vocabulary.size, self.info.ctx, delivery.ends, prompt.constraint)
        proposers: list[Callable[[State], Proposer]] = [*self._tables(settings).proposers, *self._drafts]
        job = Generation(state, self._scheduler.target, proposers, delivery.deliver, self._alone, prompt.landmarks)
        job.done.add_done_callback(partial(delivery.end, job.tally))
        delivery.channel.cells = partial(getattr, job.target, "cells")
        engine.submit(self._scheduler, job)
        return Reply(delivery.channel, job.cancelled.set, self, getattr(schema, "model_validate_json", json.loads))

    def close(self) -> None:
        """Cancel the replies under way and free both models."""
        if engine.forked:
            return
        with self._lock:
            models, self._models = self._models, []
            if self._finalizer.detach():
                engine.call(partial(_free, self._scheduler, models))

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def apart(llm: LLM, alone: bool = False) -> LLM:
    """For measurements: the same models, while `llm` is open, with new tables that even seeded replies share.

    With `alone`, each reply is planned as if no other shared its batches.
    """
    view, tables = copy.copy(llm), Tables()
    view._tables, view._alone = lambda _: tables, alone
    return view


def models_of(llm: LLM) -> list[LlamaModel]:
    """For measurements: the target, and any draft."""
    return list(llm._models)


def _proposer(model: LlamaModel) -> Callable[..., Proposer]:
    if isinstance(model, DFlash):
        return partial(BlockHead, model.mask, model.block_size)
    return DraftHead if isinstance(model, Head) else DraftModel


def _free(scheduler: Scheduler, models: list[LlamaModel]) -> None:
    scheduler.abandon(None)
    while scheduler.busy:  # with saving
        scheduler.step()
    for model in reversed(models):
        model.close()
    machine.return_free_memory()
