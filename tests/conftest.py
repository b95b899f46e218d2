import contextlib
import itertools
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import edge_smcsd
from edge_smcsd import machine
from edge_smcsd.llama.kernels.compile import INSTRUCTION_SETS, compile_kernels, supported_sets
from edge_smcsd.llama.kernels.plugin import Plugin

COMMAND = [sys.executable, "-m", "edge_smcsd"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0"


def user(text):
    return [{"role": "user", "content": text}]


def cli(*arguments, stdin="", **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, text=True, **options)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """No test sees the user's files or models."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("EDGE_SMCSD_HOME", "HOME", "OLLAMA_MODELS", "HF_HUB_CACHE", "LLAMA_CACHE"):
            patch.setenv(name, str(folder / name.lower()))
        yield folder / "edge_smcsd_home"


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    """Writes a tiny model, alone in its folder, once for each set of options."""
    made, numbers = {}, itertools.count()

    def make(**options):
        if repr(options) not in made:
            made[repr(options)] = tiny.write(tmp_path_factory.mktemp("model") / f"tiny{next(numbers)}.gguf", **options)
        return made[repr(options)]

    return make


@pytest.fixture(scope="session", params=INSTRUCTION_SETS)
def plugin(request, tmp_path_factory):
    """Our kernels for each instruction set. Those that this CPU lacks must still compile."""
    supported = supported_sets(machine.cpu_features())
    if not supported:
        pytest.skip("the kernels are for x86 Linux")
    library = tmp_path_factory.mktemp("kernels") / "few_rows.so"
    flags = ["-Wall", "-Wextra", "-Werror", *shlex.split(os.environ.get("EDGE_SMCSD_TEST_CXXFLAGS", ""))]
    compile_kernels(request.param, library, flags)
    if request.param not in supported:
        pytest.skip(f"this CPU lacks {request.param}")
    return Plugin(library)


@pytest.fixture(scope="session")
def templates():
    """The real chat templates in llama.cpp's source, which lies beside the worker's build."""
    if not (worker := os.environ.get("EDGE_SMCSD_TEST_WORKER")):
        pytest.skip("set EDGE_SMCSD_TEST_WORKER to the ggml-rpc-server that .ci/run builds")
    folder = next(Path(worker).parents[2].glob("source/*/vendor/llama.cpp/models/templates"))
    return {path.stem: path.read_text("utf-8") for path in folder.glob("*.jinja")}


@pytest.fixture
def load():
    with contextlib.ExitStack() as stack:
        yield lambda *names, **options: stack.enter_context(edge_smcsd.load(*names, **{"threads": 1, **options}))


@pytest.fixture
def reciting(gguf, load):
    """A model that answers anything with these pieces, drafted by itself so that blocks are long."""

    def make(*script, **options):
        path = gguf(script=script, **options)
        return load(path, path)

    return make


@pytest.fixture(scope="session")
def real_model(home):
    done = cli("pull", REAL_MODEL)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(
    params=[{"mode": "plain"}, {"mode": "smc", "draft_tokens": 8}, {"mode": "paper"}], ids=lambda m: m["mode"]
)
def mode(request):
    return request.param
