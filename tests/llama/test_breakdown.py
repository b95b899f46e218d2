"""llama.cpp's account of memory, with our shim and without it."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from edge_smcsd.llama import runtime
from edge_smcsd.llama.devices import accounting, breakdown, logged, rpc
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.opening import open_pair
from edge_smcsd.llama.weights import Placement

SIMULATED = Placement(4096, 1, simulated=True)


def totals(usages):
    kinds = [(on_gpu, kind) for on_gpu in (False, True) for kind in ("weights", "caches", "scratch")]
    return {(on_gpu, kind): sum(getattr(one, kind) for one in usages if one.on_gpu == on_gpu) for on_gpu, kind in kinds}


def both_accounts(target, draft=None, placement=SIMULATED):
    """Of the last model."""
    with ExitStack() as stack, runtime.recording() as log:
        for model in open_pair(read_header(target), draft and read_header(draft), placement):
            stack.callback(model.close)
            by_shim, by_log = breakdown.through_shim(model.context), logged.through_log(model, "".join(log))
            log.clear()
    assert by_shim, "the binding was not built by our scripts"
    # The log rounds to 0.01 MiB, and leaves out the padding between tensors.
    assert totals(by_log) == pytest.approx(totals(by_shim), rel=0.02, abs=12_000)
    return totals(by_shim)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3moe", "qwen35"])
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_the_log_tells_what_the_shim_does(gguf, architecture, kv_type):
    found = both_accounts(gguf(architecture=architecture, context=4096), placement=replace(SIMULATED, kv_type=kv_type))
    assert all(size > 50_000 for (on_gpu, _), size in found.items() if not on_gpu)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_tied_output_layer_counts_twice_only_if_it_is_repacked(real_model, kernels):
    both_accounts(Path(real_model), placement=replace(SIMULATED, kernels=kernels))


@pytest.mark.parametrize(("layers", "cpu_experts"), [(-1, 0), (2, 0), (-1, 1)])
def test_the_log_tells_what_lies_on_a_gpu(gguf, workers, layers, cpu_experts):
    placement = replace(
        SIMULATED, devices=tuple(rpc.worker_devices(workers[:1])), gpu_layers=layers, cpu_experts=cpu_experts
    )
    assert both_accounts(gguf(architecture="qwen3moe", context=4096), placement=placement)[True, "caches"]


def test_without_the_shim_the_log_is_used(gguf, monkeypatch):
    with runtime.recording() as log:
        (model,) = open_pair(read_header(gguf()), None, SIMULATED)
    exact = accounting.memory_of(model, "".join(log))
    monkeypatch.setattr(accounting, "through_shim", lambda _: None)
    assert accounting.memory_of(model, "".join(log)) == pytest.approx(exact, rel=0.02)
    model.close()
