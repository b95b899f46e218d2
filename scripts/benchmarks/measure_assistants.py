"""What assistants ask of a model: a long system prompt after a restart, a crowd that shares one, and a schema."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edge_smcsd import LLM, Reply, load
from edge_smcsd.api.loading import load_with
from edge_smcsd.evaluate.background import background
from edge_smcsd.evaluate.samples import asking
from edge_smcsd.evaluate.speed import read_prompts
from edge_smcsd.settings import DEFAULT_MODEL

CLIENTS, TURNS, TOKENS = 8, 3, 48
FIELDS = {"title": "string", "author_name": "string", "year_published": "integer", "in_print": "boolean"}
BOOK = {"properties": {name: {"type": kind} for name, kind in FIELDS.items()}, "required": list(FIELDS)}
BOOKS = {"type": "array", "items": BOOK, "minItems": 5}


def timed(start: Callable[[], list[Reply]]) -> tuple[list[Reply], float]:
    started, replies = time.perf_counter(), start()
    assert all(reply.finish_reason for reply in replies)
    return replies, time.perf_counter() - started


def restart(model: str, questions: list[str], prompt_folder: Path) -> None:
    seconds, system = [], ""
    for question in questions[: 1 + TURNS]:
        with load_with(model, None, {}, prompt_folder=prompt_folder) as llm:
            system = system or background(llm, question, 3000)
            seconds.append(timed(lambda: [llm.chat(asking(question, system), max_tokens=1)])[1])  # noqa: B023
    print(f"First token: {seconds[0]:.2f} s cold; after a restart", *(f"{later:.2f} s" for later in seconds[1:]))


def together(llm: LLM, questions: list[str], systems: list[str], **settings: Any) -> tuple[list[Reply], float]:
    return timed(lambda: [llm.chat(asking(*asked), **settings) for asked in zip(questions, systems)])


def shared_prefix(llm: LLM, questions: list[str]) -> None:
    system = background(llm, "?", 2000)
    replies, _ = together(llm, questions, [system] * CLIENTS, max_tokens=8)
    read = sum(reply.stats.prompt_tokens - reply.stats.cached_tokens for reply in replies)
    print(f"{CLIENTS} requests at once read {read} tokens, of {sum(reply.stats.prompt_tokens for reply in replies)}")


def crowd(llm: LLM, questions: list[str]) -> None:
    """Each turn has new questions, which are read before it is timed."""
    system, ratios = background(llm, "?", 300, variant=1), []
    for turn in range(TURNS):
        asked = questions[turn * (CLIENTS + 2) :][: CLIENTS + 2]
        speeds = []
        for groups in ([asked[:CLIENTS]], [[one] for one in asked[CLIENTS:]]):
            tokens = seconds = 0.0
            for group in groups:
                together(llm, group, [system] * CLIENTS, max_tokens=1)
                replies, spent = together(llm, group, [system] * CLIENTS, max_tokens=TOKENS)
                tokens, seconds = tokens + sum(len(reply.tokens) for reply in replies), seconds + spent
            speeds.append(tokens / seconds)
        ratios.append(speeds[0] / speeds[1])
        print(f"{CLIENTS} clients: {speeds[0]:.1f} tokens/s; one: {speeds[1]:.1f}")
    print(f"Their ratio: {statistics.mean(ratios):.2f} ± {statistics.stdev(ratios) / TURNS**0.5:.2f}")


def schema(llm: LLM) -> None:
    ratios = []
    for topic in ("the sea", "war", "cooking", "physics", "music", "travel"):
        asked = asking(f"List five books about {topic}, with each one's author, year, and whether it is in print.")
        free, held = (llm.chat(asked, schema=one, max_tokens=2 * TOKENS, cache=False).stats for one in (None, BOOKS))
        ratios.append(held.tokens_per_second / free.tokens_per_second)
    print(f"Under a schema: {statistics.mean(ratios):.2f} ± {statistics.stdev(ratios) / len(ratios) ** 0.5:.2f} × free")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("-m", "--model", default=DEFAULT_MODEL)
def main(data: Path, model: str) -> None:
    questions = [text for text in read_prompts(data) if len(text) < 100]
    with tempfile.TemporaryDirectory() as empty:
        restart(model, questions, Path(empty))
    with load(model, disk_cache=0) as llm:
        shared_prefix(llm, questions)
        crowd(llm, questions[CLIENTS:])
        schema(llm)


if __name__ == "__main__":
    main()
