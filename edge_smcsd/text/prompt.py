"""From a request to its prompt, and to what reading the reply needs to know."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import ContextError, InputError
from . import reasoning, schema, tools
from .messages import check_json, normal_messages, normal_tools
from .protocol import Tokenizer
from .stream import OutputParser
from .template import ChatTemplate, with_start


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    grammar: str | None = None
    open_block: reasoning.Block | None = None  # the reasoning that precedes the grammar
    parser: OutputParser = field(default_factory=OutputParser)


def too_long(window: int, length: str) -> ContextError:
    # LiteLLM recognises the case by the opening words.
    return ContextError(
        f"this model's maximum context length is {window} tokens, and the prompt has {length}; "
        "shorten it or raise --ctx",
        "messages",
    )


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, system: str | None, window: int, longest_token: int
    ) -> None:
        self._tokenizer, self._source, self.system = tokenizer, template, system
        self._window, self._longest_token = window, longest_token
        self._template: ChatTemplate | None = None

    @property
    def template(self) -> ChatTemplate:
        if self._source is None:
            raise InputError(
                "this model's file has no chat template; give one with --chat-template FILE, or chatml", "messages"
            )
        self._template = self._template or ChatTemplate(self._source, self._tokenizer)
        return self._template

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
        grammar = schema.call_grammar(forced) if forced else _schema_grammar(json_schema)
        if think is not None:
            variables["enable_thinking"] = think

        template = self.template
        if template.knows_tools:
            rendered = template.render(messages, offered, variables)
        else:
            rendered = template.render(tools.spelled_out(messages, offered), [], variables)
        block, inside = reasoning.block_of(template.source), False
        if block:
            rendered, inside = reasoning.steered(rendered, block, variables.get("enable_thinking"), bool(grammar))
        self._check_size(len(rendered))
        names = {tool["function"]["name"] for tool in offered} if forced or not grammar else set()
        open_block = block if inside else None
        trim = self._tokenizer.prefixes_space or bool(grammar)
        parser = OutputParser([block or reasoning.BLOCKS[0]], open_block, names, trim)
        return Prompt(self._fitting(template.encode(rendered)), grammar, open_block, parser)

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
        return Prompt(self._fitting(with_start(tokens, tokenizer)), _schema_grammar(json_schema))


def _schema_grammar(json_schema: Any) -> str | None:
    return None if json_schema is None else schema.schema_grammar(json_schema)
