"""Our CPU kernels against gguf's dequantization, and each way of doing without them."""

import json
import os
import shlex

import gguf as gguf_library
import numpy as np
import pytest
from conftest import cli

from edge_smcsd import machine
from edge_smcsd.llama.kernels import choose, product
from edge_smcsd.llama.kernels import compile as compiling
from edge_smcsd.llama.kernels.compile import INSTRUCTION_SETS, compile_kernels, supported_sets

SUPPORTED = supported_sets(machine.cpu_features())
pytestmark = pytest.mark.skipif(not SUPPORTED, reason="the kernels are for x86 Linux")


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def multiply(request, tmp_path_factory):
    library = tmp_path_factory.mktemp("kernels") / "few_rows.so"
    flags = ["-Wall", "-Wextra", "-Werror", *shlex.split(os.environ.get("EDGE_SMCSD_TEST_CXXFLAGS", ""))]
    compile_kernels(request.param, library, flags)
    if request.param not in SUPPORTED:
        pytest.skip(f"this CPU lacks {request.param}")
    _, buffer_type = product.install(library)
    return lambda kind, weights, inputs, threads=1: (
        product.multiply(kind, weights, inputs, buffer_type, threads) or [None]
    )[0]


def check(kind, weights, inputs, found):
    """The kernels round each run of 32 inputs to 8 bits; after that only float32's own error is allowed."""
    matrix = gguf_library.dequantize(weights, gguf_library.GGMLQuantizationType[kind]).astype(float)
    runs = inputs.reshape(-1, 32)
    peaks = np.abs(runs).max(axis=1, keepdims=True)
    inverse = np.divide(np.float32(127), peaks, out=np.zeros_like(peaks), where=peaks > 1e-35)
    rounded = (np.rint(runs * inverse) * peaks.astype(float) / 127).reshape(inputs.shape)
    allowed = 2e-5 * (np.abs(rounded) @ (np.abs(matrix) + np.abs(matrix).mean()).T) + 1e-30
    assert (np.abs(found - rounded @ matrix.T) <= allowed).all()


@pytest.mark.parametrize("kind", product.FORMATS)
def test_products_match_the_dequantized_weights(multiply, kind):
    rng, block = np.random.default_rng(0), product.FORMATS[kind][1]
    for rows in [*range(1, 27), 37, 64, 131, 515]:
        outputs, width = 16 * int(rng.choice([1, 3, 7, 41])), block * int(rng.choice([1, 3, 5, 9]))
        weights, inputs = (
            product.random_weights(rng, kind, outputs, width),
            rng.standard_normal((rows, width), np.float32),
        )
        check(kind, weights, inputs, multiply(kind, weights, inputs, threads=1 + rows % 5))
    stacked = rng.standard_normal((2, 3, 5, width), np.float32)
    check(kind, weights, stacked, multiply(kind, weights, stacked, threads=2))


@pytest.mark.parametrize("kind", product.FORMATS)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_and_inputs_neither_saturate_nor_overflow(multiply, kind, byte):
    _, block, size, scales = product.FORMATS[kind]
    blocks = np.full((16 * 512 // block, size), byte, np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = np.resize(np.array([65504, 6e-8, 0, -1.5], np.float16), (len(blocks), 1)).view(
            np.uint8
        )
    inputs = np.array(
        [np.resize(row, 512) for row in ([0], [1], [-1], [1, -1], [1e20], [1e-38], [1e6, 1e-6, 0])], np.float32
    )
    check(kind, blocks.reshape(16, -1), inputs, multiply(kind, blocks.reshape(16, -1), inputs))


@pytest.mark.parametrize("kind", product.FORMATS)
def test_a_row_does_not_depend_on_its_batch(multiply, kind):
    rng = np.random.default_rng(1)
    weights, inputs = product.random_weights(rng, kind, 48, 512), rng.standard_normal((40, 512), np.float32)
    together = multiply(kind, weights, inputs, threads=3)
    for rows in range(1, 14):
        assert np.array_equal(multiply(kind, weights, inputs[rows : 2 * rows]), together[rows : 2 * rows])


def test_other_shapes_and_types_are_left_to_llama_cpp(multiply, monkeypatch):
    rng, inputs = np.random.default_rng(2), np.ones((1, 64), np.float32)
    assert multiply("Q4_0", product.random_weights(rng, "Q4_0", 20, 64), inputs) is None
    monkeypatch.setitem(product.FORMATS, "Q4_1", (3, 32, 20, (0, 2)))
    assert multiply("Q4_1", product.random_weights(rng, "Q4_1", 16, 64), inputs) is None


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_SMCSD_HOME", str(tmp_path))
    return choose.plugged_in.__wrapped__


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "no C++ compiler"),
        ("CXX", "false", "could not compile"),
        ("EDGE_SMCSD_ISA", "neon", "this CPU offers"),
        ("LLAMA_CPP_LIB_PATH", "elsewhere", "need the llama.cpp of"),
    ],
)
def test_without_the_means_llama_cpps_kernels_run(attempt, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    kernels = attempt()
    assert kernels.library is None and reason in kernels.reason


def test_another_llama_cpp_or_cpu_is_not_touched(attempt, monkeypatch):
    monkeypatch.setattr(machine, "cpu_features", lambda: frozenset({"asimd"}))
    assert "x86-64" in attempt().reason
    monkeypatch.setattr(choose.runtime, "VERSION", "0.3.39")
    assert "0.3.38" in attempt().reason


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("(1.f / 127)", "(1.f / 100)", "results differ"),
        ("Floats sum[R] = {};", "Floats sum[R] = {}; __builtin_trap();", "status -"),
    ],
)
def test_wrong_or_crashing_kernels_fail_their_check(attempt, monkeypatch, tmp_path, right, wrong, reason):
    for source in (*compiling.SOURCES.glob("*.h"), *compiling.SOURCES.glob("*.cpp")):
        (tmp_path / source.name).write_text(source.read_text().replace(right, wrong))
    monkeypatch.setattr(compiling, "SOURCES", tmp_path)
    assert reason in attempt().reason


def test_kernels_that_gain_nothing_are_not_used_and_the_verdict_is_kept(attempt, monkeypatch, tmp_path):
    built = []
    monkeypatch.setattr(choose, "compile_kernels", lambda _, library: built.append(library.write_text("x")))
    monkeypatch.setattr(choose, "run_check", lambda _: {"gain": 0.9})
    assert "gain nothing" in attempt().reason and "gain nothing" in attempt().reason
    assert len(built) == 1
    next(tmp_path.rglob("few_rows.so")).write_text("damaged")
    attempt()
    assert len(built) == 2


def test_the_product_runs_without_a_compiler_and_says_why(gguf, tmp_path):
    env = {**os.environ, "EDGE_SMCSD_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    assert "no C++ compiler" in json.loads(cli("tune", "-m", gguf(), "--json", env=env).stdout)["kernels"]
