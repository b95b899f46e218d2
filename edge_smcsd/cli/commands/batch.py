"""`batch`."""

import hashlib
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import click

from ... import files
from ...errors import EdgeError, InputError
from ...progress import Progress, progress_bar
from ...settings import DEFAULTS, Settings, pick
from ...smc.method import resolve
from .. import options
from ..conversations import opening
from ..conversations.backend import Answer, Backend
from ..conversations.talk import described, piped_text
from ..grouping import GroupedCommand

AHEAD = 4  # batches of replies that are started beyond the oldest, so that a long one leaves no row idle
Json = dict[str, Any]
_RESULT_START = b'{"id": '


class _Line(NamedTuple):
    id: Any
    arguments: Json  # for `chat`

    def key(self, loading: Json) -> str:
        """Ties a result to its prompt and settings. It is stored, so it must stay the same in every version."""
        models = [loading.get("model"), loading.get("draft")]
        shaping = json.dumps([models, [self.id, self.arguments]], sort_keys=True)
        return hashlib.sha256(shaping.encode()).hexdigest()[:12]


def _asks_something(row: Any) -> bool:
    return isinstance(row, dict) and (isinstance(row.get("prompt"), str) or isinstance(row.get("messages"), list))


def _line(text: str, number: int, source: object, shared: Json) -> _Line:
    place = f"{source}, line {number},"
    row = files.parse_json(text, place)
    if isinstance(row, str):
        row = {"prompt": row}
    if not _asks_something(row):
        raise InputError(f'{place} needs a "prompt" or "messages"')
    arguments = shared | pick(Settings, row)
    arguments |= {name: row[name] for name in ("system", "schema", "think") if name in row}
    try:
        resolve(pick(Settings, arguments))
    except InputError as error:
        raise InputError(f"{place} is wrong: {error}") from None
    arguments["messages"] = row["messages"] if "messages" in row else [{"role": "user", "content": row["prompt"]}]
    return _Line(id=row.get("id", number), arguments=arguments)


def _lines(prompts: Path, shared: Json) -> list[_Line]:
    whole = piped_text() if str(prompts) == "-" else files.read_text(prompts)
    lines = [_line(text, number, prompts, shared) for number, text in enumerate(whole.split("\n"), 1) if text.strip()]
    if not lines:
        raise InputError(f"{prompts} holds no prompts")
    return lines


def _resumed(output: Path, keys: list[str]) -> list[Json]:
    """The results that are there already. Half a line, which a kill may leave, is cut off."""
    if not output.is_file():
        return []
    *whole_lines, half_line = output.read_bytes().split(b"\n")
    try:
        results = list(map(json.loads, whole_lines))
        keys_agree = [result["key"] for result in results] == keys[: len(results)]
    except (ValueError, LookupError, TypeError, RecursionError):
        keys_agree = False
    if not keys_agree or not _RESULT_START.startswith(half_line[: len(_RESULT_START)]):
        raise InputError(f"{output} holds something else, or the results of other prompts or settings; choose another")
    if half_line:
        os.truncate(output, output.stat().st_size - len(half_line))
    return results


def _started(backend: Backend, line: _Line) -> Answer | InputError:
    try:
        return backend.chat(**line.arguments, trim=False)
    except InputError as error:
        return error


def _result(started: Answer | InputError) -> Json:
    if isinstance(started, InputError):
        return {"error": str(started)}
    try:
        return described(started)
    except InputError as error:
        return {"error": str(error)}


def _results(backend: Backend, lines: list[_Line], ahead: int) -> Iterator[Json]:
    """In order."""
    waiting = deque(lines)
    running: deque[Answer | InputError] = deque()
    while waiting or running:
        while waiting and len(running) < ahead:
            running.append(_started(backend, waiting.popleft()))
        yield _result(running.popleft())


def _progress_beside(file: TextIO) -> AbstractContextManager[Progress]:
    """Results on a terminal show the progress themselves."""
    return nullcontext(lambda _done, _total: None) if file.isatty() else progress_bar("Answering")


@click.command(cls=GroupedCommand)
@click.argument("prompts", type=click.Path(path_type=Path, allow_dash=True))
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="Write the results here, and resume if it holds some."
)
@click.option(
    "--schema", "--format", metavar="FILE|JSON", help="Hold each reply to a JSON Schema; 'json' allows any object."
)
@options.model_options
@opening.server_option
def batch(prompts: Path, output: Path | None, schema: str | None, server: str | None, **given: Any) -> None:
    """Answer many prompts in shared batches, and write a line of JSON for each, in order.

    Each line of PROMPTS has a "prompt" or "messages", and may have an "id", a "system", a "schema" and settings.
    """
    loading, shared = options.split(given)
    opening.check_remote(server, loading)
    shared["system"] = loading.pop("system", None)
    shared["schema"] = options.read_schema(schema) if schema else None
    lines = _lines(prompts, shared)
    keys = [line.key(loading) for line in lines]
    resumed = _resumed(output, keys) if output else []
    failures = sum("error" in result for result in resumed)
    done = len(resumed)
    if done < len(lines):
        ahead = AHEAD * (DEFAULTS | loading)["parallel"]
        with (
            output.open("a") if output else nullcontext(sys.stdout) as file,
            closing(opening.open_backend(server, loading)) as backend,
            _progress_beside(file) as progress,
        ):
            progress(done, len(lines))
            for result in _results(backend, lines[done:], ahead):
                print(json.dumps({"id": lines[done].id, "key": keys[done], **result}), file=file, flush=True)
                if "error" in result:
                    failures += 1
                done += 1
                progress(done, len(lines))
    if failures:
        raise EdgeError(f'{failures} of {len(lines)} prompts were refused; their lines have an "error"')
