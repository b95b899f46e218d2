"""What thrift costs in a long context: the draft's acceptance rate by its window, and a quantized cache's KL.

The target answers ordinary questions, and questions about the context. Each variant then reads those same replies.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from edge_smcsd import load, machine
from edge_smcsd.caches.model import Row
from edge_smcsd.evaluate.background import background
from edge_smcsd.evaluate.samples import asking
from edge_smcsd.evaluate.speed import own_prompts
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.weights import Placement
from edge_smcsd.proposers.draft_model import OPENING, SHARPNESS
from edge_smcsd.settings import DEFAULT_MODEL, DEFAULTS, KV_TYPES
from edge_smcsd.smc.distribution import softmax

ABOUT = [
    "Summarise the handbook.",
    "Explain the first topic of the handbook in your own words.",
    "List the main rules that the handbook gives.",
    "Write five quiz questions about the handbook, with their answers.",
]
REPLY_TOKENS, CHUNK = 96, 128


class Case(NamedTuple):
    about_context: bool
    prompt: list[int]
    reply: list[int]


def logits_of(path: Path, cases: list[Case], kv_type: str = "f16", skipped: range = range(0)) -> Iterator[np.ndarray]:
    window = max(len(case.prompt) for case in cases) + REPLY_TOKENS
    with closing(open_model(read_header(path), Placement(window, machine.default_threads(), kv_type))) as model:
        held: list[int] = []
        for case in cases:
            tokens = case.prompt[: skipped.start] + case.prompt[skipped.stop :] + case.reply[:-1]
            rows = [Row(token, i, [0], i >= len(tokens) - len(case.reply)) for i, token in enumerate(tokens)]
            start = next((i for i, (old, row) in enumerate(zip(held, rows)) if old != row.token), 0)
            model.trim(0, start)
            yield np.concatenate([model.run(rows[i : i + CHUNK]).copy() for i in range(start, len(rows), CHUNK)])
            held = tokens


def distributions(logits: np.ndarray, temperature: float) -> np.ndarray:
    return np.maximum([softmax(row, temperature) for row in logits], 1e-30)


def report(name: str, cases: list[Case], figures: list[np.ndarray], digits: int) -> None:
    means = []
    for about_context in (False, True):
        replies = [values.mean() for case, values in zip(cases, figures) if case.about_context == about_context]
        means.append(f"{np.mean(replies):.{digits}f} ± {np.std(replies, ddof=1) / len(replies) ** 0.5:.{digits}f}")
    print(f"{name:34} {means[0]:>20} {means[1]:>20}", flush=True)


@click.command(help=__doc__)
@click.option("-m", "--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--context", default=3000, show_default=True)
@click.option("--backgrounds", default=2, show_default=True)
@click.option("--windows", default="128,256,512,1024,2048", show_default=True, help="Tokens seen beside the opening.")
def main(model: str, context: int, backgrounds: int, windows: str) -> None:
    cases, temperature = [], DEFAULTS["temperature"]
    with load(model, mode="exact", max_tokens=REPLY_TOKENS) as llm:
        for variant in range(backgrounds):
            system = background(llm, ABOUT[0], context, variant)
            for seed, question in enumerate([*own_prompts()[variant::backgrounds], *ABOUT]):
                reply = llm.chat(asking(question, system), seed=seed)
                prompt = reply.context[: reply.stats.prompt_tokens]
                cases.append(Case(about_context=question in ABOUT, prompt=prompt, reply=reply.tokens))
    target, draft = llm.info.target, llm.info.draft
    exact = list(logits_of(target, cases))
    print(f"{'':34} {'ordinary':>20} {'about the context':>20}")
    cuts = {f"{OPENING} + {recent}": range(OPENING, context - recent) for recent in map(int, windows.split(","))}
    for name, skipped in {"everything": range(0), **cuts, "4 + 512": range(4, context - 512)}.items():
        proposals = (distributions(q, temperature * SHARPNESS) for q in logits_of(draft, cases, skipped=skipped))
        overlaps = [np.minimum(distributions(p, temperature), q).sum(axis=1) for p, q in zip(exact, proposals)]
        report(f"Acceptance, seeing {name}", cases, overlaps, 3)
    for kv_type in KV_TYPES[1:]:
        pairs = ((distributions(p, 1), distributions(q, 1)) for p, q in zip(exact, logits_of(target, cases, kv_type)))
        report(f"KL from f16, with {kv_type}", cases, [(p * np.log(p / q)).sum(axis=1) for p, q in pairs], 4)


if __name__ == "__main__":
    main()
