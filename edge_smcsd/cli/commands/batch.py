"""`batch`."""

import hashlib
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import click

from ... import files
from ...errors import EdgeError, InputError
from ...progress import progress_bar
from ...settings import DEFAULTS, Settings, pick
from ...smc.method import resolve
from .. import options
from ..conversations import backend
from ..conversations.backend import Answer, Model
from ..conversations.talk import described, piped_text

AHEAD = 4  # batches of replies that are started beyond the oldest, so that a long one leaves no row idle
Json = dict[str, Any]


def _requests(text: str, source: object, shared: Json) -> Iterator[tuple[Any, Json]]:
    """Each line's id, and its arguments for `chat`."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            row = files.parse_json(line, place := f"{source}, line {number},")
            row = {"prompt": row} if isinstance(row, str) else row
            if not isinstance(row, dict) or not (
                isinstance(row.get("prompt"), str) or isinstance(row.get("messages"), list)
            ):
                raise InputError(f'{place} needs a "prompt" or "messages"')
            asked = (
                shared | pick(Settings, row) | {key: row[key] for key in ("system", "schema", "think") if key in row}
            )
            try:
                resolve(pick(Settings, asked))
            except InputError as error:
                raise InputError(f"{place} is wrong: {error}") from None
            messages = row["messages"] if "messages" in row else [{"role": "user", "content": row["prompt"]}]
            yield row.get("id", number), asked | {"messages": messages}


def _resumed(output: Path, keys: list[str]) -> list[Json]:
    """The results that are there already. Half a line, which a kill may leave, is cut off."""
    *whole, rest = output.read_bytes().split(b"\n") if output.is_file() else [b""]
    try:
        results = list(map(json.loads, whole))
        ours = [result["key"] for result in results] == keys[: len(results)] and b'{"id": '.startswith(rest[:7])
    except (ValueError, LookupError, TypeError, RecursionError):
        ours = False
    if not ours:
        raise InputError(f"{output} holds something else, or the results of other prompts or settings; choose another")
    if rest:
        os.truncate(output, output.stat().st_size - len(rest))
    return results


def _results(model: Model, requests: list[Json], ahead: int) -> Iterator[Json]:
    waiting, running = deque(requests), deque["Answer | InputError"]()
    while waiting or running:
        while waiting and len(running) < ahead:
            try:
                running.append(model.chat(**waiting.popleft()))
            except InputError as error:
                running.append(error)
        try:
            if isinstance(reply := running.popleft(), InputError):
                raise reply
            yield described(reply)
        except InputError as error:
            yield {"error": str(error)}


@click.command()
@click.argument("prompts", type=click.Path(path_type=Path, allow_dash=True))
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="Write the results here, and resume if it holds some."
)
@click.option(
    "--schema", "--format", metavar="FILE|JSON", help="Hold each reply to a JSON Schema; 'json' allows any object."
)
@backend.server_option
@options.model_options
def batch(prompts: Path, output: Path | None, schema: str | None, server: str | None, **given: Any) -> None:
    """Answer many prompts in shared batches, and write a line of JSON for each, in order.

    Each line of PROMPTS has a "prompt" or "messages", and may have an "id", a "system", a "schema" and settings.
    """
    loading, shared = options.split(given)
    backend.check_remote(server, loading)
    shared |= {"system": loading.pop("system", None), "schema": options.read_schema(schema) if schema else None}
    rows = list(_requests(piped_text() if str(prompts) == "-" else files.read_text(prompts), prompts, shared))
    if not rows:
        raise InputError(f"{prompts} holds no prompts")
    shaping = loading.get("model"), loading.get("draft")
    keys = [hashlib.sha256(json.dumps([shaping, row], sort_keys=True).encode()).hexdigest()[:12] for row in rows]
    done = _resumed(output, keys) if output else []
    failures, left = sum("error" in result for result in done), [asked for _, asked in rows[len(done) :]]
    if left:
        with (
            output.open("a") if output else nullcontext(sys.stdout) as file,
            closing(backend.open_model(server, loading)) as model,
            nullcontext(lambda *_: None) if file.isatty() else progress_bar("Answering") as progress,
        ):
            progress(len(done), len(rows))
            for i, result in enumerate(_results(model, left, AHEAD * (DEFAULTS | loading)["parallel"]), len(done)):
                print(json.dumps({"id": rows[i][0], "key": keys[i], **result}), file=file, flush=True)
                failures += "error" in result
                progress(i + 1, len(rows))
    if failures:
        raise EdgeError(f'{failures} of {len(rows)} prompts were refused; their lines have an "error"')
