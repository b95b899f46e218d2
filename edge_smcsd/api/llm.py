"""A loaded model, as its users see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import Unpack

from ..errors import ContextError, InputError
from ..planning.costs import Profile
from ..progress import Progress
from ..proposers.tables import Tables
from ..settings import EMBEDDING_MODEL, Settings, parse
from ..text.checks.check import OwnCheck
from ..text.constraints.forms import form_of
from ..text.prompt import Prompt, too_long
from ..text.request import ChatRequest
from .conversation import Conversation
from .embedder import Embedder
from .pair import Found, Judge, Pair
from .reply import Embeddings, Reply, Surprise
from .signatures import explained
from .typed import Typed, typed


class LLM:
    """Made by `load`. Any number of threads may use it at once, and their replies share batches."""

    def __init__(
        self,
        loaded: Pair | Embedder,
        defaults: dict[str, Any],
        *,
        tables: Tables | None = None,
        alone: bool = False,
        window: int | None = None,
    ) -> None:
        """Measurements and the server make further ones on the same pair.

        tables: For all its replies, even seeded ones, in place of the pair's own.
        alone: Plan each reply as if no other shared its batches.
        window: Answer as if the context held no more than this.
        """
        self.info = loaded.info
        self.defaults = defaults
        self._loaded = loaded
        self._tables = tables
        self._alone = alone
        self._window = window

    @property
    def pair(self) -> Pair:
        """What writes its text."""
        if isinstance(self._loaded, Embedder):
            raise InputError(f"{self.info.name} is an embedding model, and writes no text", "model")
        return self._loaded

    @property
    def profile(self) -> Profile:
        """What its batches cost on this device."""
        return self.pair.profile

    @explained
    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Any = None,
        think: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        context: Sequence[int] | None = None,
        check: OwnCheck | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply:
        """Answer a conversation through the model's chat template.

        messages, tools: In OpenAI's shape, or just the user's text. Their text never becomes a control token.
        system: The system prompt, unless the messages open with one.
        tool_choice: "auto", "none", "required", or a tool's name.
        schema: What the answer keeps to: a JSON Schema, a type that pydantic knows, or "json" for any object.
        think: Whether a reasoning model reasons first.
        chat_template_kwargs: Further variables for the template.
        continue_final_message: If the last message is the assistant's, go on with its text.
        context: An earlier `Reply.context`, which the messages follow.
        check: What chooses among candidates: a function of a finished text, which gives a bool or a log weight.
            Or an object with such a `complete`, and a `prefix` for unfinished text, which steers them.
        watch: Keep `Reply.latest_round` up to date.
        """
        wanted = typed(schema)
        request = ChatRequest(
            messages=[{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
            system=system,
            tools=tools,
            tool_choice=tool_choice,
            schema=wanted.schema,
            think=think,
            variables=chat_template_kwargs,
            continue_final_message=continue_final_message,
            context=context,
        )

        def prepare(resolved: Settings) -> Prompt:
            budget = resolved["reasoning_budget"]
            return self.pair.prompter.chat(replace(request, form=form_of(resolved), reasoning_budget=budget))

        return self._start(prepare, settings, watch, wanted, check)

    def conversation(self, **options: Any) -> Conversation:
        """One that keeps its turns. The options are those of `chat`, for all its replies."""
        return Conversation(self.chat, options)

    @explained
    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        suffix: str | None = None,
        schema: Any = None,
        check: OwnCheck | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply:
        """Continue raw text, with no chat template.

        prompt: The text, in which control spellings are control tokens; or a list of token ids, to be read as it is.
        suffix: The text that follows, to fill in the middle.
        schema, watch: As for `chat`.
        check: Likewise.
        """
        wanted = typed(schema)

        def prepare(resolved: Settings) -> Prompt:
            budget = resolved["reasoning_budget"]
            return self.pair.prompter.completion(prompt, suffix, wanted.schema, form_of(resolved), budget)

        return self._start(prepare, settings, watch, wanted, check)

    def embed(
        self,
        texts: str | Sequence[str | list[int]],
        *,
        dimensions: int | None = None,
        truncate: bool = True,
        normalize: bool = True,
        progress: Progress | None = None,
    ) -> Embeddings:
        """With an embedding model: a vector for each text, or list of token ids, by the file's own pooling.

        dimensions: Keep only this many of the first. Models that were not trained for it lose much.
        truncate: Cut a text that is longer than the context, and do not raise `ContextError`.
        normalize: Scale each vector to length 1.
        progress: Called before each batch, with the texts that are done and all of them. If it raises, the work stops.
        """
        if isinstance(self._loaded, Pair):
            raise InputError(f"{self.info.name} writes text and makes no embeddings; {EMBEDDING_MODEL} does", "model")
        texts = [texts] if isinstance(texts, str) else texts
        return self._loaded.embed(
            texts, dimensions=dimensions, truncate=truncate, normalize=normalize, progress=progress
        )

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
        request = ChatRequest(
            messages=messages, system=system, tools=tools, think=think, variables=chat_template_kwargs
        )
        with self.pair.held():
            return len(self.pair.prompter.chat(request).tokens)

    @property
    def stale(self) -> bool:
        """Whether one of its files was written over or replaced since it was loaded."""
        return self._loaded.stale

    @property
    def kv_cells(self) -> int:
        """The target's cells that replies and the prompt cache hold. One that they share counts for each."""
        return self._loaded.kv_cells if isinstance(self._loaded, Pair) else 0

    def surprise(self, reply: Reply) -> Surprise:
        """How a finished reply, of any model with this vocabulary, looks to this target under the reply's settings.

        The target reads the reply again, unless it wrote it itself with `logprobs` on.
        """
        return self.pair.surprise(reply._finished())

    def _start(
        self, prepare: Callable[[Settings], Prompt], given: Settings, watch: bool, wanted: Typed, check: OwnCheck | None
    ) -> Reply:
        with self.pair.held():
            settings = self.pair.settings(self.defaults | parse(Settings, given), checked=check is not None)
            prompt = self._within_window(partial(prepare, settings), settings)
            tables = self._tables or self.pair.tables.shared_with(settings)
            return self.pair.start(
                prompt, settings, tables=tables, alone=self._alone, watch=watch, parse=wanted.parse, check=check
            )

    def _within_window(self, prepare: Callable[[], Prompt], settings: Settings) -> Prompt:
        """It lowers `max_tokens` to the room that is left."""
        window = self._window
        if not window or window >= self.info.ctx:
            return prepare()
        try:
            prompt = prepare()
        except ContextError as error:
            raise too_long(window, error.tokens) from None
        room = window - len(prompt.tokens)
        if room < 1:
            raise too_long(window, len(prompt.tokens))
        settings["max_tokens"] = min(room, settings["max_tokens"] or room)
        return prompt

    def close(self) -> None:
        """Cancel the replies under way and free both models, as soon as no other thread is preparing a prompt."""
        self._loaded.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def reread(llm: LLM, reply: Reply, judge: Judge[Found], by_draft: bool = False) -> list[Found]:
    """For measurements: what `judge` finds at each token of a reply."""
    return llm.pair.reread(reply._finished(), judge, by_draft)
