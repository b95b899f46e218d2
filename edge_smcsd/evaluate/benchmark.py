"""What `bench` runs: it sets the contenders up and gathers the report."""

import dataclasses
import itertools
import re
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import load, machine
from ..api.llm import LLM
from ..errors import InputError
from ..progress import progress_bar
from ..settings import MODES, Settings, pick
from ..smc.method import resolve
from . import speed
from .background import background
from .peer import best_drafting, peer
from .samples import Contender, Request, Sample, asking, ours

PEER = "llama-server"
CROWD_TURNS = 3  # timed, for each contender, once long contexts are read
PEER_SPARE_CELLS = 64
DEFAULT_MAX_TOKENS = 128


def parse_entry(text: str) -> tuple[dict[str, Any], bool]:
    """MODE[@BUDGET][/PARTICLES][:off] as settings, and whether it runs on llama.cpp's own kernels."""
    found = re.fullmatch(rf"({'|'.join(MODES)})(?:@(\d*\.?\d+))?(?:/(\d{{1,9}}))?(:off)?", text)
    if not found:
        raise InputError(
            f"each of --modes is one of {', '.join(MODES)}, perhaps with @BUDGET, /PARTICLES or :off, not {text!r}"
        )
    mode, budget, particles, off = found.groups()
    given = {"mode": mode, "error_budget": budget and float(budget), "particles": particles and int(particles)}
    return {name: value for name, value in given.items() if value is not None}, bool(off)


@dataclass
class Benchmark:
    loading: dict[str, Any]
    settings: dict[str, Any]
    entries: Sequence[str]
    prompts: Sequence[str]
    cached: bool = False
    peer_program: Path | None = None
    peer_drafting: Sequence[str] | None = None  # None: the best of a sweep

    def run(self, clients: int | None, contexts: Sequence[int] = ()) -> dict[str, Any]:
        parsed = {entry: parse_entry(entry) for entry in self.entries}
        self.settings = {"max_tokens": DEFAULT_MAX_TOKENS, **self.settings}
        seed = self.settings.pop("seed", 0)
        self.settings.pop("cache", None)  # each request says
        self.loading = {"parallel": clients, "disk_cache": 0, **self.loading}
        without_kernels: dict[str, Any] = {**self.loading, "kernels": "off"}
        with ExitStack() as closing:
            llm = closing.enter_context(load(**self.loading))
            stock = closing.enter_context(load(**without_kernels)) if any(off for _, off in parsed.values()) else llm
            models = {False: llm, True: stock}
            contenders = {entry: ours(models[off], self.settings | given) for entry, (given, off) in parsed.items()}
            # Before anything is timed, since a context may be refused.
            sweep = {length: self._in_context(llm, seed, length, clients) for length in contexts}
            if self.peer_program and llm.info.draft and self.peer_drafting is None:
                with progress_bar("Finding the peer's best draft setting"):
                    short: Settings = {**self._sampler(llm), "max_tokens": min(96, self.settings["max_tokens"])}
                    self.peer_drafting = best_drafting(self.peer_program, llm.info, short, self.prompts[:4])
            timing, info = self._long_crowd if clients else self._long_race, llm.info
            if sweep:
                results = {"contexts": {length: timing(llm, contenders, asked) for length, asked in sweep.items()}}
            else:
                results = self._crowds(llm, contenders, seed, clients) if clients else self._race(llm, contenders, seed)
            set_up = {"model": info.name, "cpu": machine.cpu_name(), "prompts": len(self.prompts)}
            set_up |= {name: getattr(info, name) for name in ("threads", "gpu_layers", "kernels")}
            set_up["peer_draft"] = " ".join(self.peer_drafting or ()) or None
            costs = {"ours": llm.profile.target} | ({} if stock is llm else {"llama.cpp's": stock.profile.target})
            return set_up | results | {"costs": {name: dataclasses.asdict(table) for name, table in costs.items()}}

    def _sampler(self, llm: LLM) -> Settings:
        return resolve(pick(Settings, llm.defaults | self.settings))

    def _requests(self, llm: LLM, seed: int, count: int) -> list[Request]:
        questions = itertools.islice(itertools.cycle(self.prompts), count)
        return [Request(asking(text, llm.info.system), seed + i, self.cached) for i, text in enumerate(questions)]

    def _in_context(self, llm: LLM, seed: int, length: int, clients: int | None) -> list[Request]:
        """Each question after one background, which the first is timed reading; or for each client, its own."""
        max_tokens, requests = self.settings["max_tokens"], []
        if length + max_tokens > llm.info.ctx:
            raise InputError(f"a context of {length} tokens and a reply of {max_tokens} do not fit in {llm.info.ctx}")
        for i, text in enumerate(itertools.islice(itertools.cycle(self.prompts), clients or len(self.prompts))):
            if clients or not i:
                system = background(llm, text, length, variant=i)
            requests.append(Request(asking(text, system), seed + i, cached=bool(clients or i)))
            llm.prompt_length(requests[-1].messages)  # raises if it is too long
        return requests

    @contextmanager
    def _peers(self, llm: LLM, slots: int, long: Sequence[Request] = ()) -> Iterator[dict[str, Contender]]:
        """In a `long` context, each with flash attention and without, and with just the cache that it needs."""
        info, drafts, flashes = llm.info, dict[str, Sequence[str]]({"": ()}), {"": True}
        if self.peer_drafting:
            drafts["+draft"] = self.peer_drafting
        if long:
            longest = max(llm.prompt_length(request.messages) for request in long)
            info = dataclasses.replace(info, ctx=slots * (longest + self.settings["max_tokens"] + PEER_SPARE_CELLS))
            if info.kv_type == "f16":  # a quantized cache needs it
                flashes[":no-flash"] = False
        with ExitStack() as closing:
            yield {
                PEER + with_draft + with_flash: closing.enter_context(
                    peer(self.peer_program, info, self._sampler(llm), slots, drafting, flash)
                )
                for (with_draft, drafting), (with_flash, flash) in itertools.product(drafts.items(), flashes.items())
                if self.peer_program
            }

    def _race(self, llm: LLM, contenders: dict[str, Contender], seed: int) -> dict[str, Any]:
        with self._peers(llm, 1) as peers, progress_bar("Timing") as progress:
            field = {name: speed.repeating(one) if self.cached else one for name, one in (contenders | peers).items()}
            samples = speed.race(field, self._requests(llm, seed, len(self.prompts)), progress)
        return _race_report(samples, llm)

    def _long_race(self, llm: LLM, contenders: dict[str, Contender], requests: list[Request]) -> dict[str, Any]:
        tokens = llm.prompt_length(requests[0].messages)
        with self._peers(llm, 1, requests) as peers, progress_bar(f"Timing at {tokens} tokens") as progress:
            samples = speed.race(contenders | peers, requests, progress)
        report = _race_report(samples, llm)
        for name, row in report["modes"].items():
            # The wait is the cold request's. Our modes share a cache, so later ones may find even their question read.
            cold = samples[name][0]
            row |= {"first_token_seconds": cold.first_token, "request_seconds": cold.seconds}
            row["prompt_tokens_per_second"] = tokens / cold.first_token
        _compare_with_peer(report["modes"], "prompt_tokens_per_second", "prompt_against_peer")
        return report

    def _crowds(self, llm: LLM, contenders: dict[str, Contender], seed: int, most: int) -> dict[str, Any]:
        counts, results = sorted({most, *(2**i for i in range(most.bit_length()))}), {}
        with progress_bar("Timing") as progress:
            for done, count in enumerate(counts):
                progress(done, len(counts))
                requests = self._requests(llm, seed, max(len(self.prompts), count))
                with self._peers(llm, count) as peers:
                    results[count] = _crowd_turns(contenders | peers, requests, count, 1)
        return {"clients": results}

    def _long_crowd(self, llm: LLM, contenders: dict[str, Contender], requests: list[Request]) -> dict[str, Any]:
        """Only decoding is timed."""
        count = len(requests)
        with self._peers(llm, count, requests) as peers, progress_bar(f"Timing {count} clients"):
            for one in (contenders | peers).values():
                speed.crowd(one, requests, count)
            return {"clients": {count: _crowd_turns(contenders | peers, requests, count, CROWD_TURNS)}}


def _compare_with_peer(rows: dict[str, dict[str, Any]], figure: str, ratio: str) -> None:
    if best := max((row[figure] for name, row in rows.items() if name.startswith(PEER)), default=0):
        for row in rows.values():
            row[ratio] = row[figure] / best


def _race_report(samples: dict[str, list[Sample]], llm: LLM) -> dict[str, Any]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    baseline, modes = "plain" if "plain" in samples else next(iter(samples)), {}
    with progress_bar("Rescoring") as progress:
        for done, (name, timed) in enumerate(samples.items()):
            progress(done, len(samples))
            modes[name] = speed.summarise(timed, samples[baseline], llm)
    _compare_with_peer(modes, "tokens_per_second", "against_peer")
    return {"baseline": baseline, "modes": modes, "peak_memory": peak, "files_and_caches": llm.info.memory}


def _crowd_turns(contenders: dict[str, Contender], requests: list[Request], clients: int, turns: int) -> dict[str, Any]:
    timed = [[speed.crowd(one, requests, clients) for one in contenders.values()] for _ in range(turns)]
    rows = {name: speed.summarise_crowds(crowds) for name, crowds in zip(contenders, zip(*timed))}
    _compare_with_peer(rows, "tokens_per_second", "against_peer")
    return rows
