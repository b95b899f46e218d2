"""A model's cost by rows and context, in several variants, interleaved. EDGE_SMCSD_ISA forces an instruction set."""

import random
import re
import time
from pathlib import Path

import click
import numpy as np
from rereading import softmax

from edge_smcsd import machine
from edge_smcsd.caches.model import Row
from edge_smcsd.evaluate.speed import own_prompts
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.weights import Placement
from edge_smcsd.settings import KV_TYPES
from edge_smcsd.text.templates.renderer import Renderer
from edge_smcsd.text.templates.template import CHATML

PROMPT_ROWS = 128
BLOCK = 100  # a context is made of copies of this many cells
OURS, OTHERS, SPARE = range(3)  # sequence ids


def seconds(model: LlamaModel, sequence: int, start: int, rows: int) -> float:
    """The tokens vary, since a mixture of experts costs by the distinct experts that they choose."""
    tokens = random.choices(range(model.vocabulary.size), k=rows)
    is_prompt = rows >= BLOCK
    batch = [Row(token, start + i, [sequence], wants_logits=not is_prompt) for i, token in enumerate(tokens)]
    model.trim(sequence, start)
    started = time.perf_counter()
    model.run(batch)
    return time.perf_counter() - started


def fill(model: LlamaModel, sequence: int, cells: int) -> None:
    model.trim(sequence, 0)
    if cells:
        seconds(model, sequence, 0, BLOCK)
        model.replicate(sequence, cells // BLOCK - 1, SPARE)


def opened(path: Path, variant: str, context: int) -> LlamaModel:
    found = re.fullmatch(rf"({'|'.join(KV_TYPES)})(:off)?(?:\+(\d+))?", variant)
    if not found:
        raise click.BadParameter(f"{variant} is not TYPE[:off][+CELLS]")
    kv_type, off, cells = found.groups()
    others = int(cells or 0)
    placement = Placement(context + others + 256, machine.default_threads(), kv_type, kernels=not off)
    model = open_model(read_header(path), placement)
    fill(model, OTHERS, others)
    return model


def distributions(model: LlamaModel) -> np.ndarray:
    template = Renderer(model.header.metadata.get("tokenizer.chat_template", CHATML), model.vocabulary)
    found = []
    for text in own_prompts():
        model.trim(0, 0)
        tokens = template.encode(template.render([{"role": "user", "content": text}]))[:96]
        rows = [Row(token, i, [0], wants_logits=i >= 32) for i, token in enumerate(tokens)]  # past the shared opening
        found += [softmax(logits, 1.0) for logits in model.run(rows)]
    return np.maximum(found, 1e-30)


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--rows",
    default=f"1,2,3,4,5,6,7,8,12,16,24,32,64,{PROMPT_ROWS}",
    show_default=True,
    help=f"From {BLOCK}, a prompt.",
)
@click.option("--contexts", default="0", show_default=True, help=f"Tokens in the cache, in multiples of {BLOCK}.")
@click.option(
    "--variants",
    default="f16:off,f16",
    show_default=True,
    help="The cache's type; with :off, on llama.cpp's kernels; with +CELLS, beside that many of another conversation.",
)
@click.option("--repeats", default=5, show_default=True)
@click.option("--reference", type=click.Path(exists=True, path_type=Path), help="An F16 file to measure the KL from.")
def main(model: Path, rows: str, contexts: str, variants: str, repeats: int, reference: Path | None) -> None:
    lengths = [int(length) for length in contexts.split(",")]
    models = {variant: opened(model, variant, max(lengths)) for variant in variants.split(",")}
    print(f"{model.name} on {machine.cpu_name()}: median milliseconds, and the speed against the first variant")
    print(f"{'context':>7} {'rows':>5}", *(f"{variant:>15}" for variant in models))
    for length in lengths:
        for one in models.values():
            fill(one, OURS, length)
        for count in map(int, rows.split(",")):
            tries = [[seconds(one, OURS, min(length, BLOCK), count) for one in models.values()] for _ in range(repeats)]
            times = np.median(tries, axis=0)
            gains = np.median([np.divide(one_try[0], one_try) for one_try in tries], axis=0)
            cells = [f"{1e3 * median:9.1f} {gain:4.2f}×" for median, gain in zip(times, gains)]
            print(f"{length:7} {count:5}", *cells, flush=True)
    if reference:
        exact = distributions(opened(reference, "f16:off", 0))
        errors = {variant: (exact * np.log(exact / distributions(one))).sum(axis=1) for variant, one in models.items()}
        for variant, error in errors.items():
            noise = (error - next(iter(errors.values()))).std() / len(error) ** 0.5
            print(f"KL from {reference.name}, {variant}: {error.mean():.4f} (± {noise:.4f} against the first)")


if __name__ == "__main__":
    main()
