"""What `bench` runs: it sets the contenders up and gathers the report."""

import dataclasses
import re
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import load, machine
from ..errors import InputError
from ..llm import LLM
from ..progress import progress_bar
from ..settings import MODES, Settings
from . import speed
from .peer import best_drafting, peer
from .samples import Contender, ours

PEER, DRAFTING_PEER = "llama-server", "llama-server+draft"
DEFAULT_MAX_TOKENS = 128


def parse_entry(text: str) -> tuple[dict[str, Any], bool]:
    """MODE[@BUDGET][:off] as settings, and whether it runs on llama.cpp's own kernels."""
    found = re.fullmatch(rf"({'|'.join(MODES)})(?:@(\d*\.?\d+))?(:off)?", text)
    if not found:
        raise InputError(f"each of --modes is one of {', '.join(MODES)}, perhaps with @BUDGET or :off, not {text!r}")
    return {"mode": found[1]} | ({"error_budget": float(found[2])} if found[2] else {}), bool(found[3])


@dataclass
class Benchmark:
    loading: dict[str, Any]
    settings: dict[str, Any]
    entries: Sequence[str]
    prompts: Sequence[str]
    cached: bool = False
    peer_program: Path | None = None
    peer_drafting: Sequence[str] = ()

    def run(self, clients: int | None) -> dict[str, Any]:
        parsed = {entry: parse_entry(entry) for entry in self.entries}
        self.settings = {"max_tokens": DEFAULT_MAX_TOKENS, **self.settings, "cache": self.cached}
        seed = self.settings.pop("seed", 0)
        self.loading.setdefault("parallel", clients)
        without_kernels: dict[str, Any] = {**self.loading, "kernels": "off"}
        with ExitStack() as closing:
            llm = closing.enter_context(load(**self.loading))
            stock = closing.enter_context(load(**without_kernels)) if any(off for _, off in parsed.values()) else llm
            contenders = {
                entry: ours(stock if off else llm, self.settings | given) for entry, (given, off) in parsed.items()
            }
            if self.peer_program and llm.info.draft and not self.peer_drafting:
                with progress_bar("Finding the peer's best draft setting"):
                    short = dataclasses.replace(self._sampler(llm), max_tokens=min(96, self.settings["max_tokens"]))
                    self.peer_drafting = best_drafting(self.peer_program, llm.info, short, self.prompts[:4])
            results = self._crowds(llm, contenders, seed, clients) if clients else self._race(llm, contenders, seed)
            info = llm.info
            set_up = {
                "model": info.name,
                "cpu": machine.cpu_name(),
                "threads": info.threads,
                "gpu_layers": info.gpu_layers,
            }
            set_up |= {
                "kernels": info.kernels,
                "prompts": len(self.prompts),
                "peer_draft": " ".join(self.peer_drafting) or None,
            }
            costs = {"ours": llm.profile.target} | ({} if stock is llm else {"llama.cpp's": stock.profile.target})
            return set_up | results | {"costs": {name: dataclasses.asdict(table) for name, table in costs.items()}}

    def _sampler(self, llm: LLM) -> Settings:
        return Settings.of(**{k: v for k, v in (llm.defaults | self.settings).items() if k not in ("think", "schema")})

    @contextmanager
    def _peers(self, llm: LLM, slots: int) -> Iterator[dict[str, Contender]]:
        with ExitStack() as closing:
            variants = {PEER: (), DRAFTING_PEER: self.peer_drafting} if self.peer_drafting else {PEER: ()}
            yield {
                name: closing.enter_context(
                    peer(self.peer_program, llm.info, self._sampler(llm), self.cached, slots, drafting)
                )
                for name, drafting in variants.items()
                if self.peer_program
            }

    def _race(self, llm: LLM, contenders: dict[str, Contender], seed: int) -> dict[str, Any]:
        with self._peers(llm, 1) as peers, progress_bar("Timing") as progress:
            samples = speed.race(contenders | peers, self.prompts, seed, self.cached, progress)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        baseline, modes = "plain" if "plain" in samples else next(iter(samples)), {}
        with progress_bar("Rescoring") as progress:
            for done, (name, timed) in enumerate(samples.items()):
                progress(done, len(samples))
                modes[name] = speed.summarise(timed, samples[baseline], llm)
        if peers:
            best = max(modes[name]["tokens_per_second"] for name in peers)
            modes = {name: row | {"against_peer": row["tokens_per_second"] / best} for name, row in modes.items()}
        return {"baseline": baseline, "modes": modes, "peak_memory": peak, "files_and_caches": llm.info.memory}

    def _crowds(self, llm: LLM, contenders: dict[str, Contender], seed: int, most: int) -> dict[str, Any]:
        counts, results = sorted({most, *(2**i for i in range(most.bit_length()))}), {}
        with progress_bar("Timing") as progress:
            for done, count in enumerate(counts):
                progress(done, len(counts))
                with self._peers(llm, count) as peers:
                    results[count] = {
                        name: speed.crowd(one, self.prompts, seed, count) for name, one in (contenders | peers).items()
                    }
        return {"clients": results}
