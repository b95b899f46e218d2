"""The bounds that `tune` shows, and work that is shared out as it is done."""

import json
import subprocess
from pathlib import Path

import emulated
import gguf as gguf_library
import pytest
import stand_in
from conftest import cli
from systems import needs_a_compiler

from edge_smcsd import machine
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.kernels.compile import SOURCES, best_available, options_for, supported_sets
from edge_smcsd.llama.kernels.limits import Limits

pytestmark = pytest.mark.skipif(not supported_sets(machine.cpu_features()), reason="the kernels are not for this CPU")


def test_a_batch_is_bound_by_memory_or_by_arithmetic_and_never_reads_the_embeddings(gguf):
    path = gguf(layer_type="Q4_0")
    tensors = {one.name: one for one in gguf_library.GGUFReader(path).tensors}
    size = path.stat().st_size - tensors.pop("token_embd.weight").n_bytes
    weights = sum(one.n_elements for one in tensors.values())
    limits = Limits(bytes=size, multiply_adds=4 * weights)
    assert limits.least_seconds(read_header(path), [1, 4, 12]) == pytest.approx([1, 1, 3])
    assert limits.least_seconds(read_header(gguf(architecture="qwen3moe")), [1]) is None


def test_tune_gives_a_bound_for_each_cost(gguf):
    tuned = json.loads(cli("tune", "-m", gguf(), "--draft", gguf(seed=1), "--threads", 1, "--json").stdout)
    if "few-row" not in tuned["kernels"]:
        pytest.skip("our kernels do not run here")
    for name in ("target", "draft"):
        bounds = tuned["bounds"][name]
        assert len(bounds) == len(tuned[name]["rows"])
        assert bounds == sorted(bounds) and bounds[0] > 0


@needs_a_compiler
def test_a_slow_thread_keeps_only_its_first_claim(tmp_path):
    source = Path(emulated.__file__).with_name("slow_thread.cpp")
    options = options_for(best_available(supported_sets(machine.cpu_features())))
    subprocess.run([*stand_in.COMPILER, *options, f"-iquote{SOURCES}", source, "-o", tmp_path / "program"], check=True)
    assert subprocess.check_output(tmp_path / "program", text=True, timeout=60).splitlines() == ["256 768 0"] * 2
