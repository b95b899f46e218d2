"""A user's own records, in JSON Lines or CSV, and the template that makes a prompt of each."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ... import files
from ...errors import InputError
from .job import Json

# {name} or {{ name }}. A name has no quotes, so an example of JSON in the template stays as it is.
_FIELD = re.compile(r"""\{\{([^{}"\n]+)\}\}|\{([^{}"\n]+)\}""")
_LOOKS_LIKE_A_NAME = re.compile(r"\w[\w. -]*")
_DELIMITERS = ",;\t"  # spreadsheets write the second where the first marks decimals


class Record(NamedTuple):
    number: int  # counted from 1, without a heading or empty lines
    line: int
    fields: Json


def read_records(text: str, source: Path) -> list[Record]:
    is_json = source.suffix.lower() not in (".csv", ".tsv") and text.lstrip().startswith(("{", "["))
    rows = _json_rows(text, source) if is_json else _csv_rows(text, source)
    return [Record(number, line, fields) for number, (line, fields) in enumerate(rows, 1)]


def _json_rows(text: str, source: Path) -> Iterator[tuple[int, Json]]:
    for number, row in files.parse_json_lines(text, source):
        if not isinstance(row, dict):
            raise InputError(f"{source}, line {number}, is not a JSON object; each line holds one record")
        yield number, row


def _csv_rows(text: str, source: Path) -> Iterator[tuple[int, Json]]:
    csv.field_size_limit(files.LONGEST_TEXT)
    heading = re.sub('"[^"]*"', "", text.lstrip().partition("\n")[0])
    delimiter = "\t" if source.suffix.lower() == ".tsv" else max(_DELIMITERS, key=heading.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    names: list[str] = []
    try:
        for row in reader:
            place = f"{source}, line {reader.line_num},"
            if not any(map(str.strip, row)):
                continue
            if not names:
                names = [name.strip() for name in row]
                _check_names(names, place)
            elif len(row) < len(names) or any(row[len(names) :]):
                problem = f"has {len(row)} fields, and the heading {delimiter.join(names)!r:.80} has {len(names)}"
                raise InputError(f"{place} {problem}; put the heading first, and quote a text that holds {delimiter!r}")
            else:
                yield reader.line_num, {name: value for name, value in zip(names, row) if name}
    except csv.Error as error:
        raise InputError(f"{source}, line {reader.line_num}, is not valid CSV: {error}; check its quotes") from None


def _check_names(names: list[str], place: str) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{place} has two columns called {name!r:.80}")
        seen.add(name)


def _looked_up(name: str, fields: Json) -> Any:
    """`a.b` reaches into an object. Raises LookupError."""
    if name in fields:
        return fields[name]
    in_other_case = [value for key, value in fields.items() if key.casefold() == name.casefold()]
    if len(in_other_case) == 1:
        return in_other_case[0]
    found: Any = fields
    for step in name.split("."):
        if not isinstance(found, dict):
            raise KeyError(step)
        found = found[step]
    return found


def value_of(name: str, record: Record, source: Path) -> Any:
    try:
        return _looked_up(name, record.fields)
    except LookupError:
        present = f"{', '.join(record.fields):.200}"
        raise InputError(f"{source}, line {record.line}, has no field {name!r:.80}; it has {present}") from None


def filled(template: str, record: Record, source: Path, needs_a_field: bool = True) -> str:
    """In one pass, so that braces within the data stay as they are."""
    used = []

    def value_for(found: re.Match[str]) -> str:
        name = (found[1] or found[2]).strip()
        try:
            value = value_of(name, record, source)
        except InputError:
            if not _LOOKS_LIKE_A_NAME.fullmatch(name):
                return found[0]
            raise
        used.append(name)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    prompt = _FIELD.sub(value_for, template)
    if needs_a_field and not used:
        example = next(iter(record.fields), "text")
        raise InputError(f"--template is no file, or names no field; write one in braces, such as {{{example:.80}}}")
    return prompt
