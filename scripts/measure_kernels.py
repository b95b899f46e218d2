"""A model's cost by rows on our CPU kernels and on llama.cpp's, interleaved. EDGE_SMCSD_ISA forces a set."""

import statistics
import time
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from edge_smcsd import machine
from edge_smcsd.evaluate.speed import own_prompts
from edge_smcsd.llama.header import read_header
from edge_smcsd.llama.model import LlamaModel, Placement
from edge_smcsd.smc.distribution import softmax
from edge_smcsd.smc.protocol import Row
from edge_smcsd.text.template import CHATML, ChatTemplate

PROMPT_ROWS = 128


def seconds(model: LlamaModel, start: int, rows: int, logits: bool) -> float:
    batch = [Row(100 + i, start + i, [0], logits) for i in range(rows)]
    started = time.perf_counter()
    model.run(batch)
    elapsed = time.perf_counter() - started
    model.trim(0, start)
    return elapsed


def laws(model: LlamaModel) -> np.ndarray:
    found, template = [], ChatTemplate(model.header.metadata.get("tokenizer.chat_template", CHATML), model.vocabulary)
    for text in own_prompts():
        model.trim(0, 0)
        tokens = template.encode(template.render([{"role": "user", "content": text}], [], {}))[:96]
        rows = [Row(token, i, [0], i >= 32) for i, token in enumerate(tokens)]  # past the shared opening
        found += [softmax(logits, 1.0) for logits in model.run(rows)]
    return np.maximum(found, 1e-30)


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("--rows", default="1,2,3,4,5,6,7,8,12,16,24,32,64", show_default=True)
@click.option("--context", default=0, show_default=True, help="Tokens in the cache; attention is llama.cpp's in both.")
@click.option("--repeats", default=5, show_default=True)
@click.option("--reference", type=click.Path(exists=True, path_type=Path), help="An F16 file to measure the KL from.")
def main(model: Path, rows: str, context: int, repeats: int, reference: Path | None) -> None:
    window, threads = context + 256, machine.default_threads()
    pair = [LlamaModel(read_header(model), Placement(window, threads, kernels=ours)) for ours in (False, True)]
    print(f"{model.name} on {machine.cpu_name()}, {threads} threads; {pair[1].kernels}; median milliseconds")
    for one in pair:
        for start in range(0, context, PROMPT_ROWS):
            one.run([Row(100, i, [0], False) for i in range(start, min(context, start + PROMPT_ROWS))])
    cases = {count: (int(count), True) for count in rows.split(",")} | {"prompt": (PROMPT_ROWS, False)}
    times = defaultdict(list)
    for _ in range(repeats):
        for name, case in cases.items():
            times[name].append([seconds(one, context, *case) for one in pair])
    print(f"{'rows':>7} {'llama.cpp':>10} {'ours':>8} {'gain':>6}")
    for name, pairs in times.items():
        theirs, ours = (1e3 * statistics.median(column) for column in zip(*pairs))
        print(f"{name:>7} {theirs:10.1f} {ours:8.1f} {statistics.median(a / b for a, b in pairs):6.2f}")
    if reference:
        exact = laws(LlamaModel(read_header(reference), Placement(256, threads)))
        theirs, ours = ((exact * np.log(exact / laws(one))).sum(axis=1) for one in pair)
        noise = (ours - theirs).std() / len(ours) ** 0.5
        print(f"KL from {reference.name}: llama.cpp {theirs.mean():.4f}, ours {ours.mean():.4f} ± {noise:.4f}")


if __name__ == "__main__":
    main()
