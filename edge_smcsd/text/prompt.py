"""From a request to its prompt, and to what reading the reply needs to know."""

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import ContextError, InputError
from ..smc.node import Constraint
from . import reasoning
from .constraints.grammar import Grammars
from .messages import Message, check_json, normal_messages, normal_tools
from .output import ChannelParser, OutputParser
from .templates.markers import with_start
from .templates.renderer import Renderer
from .templates.traits import SWITCHES
from .tokenizer import Tokenizer
from .tools import offering as tools
from .tools.formats import HARMONY, PLAIN
from .tools.grammar import call_grammar, schema_grammar
from .tools.open_call import BeforeCall, Watch

CHECKPOINT_GAP = 32  # tokens: fewer are not worth a checkpoint
TAIL = 8  # tokens at the end of a prompt, which the next one in a tool loop may not repeat


class Chat(NamedTuple):
    """The arguments of `LLM.chat` that shape its prompt, not yet checked."""

    messages: Any
    system: Any = None
    tools: Any = None
    tool_choice: Any = None
    schema: Any = None
    think: Any = None
    variables: Any = None
    continues: Any = False
    context: Any = None


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    constraint: Constraint | None = None
    parser: OutputParser = field(default_factory=OutputParser)
    checkpoint_positions: tuple[int, ...] = ()  # after which later prompts are likely to differ


def too_long(window: int, length: int, at_least: bool = False) -> ContextError:
    # LiteLLM recognises the case by the opening words.
    error = ContextError(
        f"this model's maximum context length is {window} tokens, and the prompt has {'at least ' * at_least}{length}; "
        "shorten it or raise --ctx",
        "messages",
    )
    error.tokens, error.window = length, window
    return error


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, system: str | None, window: int, checkpoints: bool = False
    ) -> None:
        self._tokenizer, self._source, self.system = tokenizer, template, system
        self._window = window
        self._longest_token = tokenizer.longest_token
        self._wants_checkpoints = checkpoints
        self._renderer: Renderer | None = None
        self._grammars = Grammars(tokenizer)

    @property
    def renderer(self) -> Renderer:
        if self._source is None:
            raise InputError(
                "this model's file has no chat template; give one with --chat-template FILE, or chatml", "messages"
            )
        self._renderer = self._renderer or Renderer(self._source, self._tokenizer)
        return self._renderer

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

    def _check(self, chat: Chat) -> None:
        kinds = {
            "think": (chat.think, bool, "true or false"),
            "continue_final_message": (chat.continues, bool, "true or false"),
            "system": (chat.system, str, "a string"),
            "chat_template_kwargs": (chat.variables, Mapping, "an object"),
            "context": (chat.context, list | tuple, "a list of tokens"),
        }
        for name, (value, kind, wanted) in kinds.items():
            if not (value is None or isinstance(value, kind)):
                raise InputError(f"{name} must be {wanted}", name)
        check_json(chat.variables, "chat_template_kwargs")
        if not all(type(token) is int and 0 <= token < self._tokenizer.size for token in chat.context or ()):
            raise InputError(f"context must hold this model's tokens, 0 to {self._tokenizer.size - 1}", "context")

    def chat(self, chat: Chat) -> Prompt:
        self._check(chat)
        messages, offered = normal_messages(chat.messages), normal_tools(chat.tools)
        self._check_size(sum(len(message["content"]) for message in messages))
        system = self.system if chat.system is None else chat.system
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        forced = tools.forced_functions(offered, chat.tool_choice)
        if chat.tool_choice == "none":
            offered = []
        constrained, last = bool(forced) or chat.schema is not None, messages[-1]
        unfinished = last["role"] == "assistant" and "tool_calls" not in last and len(messages) > 1
        continues = chat.continues and unfinished and not constrained
        begun, variables = messages.pop()["content"] if continues else "", dict(chat.variables or {})
        switches = (False if begun else chat.think, *map(variables.get, SWITCHES))
        think = next((switch for switch in switches if isinstance(switch, bool)), None)
        variables |= {} if think is None else dict.fromkeys(SWITCHES, think)

        renderer, inside = self.renderer, False
        rendered = (renderer.render_next if chat.context else renderer.render)(messages, offered, variables)
        if (block := renderer.traits.block) and renderer.traits.reasons(variables):
            rendered, inside = reasoning.steered(rendered, block, think, constrained)
        block, form = block or reasoning.BLOCKS[0], renderer.traits.call_format or PLAIN
        rendered += block.answering + renderer.defused(begun) if begun else ""
        self._check_size(len(rendered))
        tokens = renderer.encode(rendered)
        if chat.context:
            tokens = [*chat.context, *tokens[self._tokenizer.start is not None :]]
        self._fitting(tokens)

        callable_now = offered if forced or not constrained else []
        known = {tool["function"]["name"]: tool["function"]["parameters"] for tool in callable_now}
        open_block, trim = block if inside else None, (self._tokenizer.prefixes_space or constrained) and not begun
        channels = form is HARMONY or block is reasoning.ANALYSIS
        parser = ChannelParser(open_block, known) if channels else OutputParser([block], open_block, known, trim, form)
        constraint: Constraint | None = None
        if constrained:
            lead, markers = block.resuming * inside, (*block[2:], *(form.markers if forced else ()))
            lark = call_grammar(forced, form, lead) if forced else schema_grammar(chat.schema, lead + block.answering)
            constraint = self._grammars.compile(lark, markers, "tools" if forced else "schema")
            if inside:
                constraint = reasoning.AfterReasoning(constraint, block.closing.encode(), self._tokenizer)
        elif known:
            constraint = BeforeCall(Watch(self._grammars, form, known, form.markers))
        checkpoint_positions = self._checkpoint_positions(
            tokens, messages, lambda others: renderer.encode(renderer.render(others, offered, variables))
        )
        return Prompt(tokens, constraint, parser, checkpoint_positions)

    def _checkpoint_positions(
        self, tokens: list[int], messages: list[Message], encode: Callable[[list[Message]], list[int]]
    ) -> tuple[int, ...]:
        """Where another chat with this system prompt would part from this prompt, the next turn, and a tool's result.

        Each is a token early, since a draft head needs the target to read the last shared token again.
        """
        if not self._wants_checkpoints:
            return ()

        def shared(*others: Message) -> int:
            try:
                theirs = encode(list(others))
            except InputError:
                return 0
            return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, tokens, theirs)))

        answer, question = ({"role": role, "content": "?"} for role in ("assistant", "user"))
        system, turn = (
            shared(*(one for one in messages[:1] if one["role"] == "system"), question),
            shared(*messages, answer, question),
        )
        lengths = [system * (CHECKPOINT_GAP <= system <= turn - CHECKPOINT_GAP), turn]
        lengths.append((len(tokens) - TAIL) * (len(tokens) - TAIL - turn >= CHECKPOINT_GAP))
        return tuple(length - 2 for length in lengths if length >= 2)

    def completion(self, text: Any, suffix: Any, json_schema: Any) -> Prompt:
        for name, value in (("prompt", text), ("suffix", "" if suffix is None else suffix)):
            if not isinstance(value, str):
                raise InputError(f"{name} must be a string", name)
            self._check_size(len(value))
        tokenizer = self._tokenizer
        if not suffix:
            tokens = tokenizer.encode(text, controls=True)
        elif tokenizer.infill:
            before, after, middle = tokenizer.infill
            tokens = [before, *tokenizer.encode(text), after, *tokenizer.encode(suffix), middle]
        else:
            raise InputError("suffix needs a model with fill-in-the-middle tokens, and this one has none", "suffix")
        tokens = self._fitting(with_start(tokens, tokenizer))
        grammar = None if json_schema is None else self._grammars.compile(schema_grammar(json_schema), (), "schema")
        return Prompt(tokens, grammar, checkpoint_positions=self._checkpoint_positions(tokens, [], lambda _: []))
