"""`batch`."""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import click

from ... import files
from ...errors import EdgeError, InputError
from ...models.pairs import set_up_of
from ...progress import progress_bar
from ...system.console import is_terminal
from .. import options, signals
from ..batches import records
from ..batches.job import Answer, Job, Json
from ..batches.lines import Jobs
from ..batches.results import results_file
from ..command_check import CommandCheck, check_options, command_check
from ..conversations import opening
from ..conversations.talk import piped_text
from ..grouping import GroupedCommand
from ..output import note

MOST_NOTICES = 10


class _Destination(NamedTuple):
    missing: list[Job]
    add: Callable[[Job, Json], None]
    is_terminal: bool = False


def _of_record(record: records.Record, wording: str, attached: Sequence[str], source: Path, maker: Jobs) -> Job:
    prompt = records.filled(wording, record, source, needs_a_field=not attached)
    paths = [records.value_of(name, record, source) for name in attached]
    return maker.of_record(prompt, record.fields, record.number, paths, f"{source}, line {record.line},")


def _jobs(prompts: Path, template: str | None, attached: Sequence[str], maker: Jobs) -> list[Job]:
    if attached and template is None:
        raise InputError('--attach needs a --template; a line of its own names its files under "images"')
    text = piped_text() if str(prompts) == "-" else files.read_text(prompts)
    if template is not None:
        wording = files.read_text(Path(template)).rstrip("\n") if os.path.isfile(template) else template
        jobs = [_of_record(one, wording, attached, prompts, maker) for one in records.read_records(text, prompts)]
    elif prompts.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{prompts} needs a --template, such as 'Translate: {{text}}'")
    else:
        jobs = maker.of_lines(text, prompts)
    if not jobs:
        raise InputError(f"{prompts} holds no prompts")
    for notice in list(maker.passed_over.values())[:MOST_NOTICES]:
        note(notice)
    return jobs


@contextmanager
def _destination(output: Path | None, jobs: list[Job]) -> Iterator[_Destination]:
    if output and (output.is_file() or not output.exists()) and not output.is_relative_to("/dev"):
        with results_file(output, jobs) as results:
            yield _Destination(results.missing, results.add)
        return
    with output.open("a", encoding="utf-8", newline="") if output else nullcontext(sys.stdout) as stream:
        yield _Destination(
            jobs, lambda _, result: print(json.dumps(result), file=stream, flush=True), is_terminal(stream)
        )


def _answer(
    destination: _Destination, total: int, server: str | None, loading: Json, check: CommandCheck | None
) -> int:
    """Gives how many failed."""
    from ..batches.asking import asker

    failures = 0
    done = total - len(destination.missing)
    first_model = destination.missing[0].body.get("model")
    if isinstance(first_model, str) and not server:
        loading = {**loading, "model": first_model, "download": False}  # a file of data starts no download
    # Results on a terminal show the progress themselves.
    bar = nullcontext(lambda _done, _total: None) if destination.is_terminal else progress_bar("Answering")
    with asker(server, loading, defaults={"check": check} if check else {}) as asking, bar as progress:

        def take(job: Job, answer: Answer) -> None:
            nonlocal done, failures
            result = job.result(answer)
            destination.add(job, result)
            if result.get("error"):
                failures += 1
            done += 1
            progress(done, total)

        progress(done, total)
        asking.run(destination.missing, take)
    return failures


@click.command(cls=GroupedCommand)
@click.argument("prompts", type=click.Path(path_type=Path, allow_dash=True))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Write the results here. Another run does only the lines that have changed or failed.",
)
@click.option(
    "--template", metavar="TEXT|FILE", help="PROMPTS holds records, in JSON Lines or CSV, for this text's {fields}."
)
@click.option(
    "--attach", metavar="FIELD", multiple=True, help="This field of a record is a picture's or a sound's path."
)
@click.option(
    "--schema", "--format", metavar="FILE|JSON", help="Hold each reply to a JSON Schema; 'json' allows any object."
)
@click.option("--stats", is_flag=True, help="Add tokens and statistics to the results of records and OpenAI's lines.")
@options.model_options
@check_options
@opening.server_option
def batch(
    *,
    prompts: Path,
    output: Path | None,
    template: str | None,
    attach: tuple[str, ...],
    schema: str | None,
    stats: bool,
    **given: Any,
) -> None:
    """Answer many prompts in shared batches, and write a line of JSON for each, in order.

    Each line of PROMPTS has a "prompt" or "messages", and may have an "id", a "system", a "schema", "images" and
    settings.
    Or it is a line of one of OpenAI's batches.
    """
    signals.catch_termination()
    with command_check(given) as check:
        server = given.pop("server")
        loading, shared = options.split(given)
        opening.check_remote(server, loading)
        shared["system"] = loading.pop("system", None)
        shared["schema"] = options.read_schema(schema) if schema else None
        maker = Jobs(
            shared,
            model=loading.get("model"),
            draft=loading.get("draft"),
            ctx=loading.get("ctx"),
            with_stats=stats,
            check=check.command if check else None,
            lora=loading.get("lora"),
            seeing={name: loading[name] for name in ("mmproj", "image_tokens") if name in loading},
            folder=prompts.parent,
            set_up_of=(lambda _: {}) if server else functools.cache(set_up_of),
        )
        jobs = _jobs(prompts, template, attach, maker)
        with _destination(output, jobs) as destination:
            failures = _answer(destination, len(jobs), server, loading, check) if destination.missing else 0
    if failures:
        raise EdgeError(f'{failures} of {len(jobs)} prompts were refused or failed; their lines have an "error"')
