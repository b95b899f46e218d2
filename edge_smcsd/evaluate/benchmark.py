"""What `bench` runs: it sets the contenders up and gathers the report."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from .. import load, machine
from ..api.llm import LLM
from ..api.loading import load_with
from ..errors import InputError
from ..progress import progress_bar
from ..settings import DEFAULT_MODEL, MODES, LoadOptions, Settings, pick
from ..smc.method import resolve
from ..system.processes import peak_memory
from . import speed
from .background import background
from .peer import best_drafting, peer
from .samples import Contender, Request, Sample, asking, ours
from .simulation.devices import Device
from .simulation.race import PLAIN, simulated_race
from .simulation.simulator import Simulator

PEER = "llama-server"
CROWD_TURNS = 3  # timed, for each contender, once long contexts are read
PEER_SPARE_CELLS = 64
DEFAULT_MAX_TOKENS = 128
# Of the sweep for the peer's best draft setting.
SWEEP_PROMPTS = 4
SWEEP_TOKENS = 96


class Entry(NamedTuple):
    settings: dict[str, Any]
    stock_kernels: bool  # llama.cpp's own


def parse_entry(text: str) -> Entry:
    """MODE[@BUDGET][/PARTICLES][:off]"""
    found = re.fullmatch(rf"({'|'.join(MODES)})(?:@(\d*\.?\d+))?(?:/(\d{{1,9}}))?(:off)?", text)
    if not found:
        form = f"one of {', '.join(MODES)}, perhaps with @BUDGET, /PARTICLES or :off"
        raise InputError(f"each of --modes is {form}, not {text!r}")
    mode, budget, particles, off = found.groups()
    settings: dict[str, Any] = {"mode": mode}
    if budget:
        settings["error_budget"] = float(budget)
    if particles:
        settings["particles"] = int(particles)
    return Entry(settings, stock_kernels=bool(off))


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
        entries = {text: parse_entry(text) for text in self.entries}
        seed = self._take_seed()
        loading: dict[str, Any] = {"parallel": clients, "disk_cache": 0, **self.loading}
        with ExitStack() as closing:
            llm = closing.enter_context(load(**loading))
            costs = {"ours": dataclasses.asdict(llm.profile.target)}
            stock = llm
            if any(entry.stock_kernels for entry in entries.values()):
                loading["kernels"] = "off"
                stock = closing.enter_context(load(**loading))
                costs["llama.cpp's"] = dataclasses.asdict(stock.profile.target)
            contenders = {
                text: ours(stock if entry.stock_kernels else llm, self.settings | entry.settings)
                for text, entry in entries.items()
            }
            results = self._results(llm, contenders, seed, clients, contexts)
        return self._report(llm, results, costs)

    def simulate(self, device: Device) -> dict[str, Any]:
        entries = {text: parse_entry(text) for text in (PLAIN, *self.entries)}
        if any(entry.stock_kernels for entry in entries.values()):
            raise InputError(
                "--simulate takes no mode with :off, since the device's costs do not depend on our kernels"
            )
        seed = self._take_seed()
        options = cast(LoadOptions, pick(LoadOptions, self.loading) | {"disk_cache": 0})
        simulator = Simulator(device)
        model = self.loading.get("model", DEFAULT_MODEL)
        with load_with(model, self.loading.get("draft"), options, device=simulator) as llm:
            contenders = {text: ours(llm, self.settings | entry.settings) for text, entry in entries.items()}
            results = simulated_race(llm, simulator, contenders, self._requests(llm, seed, len(self.prompts)))
        return self._report(llm, results, costs={f"{device.name}, simulated": dataclasses.asdict(device.target)})

    def _take_seed(self) -> int:
        """Each request has its own, and says whether it is cached."""
        self.settings = {"max_tokens": DEFAULT_MAX_TOKENS, **self.settings}
        self.settings.pop("cache", None)
        return int(self.settings.pop("seed", 0))

    def _report(self, llm: LLM, results: dict[str, Any], costs: dict[str, Any]) -> dict[str, Any]:
        return {
            "model": llm.info.name,
            "cpu": machine.cpu_name(),
            "prompts": len(self.prompts),
            "threads": llm.info.threads,
            "gpu_layers": llm.info.gpu_layers,
            "kernels": llm.info.kernels,
            "peer_draft": " ".join(self.peer_drafting or ()) or None,
            **results,
            "costs": costs,
        }

    def _results(
        self, llm: LLM, contenders: dict[str, Contender], seed: int, clients: int | None, contexts: Sequence[int]
    ) -> dict[str, Any]:
        # Before anything is timed, since a context may be refused.
        in_context = {length: self._in_context(llm, seed, length, clients) for length in contexts}
        if self.peer_program and llm.info.draft and self.peer_drafting is None:
            with progress_bar("Finding the peer's best draft setting"):
                short: Settings = {**self._sampler(llm), "max_tokens": min(SWEEP_TOKENS, self.settings["max_tokens"])}
                self.peer_drafting = best_drafting(self.peer_program, llm.info, short, self.prompts[:SWEEP_PROMPTS])
        if in_context:
            measure = self._long_crowd if clients else self._long_race
            return {"contexts": {length: measure(llm, contenders, asked) for length, asked in in_context.items()}}
        if clients:
            return self._crowds(llm, contenders, seed, clients)
        return self._race(llm, contenders, seed)

    def _questions(self, count: int) -> Iterator[str]:
        return itertools.islice(itertools.cycle(self.prompts), count)

    def _sampler(self, llm: LLM) -> Settings:
        return resolve(pick(Settings, llm.defaults | self.settings))

    def _requests(self, llm: LLM, seed: int, count: int) -> list[Request]:
        questions = self._questions(count)
        return [Request(asking(text, llm.info.system), seed + i, self.cached) for i, text in enumerate(questions)]

    def _in_context(self, llm: LLM, seed: int, length: int, clients: int | None) -> list[Request]:
        """Each question after one background, which the first is timed reading; or for each client, its own."""
        max_tokens = self.settings["max_tokens"]
        if length + max_tokens > llm.info.ctx:
            raise InputError(f"a context of {length} tokens and a reply of {max_tokens} do not fit in {llm.info.ctx}")
        requests = []
        for i, text in enumerate(self._questions(clients or len(self.prompts))):
            if clients or i == 0:
                system = background(llm, text, length, variant=i)
            request = Request(asking(text, system), seed + i, cached=bool(clients) or i > 0)
            llm.prompt_length(request.messages)  # raises if it is too long
            requests.append(request)
        return requests

    @contextmanager
    def _peers(self, llm: LLM, slots: int, long: Sequence[Request] = ()) -> Iterator[dict[str, Contender]]:
        """In a `long` context, each with flash attention and without, and with just the cache that it needs."""
        if self.peer_program is None:
            yield {}
            return
        info = llm.info
        # By what they add to a peer's name.
        drafts: dict[str, Sequence[str]] = {"": ()}
        flashes = {"": True}
        if self.peer_drafting:
            drafts["+draft"] = self.peer_drafting
        if long:
            longest = max(llm.prompt_length(request.messages) for request in long)
            info = dataclasses.replace(info, ctx=slots * (longest + self.settings["max_tokens"] + PEER_SPARE_CELLS))
            if info.kv_type == "f16":  # a quantized cache needs it
                flashes[":no-flash"] = False
        with ExitStack() as closing:
            peers = {}
            for with_draft, drafting in drafts.items():
                for with_flash, flash in flashes.items():
                    server = peer(
                        self.peer_program, info, self._sampler(llm), slots=slots, drafting=drafting, flash=flash
                    )
                    peers[PEER + with_draft + with_flash] = closing.enter_context(server)
            yield peers

    def _race(self, llm: LLM, contenders: dict[str, Contender], seed: int) -> dict[str, Any]:
        with self._peers(llm, 1) as peers, progress_bar("Timing") as progress:
            field = contenders | peers
            if self.cached:
                field = {name: speed.repeating(contender) for name, contender in field.items()}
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
            row["first_token_seconds"] = cold.first_token
            row["request_seconds"] = cold.seconds
            row["prompt_tokens_per_second"] = tokens / cold.first_token
        _compare_with_peer(report["modes"], "prompt_tokens_per_second", "prompt_against_peer")
        return report

    def _crowds(self, llm: LLM, contenders: dict[str, Contender], seed: int, most: int) -> dict[str, Any]:
        powers_of_two = (2**i for i in range(most.bit_length()))
        counts = sorted({*powers_of_two, most})
        results = {}
        with progress_bar("Timing") as progress:
            for done, count in enumerate(counts):
                progress(done, len(counts))
                requests = self._requests(llm, seed, max(len(self.prompts), count))
                with self._peers(llm, count) as peers:
                    results[count] = _crowd_turns(contenders | peers, requests, count, turns=1)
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
    peak = peak_memory()
    baseline = "plain" if "plain" in samples else next(iter(samples))
    modes = {}
    with progress_bar("Rescoring") as progress:
        for done, (name, timed) in enumerate(samples.items()):
            progress(done, len(samples))
            modes[name] = speed.summarise(timed, samples[baseline], llm)
    _compare_with_peer(modes, "tokens_per_second", "against_peer")
    return {"baseline": baseline, "modes": modes, "peak_memory": peak, "files_and_caches": llm.info.memory}


def _crowd_turns(contenders: dict[str, Contender], requests: list[Request], clients: int, turns: int) -> dict[str, Any]:
    timed: dict[str, list[speed.Crowd]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, contender in contenders.items():
            timed[name].append(speed.crowd(contender, requests, clients))
    rows = {name: speed.summarise_crowds(crowds) for name, crowds in timed.items()}
    _compare_with_peer(rows, "tokens_per_second", "against_peer")
    return rows
