"""What assistants ask of a model: a long system prompt after a restart, a crowd that shares one, and a schema."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click

from edge_smcsd import LLM, Reply, load
from edge_smcsd.api.loading import load_with
from edge_smcsd.evaluate.background import background
from edge_smcsd.evaluate.samples import asking
from edge_smcsd.evaluate.speed import read_prompts
from edge_smcsd.settings import DEFAULT_MODEL

CLIENTS = 8
LONE_CLIENTS = 2  # that are timed one after another, against those
TURNS = 3
TOKENS = 48
FIELDS = {"title": "string", "author_name": "string", "year_published": "integer", "in_print": "boolean"}
BOOK = {"properties": {name: {"type": kind} for name, kind in FIELDS.items()}, "required": list(FIELDS)}
BOOKS = {"type": "array", "items": BOOK, "minItems": 5}


class Timed(NamedTuple):
    replies: list[Reply]
    seconds: float


def together(llm: LLM, questions: list[str], system: str, max_tokens: int) -> Timed:
    started = time.perf_counter()
    replies = [llm.chat(asking(question, system), max_tokens=max_tokens) for question in questions]
    assert all(reply.finish_reason for reply in replies)  # which waits for them
    return Timed(replies, time.perf_counter() - started)


def mean_and_error(ratios: list[float]) -> str:
    return f"{statistics.mean(ratios):.2f} ± {statistics.stdev(ratios) / len(ratios) ** 0.5:.2f}"


def restart(model: str, questions: list[str], prompt_folder: Path) -> None:
    seconds = []
    system = ""
    for question in questions[: 1 + TURNS]:
        with load_with(model, None, {}, prompt_folder=prompt_folder) as llm:
            system = system or background(llm, question, 3000)
            seconds.append(together(llm, [question], system, max_tokens=1).seconds)
    cold, *restarted = seconds
    print(f"First token: {cold:.2f} s cold; after a restart", *(f"{later:.2f} s" for later in restarted))


def shared_prefix(llm: LLM, questions: list[str]) -> None:
    replies = together(llm, questions[:CLIENTS], background(llm, "?", 2000), max_tokens=8).replies
    total = sum(reply.stats.prompt_tokens for reply in replies)
    cached = sum(reply.stats.cached_tokens for reply in replies)
    print(f"{CLIENTS} requests at once read {total - cached} tokens, of {total}")


def speed_of(llm: LLM, groups: list[list[str]], system: str) -> float:
    """Each group's questions are read before it is timed."""
    tokens = 0
    seconds = 0.0
    for group in groups:
        together(llm, group, system, max_tokens=1)
        timed = together(llm, group, system, max_tokens=TOKENS)
        tokens += sum(len(reply.tokens) for reply in timed.replies)
        seconds += timed.seconds
    return tokens / seconds


def crowd(llm: LLM, questions: list[str]) -> None:
    """Each turn has new questions."""
    system = background(llm, "?", 300, variant=1)
    unasked = iter(questions)
    ratios = []
    for _ in range(TURNS):
        crowded = speed_of(llm, [[next(unasked) for _ in range(CLIENTS)]], system)
        alone = speed_of(llm, [[next(unasked)] for _ in range(LONE_CLIENTS)], system)
        ratios.append(crowded / alone)
        print(f"{CLIENTS} clients: {crowded:.1f} tokens/s; one: {alone:.1f}")
    print(f"Their ratio: {mean_and_error(ratios)}")


def schema(llm: LLM) -> None:
    ratios = []
    for topic in ("the sea", "war", "cooking", "physics", "music", "travel"):
        asked = asking(f"List five books about {topic}, with each one's author, year, and whether it is in print.")
        free = llm.chat(asked, max_tokens=2 * TOKENS, cache=False).stats
        held = llm.chat(asked, schema=BOOKS, max_tokens=2 * TOKENS, cache=False).stats
        ratios.append(held.tokens_per_second / free.tokens_per_second)
    print(f"Under a schema: {mean_and_error(ratios)} × free")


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
