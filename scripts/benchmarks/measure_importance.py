"""What the importance matrices gain: each model's KL from F16, and the draft's acceptance rate, without and with them.

The target answers some of Spec-Bench's QUESTIONS in F16. Each quantized file then reads those same replies.
"""

import json
import time
from pathlib import Path

import click
import numpy as np
from rereading import Written, acceptance, divergence, logits_of, written

from edge_smcsd import load
from edge_smcsd.llama.gguf.quantize import quantize
from edge_smcsd.models import importances

REPLY_TOKENS = 128
Logits = list[np.ndarray]  # for each reply


def report(name: str, without: list[float], with_them: list[float]) -> None:
    """From one figure for each reply."""
    error = np.std(np.subtract(with_them, without), ddof=1) / len(without) ** 0.5
    print(f"{name}: {np.mean(without):.4f} without, {np.mean(with_them):.4f} with (± {error:.4f})", flush=True)


def read_both_ways(repository: str, source: Path, tag: str, folder: Path, texts: list[Written]) -> list[Logits]:
    found = []
    for name, matrices in {"plain": {}, "weighed": importances.of(repository)}.items():
        path = folder / f"{Path(repository).name}-{tag}-{name}.gguf"
        started = time.perf_counter()
        quantize(source, path, tag, matrices)
        print(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - started:.0f} s", flush=True)
        found.append(list(logits_of(path, texts)))
    exact = list(logits_of(source, texts))
    report(f"KL of {repository}", *(list(map(divergence, exact, logits)) for logits in found))
    return found


@click.command(help=__doc__)
@click.argument("questions", type=click.Path(exists=True, path_type=Path))
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", show_default=True)
@click.option("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--tag", default="Q4_0", show_default=True)
@click.option("--limit", default=24, show_default=True, help="Questions, spread over the file.")
def main(questions: Path, folder: Path, *, target: str, draft: str, tag: str, limit: int) -> None:
    lines = questions.read_text("utf-8").splitlines()
    asked = [json.loads(lines[i * len(lines) // limit])["turns"][0] for i in range(limit)]
    with load(f"{target}:F16", f"{draft}:F16", mode="plain", max_tokens=REPLY_TOKENS, parallel=limit) as llm:
        replies = [llm.chat(question, seed=seed) for seed, question in enumerate(asked)]
        texts = [text for text in map(written, replies) if text.reply]
    print(f"{sum(len(text.reply) for text in texts)} tokens in {len(texts)} replies", flush=True)
    targets = read_both_ways(target, llm.info.target, tag, folder, texts)
    drafts = read_both_ways(draft, llm.info.draft, tag, folder, texts)
    report("Acceptance", *(list(map(acceptance, *pair)) for pair in zip(targets, drafts)))


if __name__ == "__main__":
    main()
