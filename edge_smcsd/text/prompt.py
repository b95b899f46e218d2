"""From a request to its prompt, and to what reading the reply needs to know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ..caches.spans import Media, Span, is_row
from ..errors import ContextError, InputError
from ..media.medium import Medium
from ..smc.node import Constraint
from . import checkpoints, reasoning
from .constraints.contract import Contract
from .constraints.forms import Form
from .constraints.grammar import Grammars
from .expectation import Expectation, constraint_for
from .media import check_shown, split
from .output import ChannelParser, OutputParser
from .reasoning import ReasoningBlock
from .request import ChatRequest, Turn, check_one_form, turn_of
from .templates.renderer import Renderer
from .thinking import Markers, Thinking
from .tokenizer import Tokenizer, check_tokens, with_start
from .tools.formats import HARMONY, PLAIN, CallFormat
from .tools.spellings import own_markers

LONGEST_OPENING = 40  # tokens of a reasoning block's marker


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    constraint: Constraint | None = None
    new_parser: Callable[[], OutputParser] = OutputParser
    expectation: Expectation = field(default_factory=Expectation)
    checkpoint_positions: tuple[int, ...] = ()  # after which later prompts are likely to differ
    media: Media = field(default_factory=Media)


@dataclass(frozen=True)
class _Rendered:
    """A turn as this model reads it, and how it will write its reply."""

    text: str
    block: ReasoningBlock
    within_block: bool  # the text ends there, so the reply opens with reasoning
    call_format: CallFormat


class _Encoded(NamedTuple):
    tokens: list[int]
    media: Media


def too_long(window: int, length: int, at_least: bool = False) -> ContextError:
    count = f"at least {length}" if at_least else length
    # LiteLLM recognises the case by the opening words.
    problem = f"this model's maximum context length is {window} tokens, and the prompt has {count}"
    error = ContextError(f"{problem}; shorten it or raise --ctx", "messages")
    error.tokens = length
    error.window = window
    return error


def _no_span(medium: Medium) -> Span:
    raise InputError(f"this model takes only text, and not {medium.name}", "messages")


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        window: int,
        checkpoints: bool = False,
        span_of: Callable[[Medium], Span] = _no_span,
    ) -> None:
        self._span_of = span_of
        self._tokenizer = tokenizer
        self._template = template
        self._window = window
        self._longest_token = tokenizer.longest_token
        self._wants_checkpoints = checkpoints
        self._renderer: Renderer | None = None
        self._grammars = Grammars(tokenizer)

    @property
    def renderer(self) -> Renderer:
        """Made when it is first needed: a model without a usable template can still complete text."""
        if self._template is None:
            advice = "give one with --chat-template FILE, or chatml"
            raise InputError(f"this model's file has no chat template; {advice}", "messages")
        if self._renderer is None:
            self._renderer = Renderer(self._template, self._tokenizer)
        return self._renderer

    def chat(self, request: ChatRequest) -> Prompt:
        context = request.context or ()
        check_tokens(context, self._tokenizer, "context")
        turn = turn_of(request)
        self._check_size(sum(len(message["content"]) for message in turn.messages) + len(turn.begun))
        rendered = self._render(turn, follows_context=bool(context))
        check_shown(rendered.text, turn.media)
        tokens, media = self._encode(rendered.text, turn.media, context)
        self._fitting(tokens)
        positions = self._checkpoints(tokens, turn)
        answer = None if turn.forced or turn.schema is None else Contract.of_reply(turn.schema)
        if answer and turn.goes_in_circles and not self.renderer.traits.lists_tools:
            turn = replace(turn, tools=[])  # a model that was never taught a tool loop may not find its end
        return Prompt(
            tokens=tokens,
            constraint=self._constraint(turn, answer, rendered),
            expectation=Expectation(answer, turn.callable_tools),
            new_parser=partial(self._parser_for, turn, rendered),
            checkpoint_positions=positions,
            media=media,
        )

    def _checkpoints(self, tokens: list[int], turn: Turn) -> tuple[int, ...]:
        if not self._wants_checkpoints:
            return ()
        return checkpoints.in_chat(tokens, turn, self.renderer, lambda text: self._encode(text, turn.media).tokens)

    def _constraint(self, turn: Turn, answer: Contract | None, rendered: _Rendered) -> Constraint | None:
        block = rendered.block
        inner = constraint_for(turn, answer, rendered.call_format, block, rendered.within_block, self._grammars)
        cannot_reason = turn.constrained and not rendered.within_block
        if turn.reasoning_budget is None or cannot_reason:
            return inner
        markers = Markers(block, self._tokenizer, own_markers(rendered.call_format) if turn.callable_tools else None)
        return Thinking(markers=markers, inner=inner, inside=rendered.within_block, left=turn.reasoning_budget)

    def _render(self, turn: Turn, follows_context: bool) -> _Rendered:
        renderer = self.renderer
        traits = renderer.traits
        render = renderer.render_next if follows_context else renderer.render
        text = render(turn.messages, turn.tools, turn.variables)
        block = traits.block or reasoning.THINK
        within_block = False
        if traits.reasons(turn.variables):
            text, within_block = reasoning.steered(text, block, turn.think, turn.constrained)
        if turn.begun:
            text += block.answering + renderer.defused(turn.begun)
        return _Rendered(text=text, block=block, within_block=within_block, call_format=traits.call_format or PLAIN)

    def _encode(self, text: str, media: Mapping[str, Medium], context: Sequence[int] = ()) -> _Encoded:
        self._check_size(len(text))
        opening, *rest = split(text, media)
        tokens = self.renderer.encode(str(opening))
        if context and self._tokenizer.start is not None:
            tokens = tokens[1:]  # the context has its own start token
        tokens = [*context, *tokens]
        spans = []
        for part in rest:
            if isinstance(part, str):
                tokens += self.renderer.encode_part(part)
                continue
            if len(tokens) >= self._window:  # so that no time goes on further pictures
                raise too_long(self._window, len(tokens), at_least=True)
            span = self._span_of(part)
            spans.append((len(tokens), span))
            tokens += span.tokens
        return _Encoded(tokens, Media(spans))

    def _parser_for(self, turn: Turn, rendered: _Rendered) -> OutputParser:
        inside = rendered.block if rendered.within_block else None
        if rendered.call_format is HARMONY or rendered.block is reasoning.ANALYSIS:
            return ChannelParser(inside, turn.callable_tools)
        # Such a tokenizer's first piece begins with a space, and a grammar allows one. After begun words it counts.
        opens_with_space = self._tokenizer.prefixes_space or (turn.constrained and not turn.form)
        return OutputParser(
            blocks=[rendered.block],
            inside=inside,
            tools=turn.callable_tools,
            trim=opens_with_space and not turn.begun,
            form=rendered.call_format,
            held_answer=turn.constrained and not turn.forced,
        )

    def completion(
        self, prompt: str | Sequence[int], suffix: str | None, schema: Any, form: Form | None, budget: int | None
    ) -> Prompt:
        """`budget` is for reasoning."""
        check_one_form(schema, form)
        if isinstance(prompt, list | tuple) and not suffix:
            check_tokens(prompt, self._tokenizer, "prompt")
            tokens = self._fitting(list(prompt))
        else:
            tokens = self._fitting(with_start(self._text_tokens(prompt, suffix), self._tokenizer))
        answer = None if schema is None else Contract.of_reply(schema)
        constraint: Constraint | None = None
        if answer:
            constraint = self._grammars.compile(answer.grammar(), (), "schema")
        elif form:
            constraint = self._grammars.compile(form.grammar(lead=""), (), form.field)
        elif budget is not None:
            constraint = self._raw_thinking(tokens, budget)
        return Prompt(
            tokens=tokens,
            constraint=constraint,
            expectation=Expectation(answer),
            checkpoint_positions=checkpoints.in_completion(tokens) if self._wants_checkpoints else (),
        )

    def _raw_thinking(self, tokens: list[int], budget: int) -> Thinking:
        """Without a template, only the prompt's end can show that reasoning has begun."""
        end = b"".join(map(self._tokenizer.piece, tokens[-LONGEST_OPENING:])).decode(errors="replace").rstrip()
        opened = next((block for block in (*reasoning.BLOCKS, reasoning.ANALYSIS) if end.endswith(block.opening)), None)
        markers = Markers(opened or reasoning.THINK, self._tokenizer)
        return Thinking(markers=markers, inner=None, inside=opened is not None, left=budget)

    def _text_tokens(self, text: Any, suffix: str | None) -> list[int]:
        self._check_text("prompt", text)
        if suffix is not None:
            self._check_text("suffix", suffix)
        tokenizer = self._tokenizer
        if not suffix:
            return tokenizer.encode(text, controls=True)
        if not tokenizer.infill:
            raise InputError("suffix needs a model with fill-in-the-middle tokens, and this one has none", "suffix")
        before, after, middle = tokenizer.infill
        return [before, *tokenizer.encode(text), after, *tokenizer.encode(suffix), middle]

    def _check_text(self, field: str, text: object) -> None:
        if not isinstance(text, str):
            raise InputError(f"{field} must be a string", field)
        self._check_size(len(text))

    def _check_size(self, characters: int) -> None:
        """Refuse a hopeless text before spending time on its tokens."""
        if characters > self._window * self._longest_token:
            raise too_long(self._window, characters // self._longest_token, at_least=True)

    def _fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) >= self._window:
            raise too_long(self._window, len(tokens))
        if not tokens:
            raise InputError("the prompt is empty", "prompt")
        if is_row(tokens[-1]):
            raise InputError("the prompt ends with a picture or a sound; put some words after it", "messages")
        return tokens
