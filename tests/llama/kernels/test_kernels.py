"""Our CPU kernels against gguf's dequantization, and each way of doing without them."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from ctypes import c_int64, c_void_p, string_at

import gguf as gguf_library
import numpy as np
import pytest
import stand_in
import systems
from conftest import cli
from emulated import Emulated

from edge_smcsd import machine
from edge_smcsd.caches.model import Row
from edge_smcsd.llama import buffers
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.kernels import choose, product, verdicts
from edge_smcsd.llama.kernels import compile as compiling
from edge_smcsd.llama.kernels.exercises import FORMATS_OF
from edge_smcsd.llama.kernels.findings import Case, Finding, encoded
from edge_smcsd.llama.kernels.graph import F32, Graph
from edge_smcsd.llama.kernels.plugin import Operation
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.runtime import function, plain_buffer_type
from edge_smcsd.llama.weights import Placement
from edge_smcsd.models.faults import faults
from edge_smcsd.system import libraries

pytestmark = pytest.mark.skipif(
    not compiling.supported_sets(machine.cpu_features()), reason="the kernels are not for this CPU"
)


LEAST_MATRIX_ROWS = 20  # from which AMX multiplies


@pytest.fixture
def in_bfloats(request):
    """Whether a product of this format, with so many rows to an expert, runs on AMX."""
    is_amx = request.node.callspec.params["any_plugin"] == "amx"
    return lambda kind, rows: is_amx and kind != "F16" and rows >= LEAST_MATRIX_ROWS


@pytest.fixture
def multiply(any_plugin):
    def run(kind, weights, inputs, threads=1, experts=None):
        if kind in product.X86_ONLY and (
            isinstance(any_plugin, Emulated) or kind not in FORMATS_OF[Operation.PRODUCTS]
        ):
            pytest.skip(f"on ARM, {kind} is left to llama.cpp")
        with any_plugin.accepting():
            result = product.multiply(kind, weights, inputs, any_plugin.buffer_type, threads, experts=experts)
        return result and result.values

    return run


def check_bfloats(matrix, inputs, found):
    """Weights and inputs are each rounded to 8 bits of their own. The errors may all agree, or add up as random ones do."""
    runs = np.abs(matrix).reshape(-1, 32)
    sizes = (runs + runs.max(axis=1, keepdims=True) / 4).reshape(matrix.shape)
    inputs = inputs.astype(float)
    exact = inputs @ matrix.T
    allowed = 2.0**-7 * (np.abs(exact) + 2 * np.sqrt(inputs**2 @ (sizes**2).T)) + 1e-25
    assert (np.abs(found - exact) <= allowed).all()


def check(kind, weights, inputs, found, bfloats=False):
    """The kernels round each run of 32 inputs to 8 bits; after that only float32's own error is allowed.

    For F16 it is 12 bits, and a weight may move by 2^-15 of the largest in its run, or the first two by 2^-11.
    """
    matrix = gguf_library.dequantize(weights, gguf_library.GGMLQuantizationType[kind]).astype(float)
    if bfloats:
        return check_bfloats(matrix, inputs, found)
    runs = inputs.reshape(-1, 32)
    peaks = np.abs(runs).max(axis=1, keepdims=True)
    levels = 2047 if kind == "F16" else 127
    inverse = np.divide(np.float32(levels), peaks, out=np.zeros_like(peaks), where=peaks > 1e-35)
    rounded = (np.rint(runs * inverse) * peaks.astype(float) / levels).reshape(inputs.shape)
    allowed = 2e-5 * (np.abs(rounded) @ (np.abs(matrix) + np.abs(matrix).mean()).T) + 1e-30
    if kind == "F16":
        moved = np.abs(matrix).reshape(-1, 32).max(axis=1, keepdims=True) * 2.0 ** np.array([-11] * 2 + [-15] * 30)
        allowed += np.abs(rounded) @ moved.reshape(matrix.shape).T
    assert (np.abs(found - rounded @ matrix.T) <= allowed).all()


@pytest.mark.parametrize("kind", product.FORMATS)
def test_products_match_the_dequantized_weights(multiply, in_bfloats, kind):
    rng, block = np.random.default_rng(0), product.FORMATS[kind][1]
    for rows in [*range(1, 27), 37, 64, 131, 515]:
        outputs, width = 16 * int(rng.choice([1, 3, 7, 41])), block * int(rng.choice([1, 3, 5, 9]))
        weights, inputs = (
            product.random_weights(rng, kind, outputs, width),
            rng.standard_normal((rows, width), np.float32),
        )
        check(kind, weights, inputs, multiply(kind, weights, inputs, threads=1 + rows % 5), in_bfloats(kind, rows))
    stacked = rng.standard_normal((2, 3, 5, width), np.float32)
    check(kind, weights, stacked, multiply(kind, weights, stacked, threads=2), in_bfloats(kind, 30))


@pytest.mark.parametrize("kind", product.FORMATS)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_and_inputs_neither_saturate_nor_overflow(multiply, in_bfloats, kind, byte):
    _, block, size, scales = product.FORMATS[kind]
    blocks = np.full((16 * 512 // block, size), byte, np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = np.resize(np.array([65504, 6e-8, 0, -1.5], np.float16), (len(blocks), 1)).view(
            np.uint8
        )
    if kind == "F16" and byte & 0x80:
        blocks[:, 1::2] ^= 0x80  # the signs
    if kind == "MXFP4":
        blocks[:, 0] = np.resize([150, 104, 2, 128], len(blocks))
        blocks[:, 1] = 0x77  # or every weight might be 0, and float32's own error with them
    inputs = np.array(
        [np.resize(row, 512) for row in ([0], [1], [-1], [1, -1], [1e20], [1e-38], [1e6, 1e-6, 0])], np.float32
    )
    weights = blocks.reshape(16, -1)
    for rows in (inputs, np.tile(inputs, (5, 1))):
        check(kind, weights, rows, multiply(kind, weights, rows), in_bfloats(kind, len(rows)))


@pytest.mark.parametrize("kind", product.FORMATS)
def test_a_row_does_not_depend_on_its_batch(multiply, in_bfloats, kind):
    rng = np.random.default_rng(1)
    weights, inputs = product.random_weights(rng, kind, 48, 512), rng.standard_normal((40, 512), np.float32)
    together = multiply(kind, weights, inputs, threads=3)
    alone = np.concatenate([multiply(kind, weights, row[None]) for row in inputs])
    for rows in range(2, 25):
        expected = together if in_bfloats(kind, rows) else alone
        assert np.array_equal(multiply(kind, weights, inputs[-rows:]), expected[-rows:])
    assert np.array_equal(alone, together) != in_bfloats(kind, len(inputs))


@pytest.mark.parametrize("kind", product.FORMATS)
@pytest.mark.parametrize("shared_input", [True, False])
def test_each_token_meets_the_experts_that_it_chose(multiply, in_bfloats, kind, shared_input):
    rng = np.random.default_rng(3)
    for tokens, used, count in [(1, 1, 1), (1, 4, 9), (4, 2, 16), (37, 3, 5), (130, 2, 3)]:
        weights = product.random_weights(rng, kind, count * 80, 512).reshape(count, 80, -1)
        inputs = rng.standard_normal((tokens, 1 if shared_input else used, 512), np.float32)
        experts = np.argsort(rng.random((tokens, count)))[:, :used]
        experts[rng.random(experts.shape) < 0.1] = -1
        found = multiply(kind, weights, inputs, 1 + tokens % 4, experts)
        assert not found[experts < 0].any()
        for expert in np.unique(experts[experts >= 0]):
            rows = np.broadcast_to(inputs, (tokens, used, 512))[experts == expert]
            check(kind, weights[expert], rows, found[experts == expert], in_bfloats(kind, tokens * used // count))
    assert not multiply(kind, weights, inputs, 2, np.full_like(experts, -1)).any()


@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K"])
def test_many_wide_rows_go_in_several_panels(multiply, in_bfloats, kind):
    rng = np.random.default_rng(5)
    weights = product.random_weights(rng, kind, 112, 9728)
    inputs = rng.standard_normal((70, 9728), np.float32)
    check(kind, weights, inputs, multiply(kind, weights, inputs, threads=2), in_bfloats(kind, 70))


def test_other_shapes_and_types_are_left_to_llama_cpp(multiply, any_plugin, monkeypatch):
    rng, inputs = np.random.default_rng(2), np.ones((1, 64), np.float32)
    assert multiply("Q4_0", product.random_weights(rng, "Q4_0", 20, 64), inputs) is None
    if "F16" in FORMATS_OF[Operation.PRODUCTS] and not isinstance(any_plugin, Emulated):
        assert multiply("F16", np.zeros((16, 96), np.uint8), inputs[:, :48]) is None
    monkeypatch.setitem(product.FORMATS, "Q5_1", product.Format(7, 32, 24, (0, 2)))
    assert multiply("Q5_1", product.random_weights(rng, "Q5_1", 16, 64), inputs) is None


@pytest.mark.parametrize(
    ("architecture", "layer_type", "kv_type"),
    [("llama", "Q8_0", "f16"), ("gemma3", "Q4_0", "q8_0"), ("qwen3moe", "MXFP4", "f16"), ("lfm2", "Q5_0", "q4_0")],
)
def test_a_loaded_model_runs_on_our_kernels_unless_they_are_off_for_it(gguf, architecture, layer_type, kv_type):
    header = read_header(gguf(architecture=architecture, layer_type=layer_type))
    rows = [Row(10 + i, i, [0], True) for i in range(20)]
    with ExitStack() as stack:
        ours, theirs, later = (
            stack.enter_context(closing(open_model(header, Placement(256, 2, kv_type, kernels=wanted))))
            for wanted in (True, False, True)
        )
        counts, logits, ran = ours.kernels.plugin.counts, [], []
        for model in (ours, theirs, later):
            before = counts()
            logits.append(model.run(rows).copy())
            ran.append(tuple(np.subtract(counts(), before)[:3]))
    # In two layers: dense products, experts' products, attentions. lfm2's first layer is a convolution.
    expected = {"qwen3moe": (8, 6, 2), "lfm2": (11, 0, 1)}.get(architecture, (14, 0, 2))
    assert ran == [expected, (0, 0, 0), expected]
    assert np.median(np.abs(logits[0] - logits[1])) < 0.05 * logits[1].std()


def test_weights_that_several_threads_repack_come_out_alike(plugin):
    rng = np.random.default_rng(4)
    weights, inputs = product.random_weights(rng, "Q8_0", 16 * 203, 1024), rng.standard_normal((2, 1024), np.float32)
    with plugin.accepting(threads=3):
        check("Q8_0", weights, inputs, product.multiply("Q8_0", weights, inputs, plugin.buffer_type).values)


@pytest.mark.parametrize("size", [64, 5000, 3 << 20])
def test_a_cache_is_cleared_to_its_last_byte(plugin, size):
    with plugin.accepting():
        buffer = function("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_int64)(plain_buffer_type(), size)
    for value in (7, 0):
        function("ggml_backend_buffer_clear", None, c_void_p, c_int64)(buffer, value)
        assert set(string_at(function("ggml_backend_buffer_get_base", c_void_p, c_void_p)(buffer), size)) == {value}
    function("ggml_backend_buffer_free", None, c_void_p)(buffer)


@pytest.mark.parametrize(("rollback", "threads"), [(0, 1), (3, 2), (7, 3)])
def test_a_hybrids_own_operations_give_llama_cpps_results(gguf, plugin, monkeypatch, rollback, threads):
    monkeypatch.setattr("edge_smcsd.llama.weights.plugged_in", lambda: choose.Kernels("any", plugin=plugin))
    header, found, ran = read_header(gguf(architecture="qwen35")), [], []
    for ours in (True, False):
        with closing(open_model(header, Placement(256, threads, kernels=ours, parallel=3, rollback=rollback))) as model:
            before, logits = plugin.counts().recurrences, []
            for length, slots in ((19, [0]), (4, [2, 0, 1]), (1, [1]), (3, [2, 1])):
                rows = [
                    Row(10 + 7 * slot + i, model.held(slot) + i, [slot], True) for slot in slots for i in range(length)
                ]
                logits += list(model.run(rows).copy())
                assert model.rewind(slots[0], model.held(slots[0]) - 2) == (2 < length <= rollback + 1)
            found.append(logits), ran.append(plugin.counts().recurrences - before)
    assert ran[0] >= (16 if rollback else 8) and ran[1] == 0
    np.testing.assert_allclose(*found, atol=0.02)


@pytest.mark.parametrize(("tokens", "snapshots"), [(1, 1), (5, 3)])
def test_the_delta_rule_on_arm_gives_llama_cpps_results(any_plugin, tokens, snapshots):
    if not isinstance(any_plugin, Emulated):
        pytest.skip("a whole hybrid runs on these")
    rng, (sequences, heads, size) = np.random.default_rng(0), (2, 3, 32)
    shapes = [(sequences, tokens, heads, width) for width in (size, size, size, 1, 1)] + [
        (sequences, heads, size, size)
    ]
    inputs = [rng.uniform(-0.3, 0.3, shape).astype(np.float32) for shape in shapes]

    def run():
        with Graph() as graph:
            output = graph.apply("gated_delta_net", *(graph.input(F32, one) for one in inputs), c_int64(snapshots))
            return graph.run(output, (sequences * (tokens + snapshots * size), heads * size), 2, 1).values

    with any_plugin.accepting():
        found = run()
    np.testing.assert_allclose(found, run(), atol=1e-5)


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_SMCSD_HOME", str(tmp_path))
    monkeypatch.setattr(compiling, "file_name", lambda name: f"{name}{libraries.SUFFIX}")  # none that a wheel has
    return choose.plugged_in.__wrapped__


FAILING = systems.python_command("raise SystemExit(1)")


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "no C++ compiler"),
        ("CXX", FAILING, "could not compile"),
        ("EDGE_SMCSD_ISA", "mmx", "this CPU offers"),
        ("LLAMA_CPP_LIB_PATH", "elsewhere", "need the llama.cpp of"),
    ],
)
def test_without_the_means_llama_cpps_kernels_run(attempt, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    kernels = attempt()
    assert kernels.plugin is None and reason in kernels.reason
    assert kernels.failed == (value == FAILING)


def test_a_compiler_that_is_older_than_the_cpu_gets_an_older_instruction_set(attempt, monkeypatch, tmp_path):
    old = systems.python_program(tmp_path / "old", "import sys; sys.exit('-mavxvnni' in sys.argv)")
    new = systems.python_program(tmp_path / "new", "")
    monkeypatch.setattr(machine, "cpu_features", lambda: frozenset(compiling.INSTRUCTION_SETS["avx-vnni"]))
    for compiler, chosen in ((old, "avx2"), (new, "avx-vnni")):
        monkeypatch.setenv("CXX", f'"{compiler}"')
        assert choose.choose_instruction_set() == chosen


def test_another_llama_cpp_or_cpu_is_not_touched(attempt, monkeypatch):
    monkeypatch.setattr(machine, "cpu_features", lambda: frozenset({"asimd"}))
    assert "x86-64" in attempt().reason
    monkeypatch.setattr(choose.runtime, "VERSION", "0.3.39")
    assert "0.3.38" in attempt().reason


MUTATIONS = {
    "case TYPE_Q5_0: return visit(Q5_0{})": "case TYPE_Q5_0: __builtin_trap(); return visit(Q5_0{})",
    "case TYPE_IQ4_NL: return visit(IQ4_NL{})": "case TYPE_IQ4_NL: return visit(Q4_0{})",
    "sum * inverse": "sum * inverse * 0.9f",
    "scale * totals[r]": "totals[r]",
}
# In a process of its own, which keeps whatever is plugged in.
WITH_MUTATED_KERNELS = """
import json, pathlib, sys
from edge_smcsd.caches.model import Row
from edge_smcsd.llama.kernels import choose, compile
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.opening import open_model
from edge_smcsd.llama.weights import Placement
from edge_smcsd.models.faults import faults

compile.SOURCES = pathlib.Path(sys.argv[1])
choose.LEAST_GAIN = 0  # a busy machine must not decide this
kernels, counts = choose.plugged_in(), []
for name in sys.argv[2:]:
    open_model(read_header(pathlib.Path(name)), Placement(256, 1)).run([Row(9, i, [0], True) for i in range(4)])
    counts.append(kernels.plugin.counts())
print(json.dumps([str(kernels), [problem.text for problem in faults(kernels)], counts]))
"""


@systems.needs_a_compiler
def test_a_wrong_or_crashing_kernel_is_switched_off_and_the_others_run(gguf, tmp_path):
    for source in (*compiling.SOURCES.glob("*.h"), *compiling.SOURCES.glob("*.cpp")):
        text = source.read_text()
        for right, wrong in MUTATIONS.items():
            text = text.replace(right, wrong)
        (tmp_path / source.name).write_text(text)
    models = [gguf(layer_type=kind) for kind in ("Q5_0", "Q8_0")] + [gguf(architecture="qwen35")]
    command = [sys.executable, "-c", WITH_MUTATED_KERNELS, tmp_path, *models]
    output = subprocess.check_output(command, env=os.environ | {"EDGE_SMCSD_HOME": str(tmp_path / "home")})
    described, (problem,), counts = json.loads(output)
    failed = "Q5_0/IQ4_NL products and Q5_0/IQ4_NL expert products and F16/Q8_0/Q4_0 attention and F32 recurrence"
    assert described.endswith(f", but for {failed}")
    assert re.search(r"ur kernels crashed \([\w /]+\) on Q5_0 products and Q5_0 expert products\.", problem)
    assert "ur kernels gave wrong results on IQ4_NL products and" in problem
    assert counts == [[0, 0, 0, 0], [14, 0, 0, 0], [14, 0, 0, 0]]


@systems.needs_a_compiler
def test_a_library_that_crashes_as_it_loads_is_off_altogether(attempt, monkeypatch):
    def compile_crashing(_, library):
        source = "int crash = (__builtin_trap(), 0);"
        command = [*stand_in.COMPILER, "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)

    monkeypatch.setattr(compiling, "compile_kernels", compile_crashing)
    monkeypatch.setattr(verdicts, "of_llama_cpp", verdicts.Verdict)
    kernels = attempt()
    assert kernels.plugin is None
    assert [problem.text.startswith("Our kernels are off: ours crashed") for problem in faults(kernels)] == [True]


@pytest.mark.parametrize("stuck", [False, True])
def test_a_slow_check_goes_on_and_only_one_that_finishes_nothing_has_hung(monkeypatch, stuck):
    first, second = (Case("AMX", Operation.PRODUCTS, kind) for kind in ("Q4_0", "Q8_0"))

    def printed(*findings):
        return "".join(json.dumps(encoded([finding])) + "\n" for finding in findings).encode()

    def child(_, settled, timeout):
        if not json.loads(settled):
            output = printed(Finding(first, "crashed"), Finding(first), Finding(second, "crashed"))
            raise subprocess.TimeoutExpired([], timeout, output)
        if stuck:
            raise subprocess.TimeoutExpired([], timeout, printed(Finding(second, "crashed")))
        return subprocess.CompletedProcess([], 0, printed(Finding(second, "crashed"), Finding(second)))

    monkeypatch.setattr(verdicts, "run_module", child)
    problem = "hung" if stuck else None
    assert verdicts.run_check(None) == verdicts.Verdict((Finding(first), Finding(second, problem)), problem)


def gaining(gain):
    finding = Finding(Case(buffers.OURS, Operation.PRODUCTS, "Q4_0"), gains=(gain,))
    return lambda *_: verdicts.Verdict((finding,))


def test_kernels_that_gain_nothing_are_not_used_and_the_verdict_is_kept(attempt, monkeypatch, tmp_path):
    built = []
    monkeypatch.setattr(compiling, "compile_kernels", lambda _, library: built.append(library.write_text("x")))
    monkeypatch.setattr(verdicts, "run_check", gaining(0.9))
    assert "gain nothing" in attempt().reason and "gain nothing" in attempt().reason
    assert len(built) == 1
    next(tmp_path.rglob(f"*{libraries.SUFFIX}")).write_text("damaged")
    attempt()
    assert len(built) == 2
    monkeypatch.setattr(choose, "Plugin", lambda library: "plugged in")
    monkeypatch.setenv("EDGE_SMCSD_ISA", choose.choose_instruction_set())
    assert attempt().plugin == "plugged in"


def test_kernels_that_came_compiled_need_no_compiler(attempt, monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "SOURCES", tmp_path)
    (tmp_path / "built").mkdir()
    (tmp_path / "built" / compiling.file_name(choose.choose_instruction_set())).write_text("compiled")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(verdicts, "run_check", gaining(2))
    monkeypatch.setattr(choose, "Plugin", lambda library: library.read_text())
    assert attempt().plugin == "compiled"


@pytest.mark.skipif((compiling.SOURCES / "built").exists(), reason="the kernels came compiled")
def test_the_product_runs_without_a_compiler_and_says_why(gguf, tmp_path):
    env = {**os.environ, "EDGE_SMCSD_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    assert "no C++ compiler" in json.loads(cli("tune", "-m", gguf(), "--json", env=env).stdout)["kernels"]


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "F16"])
def test_an_encoders_plain_weights_give_what_repacked_ones_do(plugin, kind):
    rng = np.random.default_rng(0)
    weights, inputs = product.random_weights(rng, kind, 80, 512), rng.standard_normal((67, 512), np.float32)
    if kind not in FORMATS_OF[Operation.PRODUCTS]:
        pytest.skip(f"on ARM, {kind} is left to llama.cpp")
    before = plugin.counts().products
    product.multiply(kind, weights, inputs, plain_buffer_type())  # another program's
    with plugin.accepting():
        repacked = product.multiply(kind, weights, inputs, plugin.buffer_type).values
        for threads in (1, 2, 7):
            assert (product.multiply(kind, weights, inputs, plain_buffer_type(), threads).values == repacked).all()
    assert plugin.counts().products == before + 4
