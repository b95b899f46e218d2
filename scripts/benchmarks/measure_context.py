"""What thrift costs in a long context: the draft's acceptance rate by its window, and a quantized cache's KL.

The target answers ordinary questions, and questions about the context. Each variant then reads those same replies.
"""

import click
import numpy as np
from rereading import Written, acceptance, divergence, logits_of, written

from edge_smcsd import load
from edge_smcsd.evaluate.background import background
from edge_smcsd.evaluate.samples import asking
from edge_smcsd.evaluate.speed import own_prompts
from edge_smcsd.proposers.draft_model import OPENING
from edge_smcsd.settings import DEFAULT_MODEL

ABOUT = [
    "Summarise the handbook.",
    "Explain the first topic of the handbook in your own words.",
    "List the main rules that the handbook gives.",
    "Write five quiz questions about the handbook, with their answers.",
]
REPLY_TOKENS = 96


def report(name: str, figures: list[float], about_context: list[bool], digits: int) -> None:
    """From one figure for each reply."""
    cells = []
    for kind in (False, True):
        values = [figure for figure, about in zip(figures, about_context) if about == kind]
        error = np.std(values, ddof=1) / len(values) ** 0.5
        cells.append(f"{np.mean(values):.{digits}f} ± {error:.{digits}f}".rjust(20))
    print(f"{name:34}", *cells, flush=True)


@click.command(help=__doc__)
@click.option("-m", "--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--context", default=3000, show_default=True)
@click.option("--backgrounds", default=2, show_default=True)
@click.option("--windows", default="128,256,512,1024,2048", show_default=True, help="Tokens seen beside the opening.")
def main(model: str, context: int, backgrounds: int, windows: str) -> None:
    texts: list[Written] = []
    about_context: list[bool] = []
    with load(model, mode="exact", max_tokens=REPLY_TOKENS, disk_cache=0) as llm:
        for variant in range(backgrounds):
            system = background(llm, ABOUT[0], context, variant)
            for seed, question in enumerate([*own_prompts()[variant::backgrounds], *ABOUT]):
                text = written(llm.chat(asking(question, system), seed=seed))
                if text.reply:
                    texts.append(text)
                    about_context.append(question in ABOUT)
    exact = list(logits_of(llm.info.target, texts))

    print(f"{'':34} {'ordinary':>20} {'about the context':>20}")
    hidden = {"everything": range(0)}
    for recent in map(int, windows.split(",")):
        hidden[f"{OPENING} + {recent}"] = range(OPENING, context - recent)
    hidden["4 + 512"] = range(4, context - 512)
    for name, skipped in hidden.items():
        drafted = logits_of(llm.info.draft, texts, skipped=skipped)
        report(f"Acceptance, seeing {name}", list(map(acceptance, exact, drafted)), about_context, digits=3)
    for kv_type in ("q8_0", "q4_0"):
        quantized = logits_of(llm.info.target, texts, kv_type)
        report(f"KL from f16, with {kv_type}", list(map(divergence, exact, quantized)), about_context, digits=4)


if __name__ == "__main__":
    main()
