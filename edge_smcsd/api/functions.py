"""Plain Python functions as tools."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from ..errors import InputError
from ..text.tools.parse import ToolCall
from .typed import reason_of

Tool = Mapping[str, Any] | Callable[..., Any]


class Function:
    """Its name, its docstring and its annotations tell the model what it is for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        import pydantic

        self._function = function
        self.name: str = getattr(function, "__name__", "")
        if not (inspect.isroutine(function) and self.name.isidentifier()):
            raise InputError(f"tools: {function!r:.80} is not a function with a name", "tools")

        # Bound methods and decorated functions alike get a plain stand-in, which only gathers the arguments.
        def arguments(**given: Any) -> dict[str, Any]:
            return given

        try:
            signature = inspect.signature(function, eval_str=True)
            named = [one for one in signature.parameters.values() if one.kind is not one.VAR_POSITIONAL]
            if any(one.kind is one.POSITIONAL_ONLY for one in named):
                raise TypeError("a model passes its arguments by name")
            vars(arguments)["__signature__"] = signature.replace(parameters=named, return_annotation=signature.empty)
            arguments.__annotations__ = {one.name: one.annotation for one in named if one.annotation is not one.empty}
            self._adapter: Any = pydantic.TypeAdapter(cast(Any, arguments))
            self._parameters = self._adapter.json_schema()
        except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise InputError(f"tools: cannot describe the parameters of {self.name}: {cause}", "tools") from error

    @property
    def described(self) -> dict[str, Any]:
        description = inspect.getdoc(self._function) or ""
        function = {"name": self.name, "description": description, "parameters": self._parameters}
        return {"type": "function", "function": function}

    def answer(self, call: ToolCall) -> str:
        """Wrong arguments are the model's to mend, so it is told. What the function raises is its caller's."""
        import pydantic_core

        try:
            arguments = self._adapter.validate_json(pydantic_core.to_json(call.arguments))
        except pydantic_core.ValidationError as error:
            return f"Error: {reason_of(error)}"
        result = self._function(**arguments)
        return result if isinstance(result, str) else pydantic_core.to_json(result, fallback=str).decode()


def described(tools: Sequence[Tool] | None) -> Any:
    """In OpenAI's shape. What is no list is left for the request to refuse."""
    if not isinstance(tools, list | tuple):
        return tools
    return [Function(tool).described if callable(tool) else tool for tool in tools]


def runnable(tools: Sequence[Tool] | None) -> dict[str, Function]:
    """By their names."""
    if not isinstance(tools, list | tuple) or not tools:
        raise InputError("run needs tools: a list of functions", "tools")
    functions: dict[str, Function] = {}
    for tool in tools:
        if not callable(tool) or inspect.iscoroutinefunction(tool):
            raise InputError(f"run calls plain functions, and {tool!r:.80} is none; use chat for it", "tools")
        function = Function(tool)
        if functions.setdefault(function.name, function) is not function:
            raise InputError(f"tools: two functions are called {function.name}", "tools")
    return functions
