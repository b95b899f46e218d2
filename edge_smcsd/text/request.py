"""What a caller asks of a chat, and what that comes to once it is checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..media.medium import Medium
from .constraints.forms import Form
from .media import mark_media
from .messages import Message, check_json, normal_messages, normal_tools
from .templates.traits import SWITCHES
from .tools.offering import allowed_tools, forced_functions
from .tools.parse import Tools


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """The arguments of `LLM.chat` that shape its prompt."""

    messages: Sequence[Mapping[str, Any]]
    system: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    schema: Mapping[str, Any] | str | None = None
    form: Form | None = None
    think: bool | None = None
    usually_thinks: bool | None = None  # by the model's set-up
    reasoning_budget: int | None = None
    variables: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    context: Sequence[int] | None = None

    def __post_init__(self) -> None:
        """Callers need not keep to the annotations."""
        _expect("think", self.think, bool, "true or false")
        _expect("continue_final_message", self.continue_final_message, bool, "true or false")
        _expect("system", self.system, str, "a string")
        _expect("chat_template_kwargs", self.variables, Mapping, "an object")
        _expect("context", self.context, list | tuple, "a list of tokens")
        check_json(self.variables, "chat_template_kwargs")
        check_one_form(self.schema, self.form)


def check_one_form(schema: Any, form: Form | None) -> None:
    if form and schema is not None:
        raise InputError(f"an answer has one form, so give a schema or {form.field}, not both", form.field)


def _expect(field: str, value: object, kind: Any, wanted: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{field} must be {wanted}", field)


@dataclass(frozen=True, kw_only=True)
class Turn:
    """A request in the one shape that templates, parsers and grammars take."""

    messages: list[Message]
    media: dict[str, Medium]  # by their marks in the messages' text
    begun: str  # the assistant's words that the reply goes on from
    tools: list[Message]  # those that the template shows
    forced: list[Message]  # the functions of which one must be called
    several_calls: bool  # may be written
    schema: Any
    form: Form | None
    think: bool | None  # None leaves it to the template
    reasoning_budget: int | None
    variables: dict[str, Any]

    @property
    def constrained(self) -> bool:
        """Whether a grammar holds the answer from its first token."""
        return bool(self.forced or self.form) or self.schema is not None

    @property
    def goes_in_circles(self) -> bool:
        """Whether its last two steps made the same call and got the same result."""
        last = self.messages[-4:]
        if [message["role"] for message in last] != ["assistant", "tool"] * 2:
            return False
        first_calls, second_calls = ([call["function"] for call in one.get("tool_calls", ())] for one in last[::2])
        return first_calls == second_calls and last[1]["content"] == last[3]["content"]

    @property
    def callable_tools(self) -> Tools:
        functions = self.forced or [tool["function"] for tool in self.tools]
        return {function["name"]: function["parameters"] for function in functions}


def turn_of(request: ChatRequest) -> Turn:
    messages = normal_messages(request.messages)
    media = mark_media(messages)
    if request.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": request.system})

    tools, choice = allowed_tools(normal_tools(request.tools), request.tool_choice)
    forced = forced_functions(tools, choice)
    if choice == "none":
        tools = []

    begun = ""
    unconstrained = not forced and not request.form and request.schema is None
    if request.continue_final_message and unconstrained and _can_be_continued(messages):
        begun = messages.pop()["content"]

    variables = dict(request.variables or {})
    # An answer that has begun is past its reasoning.
    think = False if begun or request.reasoning_budget == 0 else _wish_to_think(request, variables)
    if think is not None:
        variables |= dict.fromkeys(SWITCHES, think)
    return Turn(
        messages=messages,
        media=media,
        begun=begun,
        tools=tools,
        forced=forced,
        several_calls=not forced or choice == "required",
        schema=request.schema,
        form=request.form,
        think=think,
        reasoning_budget=request.reasoning_budget,
        variables=variables,
    )


def _can_be_continued(messages: list[Message]) -> bool:
    last = messages[-1]
    return len(messages) > 1 and last["role"] == "assistant" and "tool_calls" not in last


def _wish_to_think(request: ChatRequest, variables: Mapping[str, Any]) -> bool | None:
    """The argument comes before the template's own switches."""
    for switch in (request.think, *map(variables.get, SWITCHES), request.usually_thinks):
        if isinstance(switch, bool):
            return switch
    return None
