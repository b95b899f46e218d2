"""Ollama's Modelfile, and its parameters, as the values of a set-up."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..errors import InputError
from ..settings import LISTS, OLLAMA_OPTIONS, Settings, from_ollama, parse

_LOADING = {"num_ctx": "ctx", "num_gpu": "gpu_layers", "num_thread": "threads"}
_NAMED_ONCE = {"FROM": "model", "DRAFT": "draft", "SYSTEM": "system"}
_OWN_TEMPLATE = "the template in the model's file is used, or one that --chat-template names"
# Why each is left out.
UNUSED = {
    **dict.fromkeys(("TEMPLATE", "RENDERER", "PARSER"), _OWN_TEMPLATE),
    "MESSAGE": "a set-up holds no turns, so put examples into the system prompt",
    "LICENSE": "it changes no answer",
    "REQUIRES": "it names a version of Ollama",
}
_KEYWORDS = (*_NAMED_ONCE, "PARAMETER", "ADAPTER", *UNUSED)
_BLOCK = '"""'


class Recipe(NamedTuple):
    values: dict[str, Any]
    notices: list[str]  # of what is left out


class _Instruction(NamedTuple):
    line: int
    keyword: str
    subject: str  # a parameter's name, or a message's role
    value: str


def from_parameters(parameters: Mapping[str, Any]) -> Recipe:
    """Our own settings may stand among Ollama's."""
    own = {name: value for name, value in parameters.items() if name in Settings.__annotations__}
    values = own | from_ollama(parameters)
    for theirs, ours in _LOADING.items():
        value = parameters.get(theirs)
        leaves_it_open = value == 0 and ours != "gpu_layers"
        if value is not None and not leaves_it_open:
            values[ours] = value
    unknown = parameters.keys() - own.keys() - OLLAMA_OPTIONS.keys() - _LOADING.keys()
    return Recipe(
        values={name: value for name, value in values.items() if value is not None},
        notices=[f"The parameter {name:.80} is not used: edge-smcsd has no such setting." for name in sorted(unknown)],
    )


def _unquoted(first: str, lines: Iterator[tuple[int, str]]) -> str | None:
    """A value in quotes goes on until a line ends with them. None if none does."""
    quote = next((mark for mark in (_BLOCK, '"') if first.startswith(mark)), None)
    if quote is None:
        return first.strip()
    parts = [first.removeprefix(quote)]
    while not parts[-1].rstrip().endswith(quote):
        following = next(lines, None)
        if following is None:
            return None
        parts.append(following[1])
    return "\n".join(parts).rstrip().removesuffix(quote)


def _first_word(text: str) -> tuple[str, str]:
    word, rest = [*text.split(maxsplit=1), "", ""][:2]
    return word, rest


def _instructions(path: Path) -> Iterator[_Instruction]:
    lines = enumerate(files.read_text(path).split("\n"), 1)
    for number, line in lines:
        word, rest = _first_word(line.strip("\u200b\ufeff\x1a"))
        if not word or word.startswith("#"):
            continue
        keyword = word.upper()
        if keyword not in _KEYWORDS:
            raise InputError(f"{path}, line {number}: {word!r:.40} is none of {', '.join(_KEYWORDS)}")
        subject, rest = _first_word(rest) if keyword in ("PARAMETER", "MESSAGE") else ("", rest)
        if not rest:
            raise InputError(f"{path}, line {number}: {keyword} {subject:.40} lacks its value".replace("  ", " "))
        if rest.startswith("“") and rest.rstrip().endswith(("”", "“")):
            raise InputError(f'{path}, line {number}: its quotes are curly; write straight ones, as in "text"')
        value = _unquoted(rest, lines)
        if value is None:
            raise InputError(f"{path}, line {number}: its quotes are never closed at the end of a line")
        yield _Instruction(number, keyword, subject.lower().replace("-", "_"), value)


def _typed(name: str, value: str) -> Any:
    """Ollama's parameters are numbers, but for `stop`."""
    if name not in OLLAMA_OPTIONS and name not in _LOADING:
        return parse(Settings, {name: value})[name] if name in Settings.__annotations__ else value
    number = value.partition("#")[0].strip()
    try:
        return int(number) if re.fullmatch(r"[-+]?\d+", number) else float(number)
    except ValueError:
        raise InputError(f"{name} must be a number, not {value!r:.40}") from None


def read_modelfile(path: Path) -> Recipe:
    """Its paths are still relative to its folder."""
    values: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    notices = {}
    for line, keyword, subject, value in _instructions(path):
        if keyword in UNUSED:
            notices[keyword] = f"{keyword} is not used: {UNUSED[keyword]}."
        elif keyword == "ADAPTER":
            values.setdefault("lora", []).append(value)
        elif keyword == "FROM" and "mmproj" in values:
            notices[keyword] = f"The FROM of line {line} is not used: a set-up has one model, and one projector."
        elif keyword == "FROM" and "model" in values:  # as `ollama show --modelfile` names a projector
            values["mmproj"] = value
        elif keyword in _NAMED_ONCE:
            values[_NAMED_ONCE[keyword]] = value
        elif subject in LISTS:
            parameters.setdefault(subject, []).append(value)
        else:
            try:
                parameters[subject] = _typed(subject, value)
            except InputError as error:
                raise InputError(f"{path}, line {line}: {error}") from None
    if "model" not in values:
        raise InputError(f"{path} has no FROM line, which names its model")
    recipe = from_parameters(parameters)
    return Recipe(values | recipe.values, [*notices.values(), *recipe.notices])
