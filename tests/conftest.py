import contextlib
import functools
import io
import itertools
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import emulated
import pytest
import systems
import tiny
from filelock import FileLock

import edge_smcsd
from edge_smcsd import machine
from edge_smcsd.llama.kernels.choose import plugged_in
from edge_smcsd.llama.kernels.compile import (
    INSTRUCTION_SETS,
    SOURCES,
    compile_kernels,
    compiled,
    compiler_knows,
    options_for,
    sets_of,
    supported_sets,
)
from edge_smcsd.llama.kernels.plugin import Plugin
from edge_smcsd.system import compiler
from edge_smcsd.system.hardware import architecture

COMMAND = [sys.executable, "-m", "edge_smcsd"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Two files need every kernel compiled. If they ran side by side, one worker would only wait for the other.

    The longest file starts at once too, or one worker would be left with it at the end.
    """
    items.sort(key=lambda item: item.path.name not in ("test_attention.py", "test_distribution.py"))


def user(text):
    return [{"role": "user", "content": text}]


def cli(*arguments, stdin="", **options):
    """The input goes as bytes, or Windows would add to its line ends."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin.encode(), capture_output=True, **options)
    done.stdout, done.stderr = (io.TextIOWrapper(io.BytesIO(one), "utf-8").read() for one in (done.stdout, done.stderr))
    return done


@pytest.fixture(scope="session")
def built(tmp_path_factory, worker_id):
    """For what is slow to compile, and so is shared by all workers."""
    own = tmp_path_factory.getbasetemp()
    (folder := (own if worker_id == "master" else own.parent) / "built").mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory, built):
    """No test sees the user's files or models."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "edge_smcsd_home").mkdir()
    if not systems.WINDOWS:
        (folder / "edge_smcsd_home/kernels").symlink_to(built)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("EDGE_SMCSD_HOME", systems.HOME, "OLLAMA_MODELS", "HF_HUB_CACHE", "LLAMA_CACHE"):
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


@functools.cache
def installed(library):
    """pytest may set a parameter up again for a later file, and a library that is installed twice calls itself for ever."""
    return Plugin(library)


def compile_natively(name, library, flags):
    """Generating code takes nine tenths of the time, so it is done only for this CPU's sets, and once for its best."""
    extra = shlex.split(os.environ.get("EDGE_SMCSD_TEST_CXXFLAGS", ""))
    is_at_hand = name == plugged_in().instruction_set and not extra
    if name in supported_sets(machine.cpu_features()) and not is_at_hand:
        compile_kernels(name, library, flags + extra)
        return
    subprocess.run([*compiler.find(), *options_for(name), *flags, "-fsyntax-only", SOURCES / "plugin.cpp"], check=True)
    library.write_bytes(compiled(name).read_bytes() if is_at_hand else b"")


def ready_made(name):
    """On Windows: a wheel's library, or the one that the product compiles."""
    if name not in supported_sets(machine.cpu_features()):
        pytest.skip(f"this CPU lacks {name}")
    return plugged_in().plugin if name == plugged_in().instruction_set else installed(compiled(name))


@pytest.fixture(scope="session", params=[*INSTRUCTION_SETS, *emulated.BY_CLANG])
def any_plugin(request, built):
    """Our kernels for each instruction set, ARM's in emulation. Those that this CPU lacks must still be valid C++."""
    name, flags = request.param, ["-Wall", "-Wextra", "-Werror"]
    if systems.WINDOWS:
        yield ready_made(name)
        return
    if native := name in sets_of(architecture()):
        if not compiler_knows(name):
            pytest.skip(f"this compiler is older than {name}")
    elif not emulated.can_run(name):
        pytest.skip(
            f"{name} needs its own CPU, or for ARM {emulated.COMPILER}, {emulated.EMULATOR} and perhaps clang++"
        )
    with FileLock(built / f"{name}.lock"):
        if not (library := built / name).exists():
            (compile_natively if native else emulated.compile_program)(name, library, flags)
    if not native:
        with (plugin := emulated.Emulated(name, library)).process:
            yield plugin
    elif name in supported_sets(machine.cpu_features()):
        yield installed(library)
    else:
        pytest.skip(f"this CPU lacks {name}")


@pytest.fixture
def plugin(any_plugin):
    """For tests that need llama.cpp itself to call the kernels."""
    if not isinstance(any_plugin, Plugin):
        pytest.skip("llama.cpp does not run in the emulator")
    return any_plugin


@pytest.fixture(scope="session")
def llama_source():
    """It lies beside the worker's build."""
    if not (worker := os.environ.get("EDGE_SMCSD_TEST_WORKER")):
        pytest.skip("set EDGE_SMCSD_TEST_WORKER to the ggml-rpc-server that .ci/run builds")
    return next(Path(worker).parents[2].glob("source/*/vendor/llama.cpp"))


@pytest.fixture
def workers():
    program = os.environ.get("EDGE_SMCSD_TEST_WORKER")
    if not program:
        pytest.skip("set EDGE_SMCSD_TEST_WORKER to a ggml-rpc-server, as .ci/run does")
    ports, processes = [], []
    for _ in range(2):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            ports.append(probe.getsockname()[1])
        command = [program, "--host", "127.0.0.1", "--port", str(ports[-1]), "--threads", "1"]
        processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        while processes[-1].poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", ports[-1])) == 0:
                    break
            time.sleep(0.05)
    yield [f"127.0.0.1:{port}" for port in ports]
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def templates(llama_source):
    """The real chat templates."""
    return {path.stem: path.read_text("utf-8") for path in llama_source.glob("models/templates/*.jinja")}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A home of its own."""
    plugged_in()  # this process keeps its first verdict, so reach it before the compiler is hidden
    for name in ("EDGE_SMCSD_HOME", systems.HOME, "OLLAMA_MODELS", "HF_HUB_CACHE", "LLAMA_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("CXX", "none")  # a fresh home would compile the kernels again
    return tmp_path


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
