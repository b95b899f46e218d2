"""Ask SmolVLM about drawn pictures: against llama-server, and with leniency toward its blind draft."""

import base64
import io
import json
import random
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import httpx
from measure_embeddings import serving
from PIL import Image, ImageDraw, ImageFont

from edge_smcsd import load, machine
from edge_smcsd.evaluate.statistics import ratio_of_sums
from edge_smcsd.smc.method import Capabilities, Method

WORDS = [
    "HARBOR",
    "lantern",
    "Violet",
    "MEADOW",
    "pencil",
    "Glacier",
    "WALNUT",
    "thunder",
    "Copper",
    "ORCHID",
    "saddle",
    "Pepper",
    "MARBLE",
    "feather",
]
CORNERS = {"triangle": 3, "square": 4, "hexagon": 6}
SHAPES = ("circle", *CORNERS)
COLOURS = ("red", "blue", "green", "orange")
WIDE = (1024, 512)  # two tiles and their overview, in both programs
LONG_REPLIES = 8
DESCRIBE = "Describe this picture in detail."


class Drawing(NamedTuple):
    picture: Image.Image
    question: str
    answer: str

    def is_in(self, text: str) -> bool:
        return bool(re.search(rf"\b{self.answer}\b", text, re.I))

    def asking(self) -> dict[str, Any]:
        stored = io.BytesIO()
        self.picture.save(stored, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(stored.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": self.question}]
        return {"role": "user", "content": parts}


def written(text: str, size: tuple[int, int]) -> Drawing:
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), text, "black", ImageFont.load_default(88), "mm")
    return Drawing(picture, f"What {'number' if text.isdigit() else 'word'} is written here?", text)


def shape(name: str, colour: str) -> Drawing:
    picture = Image.new("RGB", WIDE, "white")
    ImageDraw.Draw(picture).regular_polygon((512, 256, 200), CORNERS.get(name, 360), fill=colour)
    return Drawing(picture, "What shape is this?", name)


class Answer(NamedTuple):
    text: str
    first_seconds: float
    decode_seconds: float  # from the first text to the last
    usage: dict[str, Any]
    encoded: int | None


def ask(client: httpx.Client, messages: list[dict[str, Any]], most: int) -> Answer:
    body = {"messages": messages, "temperature": 0, "max_tokens": most}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    told: dict[str, Any] = {}
    pieces = []
    arrivals = []
    started = time.perf_counter()
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            told |= json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {"choices": []}
            if piece := told["choices"] and told["choices"][0]["delta"].get("content"):
                pieces.append(piece)
                arrivals.append(time.perf_counter() - started)
    return Answer(
        text="".join(pieces),
        first_seconds=arrivals[0],
        decode_seconds=arrivals[-1] - arrivals[0],
        usage=told["usage"],
        encoded=told.get("stats", {}).get("encoded_tokens"),
    )


def _report(drawings: list[Drawing], first: dict[str, list[Answer]], second: dict[str, list[Answer]]) -> None:
    for name in first:
        right = sum(drawing.is_in(answer.text) for drawing, answer in zip(drawings, first[name]))
        tokens = [answer.usage["completion_tokens"] - 1 for answer in second[name]]
        rate = ratio_of_sums(tokens, [answer.decode_seconds for answer in second[name]])
        waits = [statistics.median(answer.first_seconds for answer in one[name]) for one in (first, second)]
        print(f"{name}: {right} of {len(drawings)} right, in prompts of {first[name][0].usage['prompt_tokens']} tokens")
        print(f"  first token after {waits[0]:.2f} s, and {waits[1]:.2f} s for a second question")
        print(f"  {rate.value:.1f} ± {rate.standard_error:.1f} tokens a second over {sum(tokens)} tokens")
    sooner = ratio_of_sums(*([answer.first_seconds for answer in first[name]] for name in ("llama-server", "ours")))
    print(f"Our first token is {sooner.value:.2f} ± {sooner.standard_error:.2f} times sooner.")
    print(f"We encoded {sum(answer.encoded or 0 for answer in second['ours'])} tokens for second questions.")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("peer", type=click.Path(exists=True, path_type=Path))
def race(peer: Path) -> None:
    """Both servers answer each picture in turn, greedily."""
    with load("smolvlm") as llm:
        info = llm.info
    drawings = [written(word, WIDE) for word in WORDS] + [shape(name, colour) for name in SHAPES for colour in COLOURS]
    flags = ["-m", info.target, "--mmproj", info.projector, "--image-max-tokens", 128, "-t", machine.default_threads()]
    with (
        serving(sys.executable, "-m", "edge_smcsd", "serve", "-m", "smolvlm", "--disk-cache", 0) as ours,
        serving(peer, *flags, "-np", 1, "--cache-ram", 0) as theirs,
    ):
        clients = {"ours": ours, "llama-server": theirs}
        first: dict[str, list[Answer]] = {name: [] for name in clients}
        second: dict[str, list[Answer]] = {name: [] for name in clients}
        for client in clients.values():
            ask(client, [written("warm", WIDE).asking()], most=8)
        for number, drawing in enumerate(drawings):
            for name, client in clients.items():
                first[name].append(ask(client, [drawing.asking()], most=24))
                if number % (len(drawings) // LONG_REPLIES + 1) == 0:
                    second[name].append(ask(client, [drawing._replace(question=DESCRIBE).asking()], most=128))
    _report(drawings, first, second)


@main.command()
@click.option("--seeds", default=3)
def leniency(seeds: int) -> None:
    """How often a sampled reply holds what is written, if each mode is let run as it would without a picture."""
    rng = random.Random(0)
    texts = [*WORDS[:10], *(str(rng.randrange(10_000, 100_000)) for _ in range(10))]
    drawings = [written(text, (512, 512)) for text in texts]
    usual = Method.of

    def unaware(settings: Any, _: Capabilities | None = None, checked: bool = False) -> Method:
        return usual(settings, Capabilities(), checked)

    with load("smolvlm", disk_cache=0) as llm, mock.patch.object(Method, "of", unaware):
        for mode in ("exact", "smc", "paper"):
            for question in (None, DESCRIBE):
                right = 0
                for drawing in drawings:
                    asked = {"images": drawing.picture, "mode": mode, "max_tokens": 32}
                    for seed in range(seeds):  # one by one, since the planner drafts less in a crowd
                        right += drawing.is_in(llm.chat(question or drawing.question, **asked, seed=seed).text)
                print(
                    f"{mode}, {'described' if question else 'asked directly'}: {right} of {seeds * len(drawings)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
