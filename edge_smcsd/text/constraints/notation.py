"""How values are spelled in a tool call: JSON, or one of its near relations."""

import ast
import json
import re
from typing import Any, NamedTuple

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile(rf"(?:{'|'.join(_WORDS)})\b|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?", re.A)
# Some templates leave quotes within a string unescaped, so it ends only where a value can.
_QUOTED = re.compile(r"""(["'])((?:[^\\]|\\.)*?)\1(?=\s*(?:[,:)\]}]|\Z))""", re.S)
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\(?:U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|.)", re.S)
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_SPACE = re.compile(r"\s*")


class Read(NamedTuple):
    value: Any
    end: int  # in the text


class Notation(NamedTuple):
    true: str = "true"
    false: str = "false"
    null: str = "null"
    quote: str = '"'  # any other is a marker, within which nothing is escaped; keys are then bare

    @property
    def escapes(self) -> bool:
        return self.quote == '"'

    def key(self, name: str) -> str:
        return self.write(name) if self.escapes else name

    def write(self, value: Any) -> str:
        comma = ", " if self.escapes else ","
        colon = ": " if self.escapes else ":"
        if isinstance(value, dict):
            return "{" + comma.join(self.key(key) + colon + self.write(item) for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return f"[{comma.join(map(self.write, value))}]"
        if value is None:
            return self.null
        if isinstance(value, bool):
            return self.true if value else self.false
        if isinstance(value, str) and not self.escapes:
            return self.quote + value + self.quote
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its escape

    def spellings(self, value: Any) -> list[str]:
        """All that a model may use. One that writes Python slips into JSON too."""
        if self is PYTHON:
            return list(dict.fromkeys([self.write(value), repr(value), JSON.write(value)]))
        if value is None and not self.escapes:
            return [self.null, PYTHON.null]  # the second is what Gemma's first templates write
        return [self.write(value)]

    def read(self, text: str, at: int) -> Read:
        """The value that starts here. Raises ValueError if there is none."""
        at = skip_space(text, at)
        if not self.escapes and text.startswith(self.quote, at):
            start = at + len(self.quote)
            stop = text.index(self.quote, start)
            return Read(text[start:stop], stop + len(self.quote))
        if text.startswith(("[", "{"), at):
            return self._container(text, at)
        if quoted := _QUOTED.match(text, at):
            return Read(_ESCAPE.sub(_unescaped, quoted[2]), quoted.end())
        if scalar := _SCALAR.match(text, at):
            value = _WORDS[scalar[0]] if scalar[0] in _WORDS else json.loads(scalar[0])
            return Read(value, scalar.end())
        raise ValueError("no value")

    def _key(self, text: str, at: int) -> Read:
        """With its colon."""
        is_quoted = text.startswith((self.quote, '"', "'"), at)
        bare = None if is_quoted else _BARE_KEY.match(text, at)
        key = Read(bare[0].strip(), bare.end()) if bare else self.read(text, at)
        colon = skip_space(text, key.end)
        if not text.startswith(":", colon):
            raise ValueError("no colon")
        return Read(key.value, colon + 1)

    def _container(self, text: str, at: int) -> Read:
        is_object = text[at] == "{"
        closing = "}" if is_object else "]"
        keys = []
        items = []
        at = skip_space(text, at + 1)
        while not text.startswith(closing, at):
            if is_object:
                key, at = self._key(text, at)
                keys.append(key)
            item, at = self.read(text, at)
            items.append(item)
            at = skip_space(text, at)
            if text.startswith(",", at):
                at = skip_space(text, at + 1)
            elif not text.startswith(closing, at):
                raise ValueError("no comma")
        return Read(dict(zip(keys, items)) if is_object else items, at + 1)


JSON = Notation()
PYTHON = Notation(true="True", false="False", null="None")
GEMMA = Notation(quote='<|"|>')


def skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _unescaped(found: re.Match[str]) -> str:
    """JSON's escapes, with their surrogate pairs, and then Python's. An unknown one stays as it is."""
    escape = found[0]
    try:
        return str(json.loads(f'"{escape}"'))
    except ValueError:
        is_pythons = len(escape) > 2 or escape == "\\'"
        return str(ast.literal_eval(f'"{escape}"')) if is_pythons else escape
