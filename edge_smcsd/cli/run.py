"""`run`."""

import dataclasses
import sys
from typing import Any

import click

from .. import files
from ..errors import InputError
from . import options
from .output import note, print_json, printable

MOST_PIPED_BYTES = 1 << 26


def read_prompt(words: tuple[str, ...]) -> str:
    """Piped input, then the arguments."""
    piped = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(MOST_PIPED_BYTES + 1)
    if len(piped) > MOST_PIPED_BYTES:
        raise InputError(f"the piped input is over {files.size_text(MOST_PIPED_BYTES)}, far past any context")
    prompt = "\n\n".join(part for part in (files.decode_text(piped).rstrip("\n"), " ".join(words)) if part)
    if not prompt:
        raise InputError("there is no prompt: give one as an argument, or pipe it in")
    return prompt


def answer_once(
    prompt: str | list[dict[str, Any]], loading: dict[str, Any], settings: dict[str, Any], as_json: bool = False
) -> str:
    """Print the reply to messages, or the continuation of raw text."""
    from .. import load

    with load(**options.for_one_user(loading, settings)) as llm:
        if isinstance(prompt, str):
            reply = llm.complete(prompt, **{name: value for name, value in settings.items() if name != "think"})
        else:
            reply = llm.chat(prompt, **settings)
        if as_json:
            results = {"text": reply.text, "reasoning": reply.reasoning, "tokens": reply.tokens}
            print_json({**results, "finish_reason": reply.finish_reason, "stats": dataclasses.asdict(reply.stats)})
            return reply.text
        for piece in reply:
            print(printable(piece), end="", flush=True)
        print(flush=True)
        if reply.finish_reason == "length" and reply.stats.prompt_tokens + len(reply.tokens) >= llm.info.ctx:
            note("The reply was cut because the context is full; raise --ctx.")
        return reply.text


@click.command()
@click.argument("prompt", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object with the text, tokens and statistics.")
@click.option("--schema", metavar="FILE|JSON", help="Hold the reply to a JSON Schema; 'json' allows any object.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@options.model_options
def run(prompt: tuple[str, ...], as_json: bool, schema: str | None, raw: bool, **given: Any) -> None:
    """Print one reply. Piped input comes before the PROMPT."""
    loading, settings = options.split(given)
    if schema:
        settings["schema"] = options.read_schema(schema)
    text = read_prompt(prompt)
    answer_once(text if raw else [{"role": "user", "content": text}], loading, settings, as_json)
