"""A loaded model, as its users see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, overload

from typing_extensions import Unpack

from ..errors import ContextError, InputError
from ..media.medium import Attached
from ..planning.costs import Profile
from ..progress import Progress
from ..proposers.tables import Tables
from ..settings import DEFAULT_MODEL, EMBEDDING_MODEL, FORMS, RERANKING_MODEL, Settings, parse
from ..text.checks.check import OwnCheck
from ..text.constraints.forms import form_of
from ..text.media import with_attached
from ..text.prompt import Prompt, too_long
from ..text.request import ChatRequest
from ..text.tokenizer import check_tokens
from .conversation import Conversation
from .embedder import Embedder
from .functions import Tool, described
from .loaded import Info, Loaded
from .pair import Found, Judge, Pair
from .reply import Embeddings, Logprob, Reply, Surprise
from .reranker import Ranked, Reranker
from .signatures import explained
from .typed import Typed, typed

MOST_REPLIES = 64  # from one call
Messages = str | Sequence[Mapping[str, Any]]
_KINDS: dict[type[Loaded], str] = {Pair: "a text model", Embedder: "an embedding model", Reranker: "a reranker"}


class LLM:
    """Made by `load`. Any number of threads may use it at once, and their replies share batches."""

    def __init__(
        self,
        loaded: Loaded,
        defaults: dict[str, Any],
        *,
        info: Info | None = None,
        tables: Tables | None = None,
        alone: bool = False,
        window: int | None = None,
    ) -> None:
        """Measurements and the server make further ones on the same pair.

        info: If it goes by another name than the pair, with a system prompt of its own.
        tables: For all its replies, even seeded ones, in place of the pair's own.
        alone: Plan each reply as if no other shared its batches.
        window: Answer as if the context held no more than this.
        """
        self.info = info or loaded.info
        self.defaults = defaults
        self.vocabulary = loaded.vocabulary
        self._loaded = loaded
        self._tables = tables
        self._alone = alone
        self._window = window

    @property
    def pair(self) -> Pair:
        """What writes its text."""
        if not isinstance(self._loaded, Pair):
            raise self._cannot("writes no text", DEFAULT_MODEL)
        return self._loaded

    def _cannot(self, lack: str, other: str) -> InputError:
        return InputError(f"{self.info.name} is {_KINDS[type(self._loaded)]}, and {lack}; {other} does", "model")

    @property
    def profile(self) -> Profile:
        """What its batches cost on this device."""
        return self.pair.profile

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        n: None = None,
        images: Attached | None = None,
        audio: Attached | None = None,
        system: str | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Any = None,
        think: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        context: Sequence[int] | None = None,
        check: OwnCheck | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply: ...

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        n: int,
        images: Attached | None = None,
        audio: Attached | None = None,
        system: str | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Any = None,
        think: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        context: Sequence[int] | None = None,
        check: OwnCheck | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> list[Reply]: ...

    @explained
    def chat(
        self,
        messages: Messages,
        *,
        n: int | None = None,
        images: Attached | None = None,
        audio: Attached | None = None,
        system: str | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Any = None,
        think: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        context: Sequence[int] | None = None,
        check: OwnCheck | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply | list[Reply]:
        """Answer a conversation through the model's chat template.

        messages: In OpenAI's shape, or just the user's text. Their text never becomes a control token.
        images: Pictures for the user's last message, as paths, bytes or Pillow images.
        audio: Sounds for it, as paths or bytes.
        n: Give a list of so many replies, which share their prompt and their batches.
        tools: In OpenAI's shape, or plain functions.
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
        request = self._request(
            _listed(messages, images, audio),
            system,
            tools,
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

        start = partial(self._start, prepare, watch=watch, wanted=wanted, check=check)
        return self._replies(n, self._with_defaults(settings, schema), start)

    def conversation(self, **options: Any) -> Conversation:
        """One that keeps its turns. The options are those of `chat`, for all its replies."""
        return Conversation(self.chat, options)

    @overload
    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        n: None = None,
        suffix: str | None = None,
        schema: Any = None,
        check: OwnCheck | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply: ...

    @overload
    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        n: int,
        suffix: str | None = None,
        schema: Any = None,
        check: OwnCheck | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> list[Reply]: ...

    @explained
    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        n: int | None = None,
        suffix: str | None = None,
        schema: Any = None,
        check: OwnCheck | None = None,
        watch: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply | list[Reply]:
        """Continue raw text, with no chat template.

        prompt: The text, in which control spellings are control tokens; or a list of token ids, to be read as it is.
        suffix: The text that follows, to fill in the middle.
        n, schema: As for `chat`.
        check, watch: Likewise.
        """
        wanted = typed(schema)

        def prepare(resolved: Settings) -> Prompt:
            budget = resolved["reasoning_budget"]
            return self.pair.prompter.completion(prompt, suffix, wanted.schema, form_of(resolved), budget)

        start = partial(self._start, prepare, watch=watch, wanted=wanted, check=check)
        return self._replies(n, self._with_defaults(settings, schema), start)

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
        if not isinstance(self._loaded, Embedder):
            raise self._cannot("makes no embeddings", EMBEDDING_MODEL)
        texts = [texts] if isinstance(texts, str) else texts
        return self._loaded.embed(
            texts, dimensions=dimensions, truncate=truncate, normalize=normalize, progress=progress
        )

    def rerank(
        self, query: str, texts: Sequence[str], *, truncate: bool = True, progress: Progress | None = None
    ) -> list[Ranked]:
        """With a reranker: the texts, the most relevant first. `truncate` and `progress` are as for `embed`."""
        if not isinstance(self._loaded, Reranker):
            raise self._cannot("ranks no texts", RERANKING_MODEL)
        return self._loaded.rerank(query, texts, truncate=truncate, progress=progress)

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """A text's token ids.

        add_special: With those that the model wants before and after a whole text.
        parse_special: Read the spellings of control tokens as those tokens.
        """
        if not isinstance(text, str):
            raise InputError("the text to tokenize must be a string", "content")
        vocabulary = self.vocabulary
        with self._loaded.held():
            opening, closing = vocabulary.frame() if add_special else ([], [])
            return [*opening, *vocabulary.encode(text, controls=parse_special), *closing]

    def detokenize(self, tokens: Sequence[int]) -> str:
        """A control token gives its spelling, and half a character U+FFFD."""
        ids = [int(token) if isinstance(token, Integral) else token for token in tokens]
        with self._loaded.held():
            check_tokens(ids, self.vocabulary, "tokens")
            return self.vocabulary.decode(ids)

    def score(
        self,
        prompt: str | Sequence[int],
        *,
        logprobs: int = 0,
        cache: bool | None = None,
        progress: Progress | None = None,
    ) -> list[Logprob]:
        """How likely the target finds each token of a text, read as `complete` reads it. The first one has no score.

        logprobs: How many alternatives to list with each.
        progress: Called now and then, with the tokens that are done and all of them. If it raises, the work stops.
        """
        given = self.defaults | parse(Settings, {"logprobs": logprobs, "cache": cache})
        with self.pair.held():
            prepare = partial(self.pair.prompter.completion, prompt, suffix=None, schema=None, form=None, budget=None)
            tokens = self._within_window(prepare, {"max_tokens": None}).tokens
        return self.pair.score(tokens, given.get("logprobs", 0), given.get("cache", True), progress)

    def prompt_length(
        self,
        messages: Messages,
        *,
        images: Attached | None = None,
        audio: Attached | None = None,
        system: str | None = None,
        tools: Sequence[Tool] | None = None,
        think: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """The tokens that `chat` would read. Raises `ContextError` if they do not fit."""
        request = self._request(
            _listed(messages, images, audio), system, tools, think=think, variables=chat_template_kwargs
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

    def _request(
        self, messages: Sequence[Mapping[str, Any]], system: str | None, tools: Sequence[Tool] | None, **rest: Any
    ) -> ChatRequest:
        return ChatRequest(
            messages=messages,
            system=self.info.system if system is None else system,
            tools=described(tools),
            usually_thinks=self.info.think,
            **rest,
        )

    def _with_defaults(self, given: Settings, schema: Any) -> dict[str, Any]:
        """An answer has one form, so the caller's replaces any other."""
        own = parse(Settings, given)
        replaced = FORMS if schema is not None or any(map(own.get, FORMS)) else ()
        return {name: value for name, value in self.defaults.items() if name not in replaced} | own

    def _replies(
        self, n: int | None, settings: dict[str, Any], start: Callable[[dict[str, Any]], Reply]
    ) -> Reply | list[Reply]:
        if n is None:
            return start(settings)
        if isinstance(n, bool) or not isinstance(n, Integral) or not 1 <= n <= MOST_REPLIES:
            raise InputError(f"n must be a whole number from 1 to {MOST_REPLIES}, not {n!r:.40}", "n")
        seed = settings.get("seed")
        return [start(settings if seed is None else settings | {"seed": (seed + i) % 2**64}) for i in range(n)]

    def _start(
        self,
        prepare: Callable[[Settings], Prompt],
        given: dict[str, Any],
        *,
        watch: bool,
        wanted: Typed,
        check: OwnCheck | None,
    ) -> Reply:
        with self.pair.held():
            settings = self.pair.settings(given, checked=check is not None)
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


def _listed(messages: Messages, images: Attached | None, audio: Attached | None) -> Sequence[Mapping[str, Any]]:
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return with_attached(listed, images, audio)


def reread(llm: LLM, reply: Reply, judge: Judge[Found], by_draft: bool = False) -> list[Found]:
    """For measurements: what `judge` finds at each token of a reply."""
    return llm.pair.reread(reply._finished(), judge, by_draft)
