"""Chat templates. Only the template makes control tokens: a caller's text stays text, whatever it spells."""

import functools
import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from ..errors import InputError
from .messages import Message, alternating
from .protocol import Tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A Unicode noncharacter. It breaks up control spellings while the template runs, and is removed afterwards.
_BREAK = "\ufdd0"


class _GenerationTag(jinja2.ext.Extension):
    """Training tools mark replies with {% generation %}; it changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=False, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._tokenizer = source, tokenizer
        # A template is code from the model's file.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise InputError(
                f"the chat template is not valid Jinja ({error}); give another with --chat-template"
            ) from None
        spellings = "|".join(map(re.escape, sorted(tokenizer.controls, key=len, reverse=True))) or "(?!)"
        self._control, self._before_control = re.compile(f"({spellings})"), re.compile(f"(?={spellings})(.)", re.S)

    def _defused(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._before_control.sub(rf"\1{_BREAK}", value.replace(_BREAK, "\ufffd"))
        if isinstance(value, Mapping):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        return [self._defused(item) for item in value] if isinstance(value, list | tuple) else value

    def _attempt(self, messages: list[Message], variables: dict[str, Any]) -> str:
        marks = {"bos_token": self._tokenizer.bos_text, "eos_token": self._tokenizer.eos_text}
        return self._template.render(
            {"add_generation_prompt": True, **self._defused({**variables, "messages": messages}), **marks}
        )

    def render(self, messages: list[Message], tools: list[Message], variables: Mapping[str, Any]) -> str:
        """The prompt, for `encode`."""
        given = {**variables, "tools": tools or None}
        try:
            try:
                return self._attempt(messages, given)
            except jinja2.TemplateError:
                return self._attempt(alternating(messages), given)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the model's chat template refuses these messages: {error}", "messages") from None

    def encode(self, rendered: str) -> list[int]:
        tokenizer = self._tokenizer
        if _BREAK not in rendered:
            tokens = tokenizer.encode(rendered, controls=True)
        else:
            tokens = []
            for i, part in enumerate(self._control.split(rendered)):
                tokens += [tokenizer.controls[part]] if i % 2 else tokenizer.encode(part.replace(_BREAK, ""))
        return with_start(tokens, tokenizer)

    @functools.cached_property
    def knows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "probe_tool", "description": "x", "parameters": parameters}}
        try:
            return "probe_tool" in self.render([{"role": "user", "content": "x"}], [tool], {})
        except InputError:
            return False


def with_start(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """Exactly one start token if the model wants one, whether or not the text wrote it."""
    return tokens if tokenizer.start is None or tokens[:1] == [tokenizer.start] else [tokenizer.start, *tokens]
