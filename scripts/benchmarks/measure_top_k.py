"""Time a draft's step with its likeliest tokens found by the host, and by llama.cpp's sampler on the device.

With a sampler, llama.cpp keeps a graph only while every row's first sequence id stays the same. So both are timed on
steady ids, as in one chain, and on changing ones, as in a trie.
"""

import ctypes
import statistics
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import numpy as np

from edge_smcsd import machine
from edge_smcsd.caches.model import Row
from edge_smcsd.llama import runtime
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.llama.runtime import api
from edge_smcsd.llama.weights import Placement, Weights
from edge_smcsd.proposers.draft_model import SPAN
from edge_smcsd.settings import DEFAULTS
from edge_smcsd.smc import scan

TOP_K = 64
SLOTS = 8  # the fewest that a trie needs. Each sampler adds to the graph, so the engine's 80 would cost more
WINDOW = 256


class HostTopK(LlamaModel):
    slots = SLOTS

    def likeliest(self, rows: list[Row]) -> list[int]:
        """Of each row."""
        found = [scan.likeliest(logits, DEFAULTS["temperature"], SPAN) for logits in self.run(rows)]
        return [int(tokens[probs.argmax()]) for tokens, probs in found]


class DeviceTopK(HostTopK):
    def _parameters(self) -> Any:
        params = super()._parameters()
        self._samplers = (api.llama_sampler_seq_config * SLOTS)()
        for slot, config in enumerate(self._samplers):
            chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
            api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_k(TOP_K))
            config.seq_id = slot
            config.sampler = ctypes.cast(chain, ctypes.c_void_p)
        params.samplers = self._samplers
        params.n_samplers = SLOTS
        params.n_outputs_max_per_seq = 1
        return params

    def likeliest(self, rows: list[Row]) -> list[int]:
        self._call(api.llama_decode, self._batch.of(rows, list))
        best = []
        for i in range(len(rows)):
            logits = np.ctypeslib.as_array(api.llama_get_sampled_logits_ith(self.context, i), (TOP_K,))
            best.append(api.llama_get_sampled_candidates_ith(self.context, i)[int(logits.argmax())])
        return best


def compare(models: dict[str, HostTopK], rows: int, changing: bool, steps: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in models}
    reused_before = {name: model.reused_graphs for name, model in models.items()}
    agreed = 0
    for step in range(steps):
        first_slot = step if changing else 0
        batch = [Row(100 + step + i, 0, [(first_slot + i) % SLOTS], wants_logits=True) for i in range(rows)]
        found = []
        for name, model in models.items():
            started = time.perf_counter()
            found.append(model.likeliest(batch))
            seconds[name].append(time.perf_counter() - started)
            for row in batch:
                model.trim(row.sequences[0], 0)
        if found[0] == found[1]:
            agreed += 1
    print(f"{rows} rows, {'changing' if changing else 'steady'} ids; the same tokens in {agreed} of {steps} steps")
    for name, model in models.items():
        reused = (model.reused_graphs - reused_before[name]) / steps
        print(f"  {name:7}{1e3 * statistics.median(seconds[name]):8.2f} ms, {reused:.0%} of graphs reused")


@click.command(help=__doc__)
@click.argument("draft", type=click.Path(exists=True, path_type=Path))
@click.option("--steps", default=60, show_default=True)
def main(draft: Path, steps: int) -> None:
    gpus = tuple(runtime.gpus())
    placement = Placement(WINDOW, machine.default_threads(), gpu_layers=-1 if gpus else 0, devices=gpus)
    print("On", gpus[0].description if gpus else machine.cpu_name())
    header = read_header(draft)
    with (
        closing(HostTopK(Weights(header, placement), placement)) as host,
        closing(DeviceTopK(Weights(header, placement), placement)) as device,
    ):
        for rows, changing in ((1, False), (4, False), (4, True)):
            compare({"host": host, "device": device}, rows, changing, steps)


if __name__ == "__main__":
    main()
