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
_BARE_KEY, _SPACE = re.compile(r"[^:,{}\[\]]+"), re.compile(r"\s*")


class Notation(NamedTuple):
    words: tuple[str, str, str] = ("true", "false", "null")
    quote: str = '"'  # any other is a marker, within which nothing is escaped; keys are then bare

    @property
    def escapes(self) -> bool:
        return self.quote == '"'

    def key(self, name: str) -> str:
        return self.write(name) if self.escapes else name

    def write(self, value: Any) -> str:
        comma, colon = (", ", ": ") if self.escapes else (",", ":")
        if isinstance(value, dict):
            return "{" + comma.join(self.key(key) + colon + self.write(item) for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return f"[{comma.join(map(self.write, value))}]"
        if isinstance(value, bool | None):
            return self.words[(True, False, None).index(value)]
        if isinstance(value, str) and not self.escapes:
            return self.quote + value + self.quote
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()

    def read(self, text: str, at: int) -> tuple[Any, int]:
        """The value that starts here, and where it ends. Raises ValueError if there is none."""
        at = skip_space(text, at)
        if not self.escapes and text.startswith(self.quote, at):
            end = text.index(self.quote, at + len(self.quote))
            return text[at + len(self.quote) : end], end + len(self.quote)
        if text.startswith(("[", "{"), at):
            return self._container(text, at)
        if quoted := _QUOTED.match(text, at):
            return _ESCAPE.sub(_unescaped, quoted[2]), quoted.end()
        if scalar := _SCALAR.match(text, at):
            return _WORDS[scalar[0]] if scalar[0] in _WORDS else json.loads(scalar[0]), scalar.end()
        raise ValueError("no value")

    def _container(self, text: str, at: int) -> tuple[Any, int]:
        closing, keys, items = "]" if text[at] == "[" else "}", [], []
        at += 1
        while not text.startswith(closing, at := skip_space(text, at)):
            if closing == "}":
                bare = None if text.startswith((self.quote, '"', "'"), at) else _BARE_KEY.match(text, at)
                key, at = (bare[0].strip(), bare.end()) if bare else self.read(text, at)
                if not text.startswith(":", at := skip_space(text, at)):
                    raise ValueError("no colon")
                keys.append(key)
                at += 1
            item, at = self.read(text, at)
            items.append(item)
            if not text.startswith((",", closing), at := skip_space(text, at)):
                raise ValueError("no comma")
            at += text[at] == ","
        return dict(zip(keys, items)) if closing == "}" else items, at + 1


JSON, PYTHON, GEMMA = Notation(), Notation(("True", "False", "None")), Notation(quote='<|"|>')


def skip_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _unescaped(escape: re.Match[str]) -> str:
    """JSON's escapes, with their surrogate pairs, and then Python's. An unknown one stays as it is."""
    try:
        return str(json.loads(f'"{escape[0]}"'))
    except ValueError:
        return str(ast.literal_eval(f'"{escape[0]}"')) if len(escape[0]) > 2 or escape[0] == "\\'" else escape[0]
