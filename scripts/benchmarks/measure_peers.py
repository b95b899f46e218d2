"""Our modes against llama-server and against ik_llama.cpp's, each with the draft and without, in one race."""

import json
from contextlib import ExitStack
from pathlib import Path

import click

from edge_smcsd import load
from edge_smcsd.evaluate import speed
from edge_smcsd.evaluate.peer import peer
from edge_smcsd.evaluate.samples import Request, asking, ours
from edge_smcsd.progress import progress_bar
from edge_smcsd.settings import DEFAULT_MODEL
from edge_smcsd.smc.method import resolve

CONTEXT = 2048
MODES = ("plain", "exact", "smc")
# The best that were found for each.
PEER_DRAFTING = ("--spec-draft-n-max", "3", "--spec-draft-p-min", "0.5", "--spec-draft-sampling", "probabilistic")
FORK_DRAFTING = ("--spec-type", "draft:n_max=3")
FORK_REPACKING = "-rtr"
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("questions", type=FILE)
@click.argument("llama_server", type=FILE)
@click.argument("fork_server", type=FILE)
@click.option("-m", "--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--draft")
@click.option("--limit", default=22, show_default=True)
@click.option("--max-tokens", default=96, show_default=True)
def main(
    questions: Path,
    llama_server: Path,
    fork_server: Path,
    *,
    model: str,
    draft: str | None,
    limit: int,
    max_tokens: int,
) -> None:
    requests = [Request(asking(text), seed) for seed, text in enumerate(speed.read_prompts(questions, limit))]
    sampler = resolve({"max_tokens": max_tokens})
    with load(model, draft, ctx=CONTEXT, disk_cache=0) as llm:
        info = llm.info
        fork_draft = (FORK_REPACKING, "-md", str(info.draft), *FORK_DRAFTING)
        servers = {
            "llama-server": peer(llama_server, info, sampler),
            "llama-server+draft": peer(llama_server, info, sampler, drafting=PEER_DRAFTING),
            "ik_llama.cpp": peer(fork_server, info, sampler, more=[FORK_REPACKING]),
            "ik_llama.cpp+draft": peer(fork_server, info, sampler, more=fork_draft),
        }
        contenders = {mode: ours(llm, {"mode": mode, "max_tokens": max_tokens}) for mode in MODES}
        with ExitStack() as running, progress_bar("Timing") as progress:
            contenders |= {name: running.enter_context(server) for name, server in servers.items()}
            samples = speed.race(contenders, requests, progress)
        report = {name: speed.summarise(timed, samples["plain"], llm) for name, timed in samples.items()}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
