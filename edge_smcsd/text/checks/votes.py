"""What a candidate's answer is, for a vote. None means that it gives none."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from ...errors import InputError
from .check import called
from .searches import Pattern

Reader = Callable[[str], Any]
MOST_DIGITS = 100  # a longer number is a model's stutter, and JSON could not carry it
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
_FIELD = re.compile(r"[\w -]+(\.[\w -]+)*")


def final_number(text: str) -> Decimal | None:
    """The number after the last mark of an answer, or else the last number."""
    *before_marks, after_last_mark = re.split(r"####|\\boxed\{|[Aa]nswer is", text)
    marked = _NUMBER.findall(after_last_mark) if before_marks else []
    candidates = marked[:1] or _NUMBER.findall(text)[-1:]
    return Decimal(candidates[0].replace(",", "")) if candidates else None


def _number(text: str) -> int | float | None:
    number = final_number(text)
    if number is None or number.adjusted() >= MOST_DIGITS:
        return None
    return int(number) if number == int(number) else float(number)


def _text(text: str) -> str | None:
    return " ".join(text.split()).casefold().rstrip(".!") or None


def _field(path: list[str], text: str) -> Any:
    try:
        value = json.loads(text)
        for name in path:
            value = value[name]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return value


def reader_of(vote: Any, fields: set[str]) -> Reader:
    """`fields` are the names of the properties in any schema, at any depth."""
    if callable(vote):
        return partial(called, vote, field="vote")
    if isinstance(vote, str):
        path = [vote] if vote in fields else vote.split(".")
        if fields.issuperset(path):
            return partial(_field, path)
        if vote in ("number", "text"):
            return _number if vote == "number" else _text
        if _FIELD.fullmatch(vote):  # as a regular expression it could only ever find itself
            known = "'number', 'text', a field of the schema or a regular expression"
            raise InputError(f"vote must be {known}, and {vote!r:.80} is none of them", "vote")
    return Pattern(vote, "vote").last_in
