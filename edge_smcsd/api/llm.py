"""A loaded pair."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from ..engine.scheduler import Scheduler
from ..engine.thread import engine
from ..errors import InputError, ModelError
from ..llama.model import LlamaModel
from ..planning.costs import Profile
from ..settings import Settings, parse, resolve
from ..text.prompt import Prompt, Prompter
from .delivery import Delivery, Review
from .reply import Reply, Surprise
from .signatures import explained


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
    speculates: bool  # false for a recurrent or hybrid target
    chat_template: str | None
    system: str | None
    notices: tuple[str, ...]


class LLM:
    """Made by `load`. Any number of threads may use it at once, and their replies share batches."""

    def __init__(self, info: Info, models: list[LlamaModel], profile: Profile, defaults: dict[str, Any]) -> None:
        self.info, self.defaults, self.profile = info, defaults, profile
        self._models = models
        self._vocabulary = vocabulary = models[0].vocabulary
        self._prompter = Prompter(vocabulary, info.chat_template, info.system, info.ctx, vocabulary.longest_token)
        self._scheduler = Scheduler(models, profile, info.parallel)
        self._open = threading.RLock()  # held while the vocabulary is in use outside the engine
        self._finalizer = weakref.finalize(self, engine.post, partial(_free, self._scheduler, models))

    @explained
    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Mapping[str, Any] | str | None = None,
        think: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply:
        """Answer a conversation through the model's chat template.

        messages, tools: In OpenAI's shape. Their text never becomes a control token.
        system: The system prompt, unless the messages open with one.
        tool_choice: "auto", "none", "required", or a tool's name.
        schema: A JSON Schema for the reply to keep to, or "json" for any object.
        think: Whether a reasoning model reasons first.
        chat_template_kwargs: Further variables for the template.
        watch: Keep `Reply.latest_round` up to date.
        """
        with self._open:
            checked = self._settings(settings)
            prompt = self._prompter.chat(messages, system, tools, tool_choice, schema, think, chat_template_kwargs)
            return self._start(prompt, checked, watch)

    @explained
    def complete(
        self,
        prompt: str,
        *,
        suffix: str | None = None,
        schema: Mapping[str, Any] | str | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply:
        """Continue raw text, in which control spellings are control tokens.

        suffix: The text that follows, to fill in the middle.
        schema, watch: As for `chat`.
        """
        with self._open:
            checked = self._settings(settings)
            return self._start(self._prompter.completion(prompt, suffix, schema), checked, watch)

    def prompt_length(self, messages: Sequence[Mapping[str, Any]], *, system: str | None = None) -> int:
        """The tokens that `chat` would read. Raises `ContextError` if they do not fit."""
        with self._open:
            self._check_open()
            return len(self._prompter.chat(messages, system, None, None, None, None, None).tokens)

    @property
    def kv_cells(self) -> int:
        """The target's cells that replies and the prompt cache hold. One that they share counts for each."""
        return self._scheduler.cells_held()

    def surprise(self, reply: Reply) -> Surprise:
        """How a finished reply, of any model with this vocabulary, looks to this target under the reply's settings.

        The target reads the reply again, unless it wrote it itself with `logprobs` on.
        """
        channel = reply._finished()
        if channel.surprise and channel.vocabulary is self._vocabulary:
            return channel.surprise
        with self._open:
            self._check_open()
            review = Review(channel, self._vocabulary.size)
            engine.submit(self._scheduler, review)
        return review.result.result()

    def _check_open(self) -> None:
        if not self._models:
            raise ModelError("this model has been closed")

    def _settings(self, given: Settings) -> Settings:
        self._check_open()
        settings = resolve(self.defaults | parse(Settings, given))
        if unknown := [token for token in settings["logit_bias"] if token >= self._vocabulary.size]:
            raise InputError(
                f"logit_bias names token {unknown[0]}, and the last is {self._vocabulary.size - 1}", "logit_bias"
            )
        if settings["power"] != 1 and settings["mode"] != "plain" and not self._models[0].can_rewind:
            raise InputError("power needs particles, which a recurrent or hybrid model cannot share", "power")
        if not self._models[0].can_rewind:
            return {**settings, "mode": "plain"}
        if settings["mode"] == "paper" and len(self._models) == 1:
            raise InputError("mode paper needs a draft model; give one with --draft", "mode")
        return settings

    def _start(self, prompt: Prompt, settings: Settings, watch: bool) -> Reply:
        job = Delivery(prompt, settings, self.profile, self._vocabulary, self.info.ctx, watch)
        engine.submit(self._scheduler, job)
        return Reply(job.channel, job.cancel, self)

    def close(self) -> None:
        """Cancel the replies under way and free both models."""
        with self._open:
            models, self._models = self._models, []
            if self._finalizer.detach():
                engine.call(partial(_free, self._scheduler, models))

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _free(scheduler: Scheduler, models: list[LlamaModel]) -> None:
    scheduler.abandon(None)
    for model in models:
        model.close()
