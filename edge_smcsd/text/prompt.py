"""From a request to its prompt, and to what reading the reply needs to know."""

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import ContextError, InputError
from . import reasoning, schema, tools
from .call_formats import HARMONY, PLAIN
from .conversation import Renderer
from .markers import with_start
from .messages import Message, check_json, normal_messages, normal_tools
from .output import ChannelParser, OutputParser
from .protocol import Tokenizer
from .traits import SWITCHES

LANDMARK_GAP = 32  # tokens: fewer are not worth a checkpoint
TAIL = 8  # tokens at the end of a prompt, which the next one in a tool loop may not repeat


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    grammar: str | None = None
    open_block: reasoning.Block | None = None  # the reasoning that precedes the grammar
    parser: OutputParser = field(default_factory=OutputParser)
    landmarks: tuple[int, ...] = ()  # the positions after which later prompts are likely to differ
    markers: tuple[str, ...] = ()  # that the grammar spells


def too_long(window: int, length: str) -> ContextError:
    # LiteLLM recognises the case by the opening words.
    return ContextError(
        f"this model's maximum context length is {window} tokens, and the prompt has {length}; "
        "shorten it or raise --ctx",
        "messages",
    )


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, system: str | None, window: int, landmarks: bool = False
    ) -> None:
        self._tokenizer, self._source, self.system = tokenizer, template, system
        self._window, self._longest_token, self._wants_landmarks = window, tokenizer.longest_token, landmarks
        self._renderer: Renderer | None = None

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
            raise too_long(self._window, f"at least {characters // self._longest_token}")

    def _fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) >= self._window:
            raise too_long(self._window, str(len(tokens)))
        if not tokens:
            raise InputError("the prompt is empty", "prompt")
        return tokens

    def chat(
        self, messages: Any, system: Any, tool_list: Any, tool_choice: Any, json_schema: Any, think: Any, variables: Any
    ) -> Prompt:
        if not isinstance(think, bool | None):
            raise InputError("think must be true or false", "think")
        if not isinstance(system, str | None):
            raise InputError("system must be a string", "system")
        if not isinstance(variables, Mapping | None):
            raise InputError("chat_template_kwargs must be an object", "chat_template_kwargs")
        check_json(variables, "chat_template_kwargs")
        messages, offered, variables = normal_messages(messages), normal_tools(tool_list), dict(variables or {})
        self._check_size(sum(len(message["content"]) for message in messages))
        system = self.system if system is None else system
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        forced = tools.forced_functions(offered, tool_choice)
        if tool_choice == "none":
            offered = []
        think = next((switch for switch in (think, *map(variables.get, SWITCHES)) if isinstance(switch, bool)), None)
        variables |= {} if think is None else dict.fromkeys(SWITCHES, think)

        renderer, constrained = self.renderer, bool(forced) or json_schema is not None
        rendered, block, inside = renderer.render(messages, offered, variables), renderer.traits.block, False
        if block and renderer.traits.reasons(variables):
            rendered, inside = reasoning.steered(rendered, block, think, constrained)
        self._check_size(len(rendered))
        block, form = block or reasoning.BLOCKS[0], renderer.traits.call_format or PLAIN
        lead = block.resuming * inside
        if forced:
            grammar: str | None = schema.call_grammar(forced, form, lead)
        else:
            grammar = _schema_grammar(json_schema, lead + block.answering)
        known = {tool["function"]["name"]: tool["function"]["parameters"] for tool in offered if forced or not grammar}
        open_block, trim = block if inside else None, self._tokenizer.prefixes_space or constrained
        channels = form is HARMONY or block is reasoning.ANALYSIS
        parser = ChannelParser(open_block, known) if channels else OutputParser([block], open_block, known, trim, form)
        tokens = self._fitting(renderer.encode(rendered))
        landmarks = self._landmarks(
            tokens, messages, lambda others: renderer.encode(renderer.render(others, offered, variables))
        )
        return Prompt(tokens, grammar, open_block, parser, landmarks, (*block[2:], *(form.markers if forced else ())))

    def _landmarks(
        self, tokens: list[int], messages: list[Message], encode: Callable[[list[Message]], list[int]]
    ) -> tuple[int, ...]:
        """Where another chat with this system prompt would part from this prompt, the next turn, and a tool's result.

        Each is a token early, since a draft head needs the target to read the last shared token again.
        """
        if not self._wants_landmarks:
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
        lengths = [system * (LANDMARK_GAP <= system <= turn - LANDMARK_GAP), turn]
        lengths.append((len(tokens) - TAIL) * (len(tokens) - TAIL - turn >= LANDMARK_GAP))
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
        return Prompt(tokens, _schema_grammar(json_schema), landmarks=self._landmarks(tokens, [], lambda _: []))


def _schema_grammar(json_schema: Any, lead: str = "") -> str | None:
    return None if json_schema is None else schema.schema_grammar(json_schema, lead)
