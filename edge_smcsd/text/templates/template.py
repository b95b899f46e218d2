"""Run a chat template."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from ...errors import InputError
from ...system import clock
from ..messages import Message, alternating

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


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
    def __init__(self, source: str, bos_text: str = "", eos_text: str = "") -> None:
        self.source = source
        self._marks = {"bos_token": bos_text, "eos_token": eos_text}
        # A template is code from the model's file.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = clock.now
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            advice = "give another with --chat-template"
            raise InputError(f"the chat template is not valid Jinja ({error}); {advice}") from None
        self._wants_parts = not self._shows("probe_text") and self._shows([{"type": "text", "text": "probe_text"}])

    def _shows(self, content: object) -> bool:
        """Some templates for pictures go through a message's parts, and make nothing of a plain text."""
        try:
            return "probe_text" in self._template.render(self._marks, messages=[{"role": "user", "content": content}])
        except Exception:  # a template can raise anything
            return False

    def _as_wanted(self, messages: list[Message]) -> list[Message]:
        if not self._wants_parts:
            return messages
        return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]

    def render(
        self, messages: list[Message], tools: list[Message], variables: Mapping[str, Any], strict: bool = False
    ) -> str:
        """Unless `strict`, a template that raises is given the conversation again in strictly alternating turns."""
        given = {"add_generation_prompt": True, **variables, "tools": tools or None, **self._marks}
        try:
            try:
                return self._template.render(given | {"messages": self._as_wanted(messages)})
            except TypeError:  # one that is made for tools may go through them without asking if there are any
                return self._template.render(given | {"messages": self._as_wanted(messages), "tools": tools})
            except jinja2.TemplateError:
                if strict:
                    raise
                return self._template.render(given | {"messages": self._as_wanted(alternating(messages))})
        except Exception as error:  # a template can raise anything
            raise InputError(f"the model's chat template refuses these messages: {error}", "messages") from None
