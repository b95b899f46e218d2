"""From a request to its prompt, and to what reading the reply needs to know."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import ContextError, InputError
from ..smc.node import Constraint
from . import checkpoints, reasoning
from .constraints.grammar import Grammars
from .constraints.lark import schema_grammar
from .output import ChannelParser, OutputParser
from .reasoning import ReasoningBlock
from .request import ChatRequest, Turn, turn_of
from .templates.renderer import Renderer
from .tokenizer import Tokenizer, with_start
from .tools.formats import HARMONY, PLAIN, CallFormat
from .tools.grammar import call_grammar
from .tools.open_call import BeforeCall, Watch


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    constraint: Constraint | None = None
    parser: OutputParser = field(default_factory=OutputParser)
    checkpoint_positions: tuple[int, ...] = ()  # after which later prompts are likely to differ


@dataclass(frozen=True)
class _Rendered:
    """A turn as this model reads it, and how it will write its reply."""

    text: str
    block: ReasoningBlock
    within_block: bool  # the text ends there, so the reply opens with reasoning
    call_format: CallFormat


def too_long(window: int, length: int, at_least: bool = False) -> ContextError:
    count = f"at least {length}" if at_least else length
    # LiteLLM recognises the case by the opening words.
    problem = f"this model's maximum context length is {window} tokens, and the prompt has {count}"
    error = ContextError(f"{problem}; shorten it or raise --ctx", "messages")
    error.tokens = length
    error.window = window
    return error


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, system: str | None, window: int, checkpoints: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._system = system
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
        self._check_context(context)
        turn = turn_of(request, self._system)
        self._check_size(sum(len(message["content"]) for message in turn.messages) + len(turn.begun))
        rendered = self._render(turn, follows_context=bool(context))
        tokens = self._encode(rendered.text, context)
        return Prompt(
            tokens=tokens,
            constraint=self._constraint_for(turn, rendered),
            parser=self._parser_for(turn, rendered),
            checkpoint_positions=checkpoints.in_chat(tokens, turn, self.renderer) if self._wants_checkpoints else (),
        )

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

    def _encode(self, text: str, context: Sequence[int]) -> list[int]:
        self._check_size(len(text))
        tokens = self.renderer.encode(text)
        if context and self._tokenizer.start is not None:
            tokens = tokens[1:]  # the context has its own start token
        return self._fitting([*context, *tokens])

    def _parser_for(self, turn: Turn, rendered: _Rendered) -> OutputParser:
        inside = rendered.block if rendered.within_block else None
        if rendered.call_format is HARMONY or rendered.block is reasoning.ANALYSIS:
            return ChannelParser(inside, turn.callable_tools)
        # Such a tokenizer's first piece begins with a space, and a grammar allows one. After begun words it counts.
        opens_with_space = self._tokenizer.prefixes_space or turn.constrained
        return OutputParser(
            blocks=[rendered.block],
            inside=inside,
            tools=turn.callable_tools,
            trim=opens_with_space and not turn.begun,
            form=rendered.call_format,
        )

    def _constraint_for(self, turn: Turn, rendered: _Rendered) -> Constraint | None:
        form = rendered.call_format
        if not turn.constrained:
            return BeforeCall(Watch(self._grammars, form, turn.callable_tools)) if turn.callable_tools else None
        block = rendered.block
        lead = block.resuming if rendered.within_block else ""
        markers = [block.resuming, block.answering]
        if turn.forced:
            answer = self._grammars.compile(call_grammar(turn.forced, form, lead), markers + form.markers, "tools")
        else:
            answer = self._grammars.compile(schema_grammar(turn.schema, lead + block.answering), markers, "schema")
        if rendered.within_block:
            return reasoning.AfterReasoning(answer, block.closing.encode(), self._tokenizer)
        return answer

    def completion(self, text: str, suffix: str | None, schema: Any) -> Prompt:
        self._check_text("prompt", text)
        if suffix is not None:
            self._check_text("suffix", suffix)
        tokenizer = self._tokenizer
        if not suffix:
            tokens = tokenizer.encode(text, controls=True)
        elif tokenizer.infill:
            before, after, middle = tokenizer.infill
            tokens = [before, *tokenizer.encode(text), after, *tokenizer.encode(suffix), middle]
        else:
            raise InputError("suffix needs a model with fill-in-the-middle tokens, and this one has none", "suffix")
        tokens = self._fitting(with_start(tokens, tokenizer))
        return Prompt(
            tokens=tokens,
            constraint=None if schema is None else self._grammars.compile(schema_grammar(schema), (), "schema"),
            checkpoint_positions=checkpoints.in_completion(tokens) if self._wants_checkpoints else (),
        )

    def _check_text(self, field: str, text: object) -> None:
        if not isinstance(text, str):
            raise InputError(f"{field} must be a string", field)
        self._check_size(len(text))

    def _check_context(self, context: Sequence[int]) -> None:
        size = self._tokenizer.size
        if not all(type(token) is int and 0 <= token < size for token in context):
            raise InputError(f"context must hold this model's tokens, 0 to {size - 1}", "context")

    def _check_size(self, characters: int) -> None:
        """Refuse a hopeless text before spending time on its tokens."""
        if characters > self._window * self._longest_token:
            raise too_long(self._window, characters // self._longest_token, at_least=True)

    def _fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) >= self._window:
            raise too_long(self._window, len(tokens))
        if not tokens:
            raise InputError("the prompt is empty", "prompt")
        return tokens
