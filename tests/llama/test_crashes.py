"""On a machine where llama.cpp crashes, the product answers if it can, and otherwise says why."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import stand_in
from conftest import cli, user
from serving import serving

from edge_smcsd.llama import runtime
from edge_smcsd.llama.kernels.choose import plugged_in
from edge_smcsd.llama.kernels.compile import compiled

pytestmark = pytest.mark.skipif(
    not runtime.LIBRARY_FOLDER.joinpath("libggml-cpu.so").exists(), reason="the stand-in needs a native Linux build"
)
SCRIPT, TEXT = ("Snow ", "is cold."), "Snow is cold."
QUANTIZED = {"script": SCRIPT, "layer_type": "Q4_0"}
FATAL_WIDTH = 96


@pytest.fixture(scope="module")
def unsound(tmp_path_factory):
    """With a home of its own and no compiler, so without our kernels."""
    folder = tmp_path_factory.mktemp("unsound")
    own = {"EDGE_SMCSD_HOME": str(folder / "home"), "CXX": "none", "FATAL_WIDTH": str(FATAL_WIDTH)}
    return os.environ | stand_in.environment(folder) | own


def at_home(env, folder):
    return env | {"EDGE_SMCSD_HOME": str(folder)}


def ask(model, *options, env):
    return cli("run", "-m", model, "--threads", 2, "--no-save", *options, "Hi", env=env)


def warnings(done):
    return [line for line in done.stderr.splitlines() if "doctor" in line]


def test_the_first_use_check_blames_llama_cpp_and_our_kernels_run(gguf, unsound, tmp_path):
    if not (instruction_set := plugged_in().instruction_set):
        pytest.skip("our kernels do not run here")
    (tmp_path / "kernels").mkdir()
    shutil.copy(compiled(instruction_set), tmp_path / "kernels")
    env = at_home(unsound, tmp_path)
    # Ours take the layers, and the output's Q5_1 would go to the faulty buffer.
    done = ask(gguf(**QUANTIZED, output_type="Q5_1"), "--draft", gguf(**QUANTIZED), env=env)
    assert (done.returncode, done.stdout) == (0, TEXT + "\n")
    assert ["avoids llama.cpp's AMX kernels;" in line for line in warnings(done)] == [True]

    report = cli("doctor", env=env)
    assert report.returncode == 1 and "No problems" not in report.stdout
    assert f" few-row {instruction_set}\n" in report.stdout
    assert "llama.cpp's AMX kernels crashed (Segmentation fault) on Q4_0 products." in report.stdout
    assert 'CXXFLAGS="-mno-amx-tile' in report.stdout and report.stdout.count("To mend it") == 1


def test_a_rehearsal_finds_the_faulty_buffer_and_is_remembered(gguf, unsound):
    options = ("--kernels", "off", "--draft", "none")
    first, second = (ask(gguf(**QUANTIZED), *options, env=unsound) for _ in range(2))
    for done in (first, second):
        assert (done.returncode, done.stdout) == (0, TEXT + "\n")
        (line,) = warnings(done)
        assert "crashed while reading a prompt (Segmentation fault)" in line
        assert "without llama.cpp's AMX kernels;" in line
    assert (first.stderr.count("Trying"), second.stderr.count("Trying")) == (2, 0)


def test_an_embedding_model_is_rehearsed_too(gguf, unsound):
    done = cli("embed", "-m", gguf(layer_type="Q8_0", keys={"pooling_type": 1}), "Hi", env=unsound)
    assert done.returncode == 0 and json.loads(done.stdout)
    assert "crashed while embedding a few rows" in warnings(done)[0]


def test_a_draft_that_always_crashes_is_dropped(gguf, unsound):
    draft = gguf(script=SCRIPT, width=FATAL_WIDTH)
    done = ask(gguf(script=SCRIPT), "--draft", draft, env=unsound)
    assert (done.returncode, done.stdout) == (0, TEXT + "\n")
    assert warnings(done)[0].startswith(f"{draft.name} crashed") and "without the draft;" in warnings(done)[0]


def test_a_server_outlives_a_model_that_crashes_in_every_set_up(gguf, unsound, tmp_path):
    doomed = shutil.copy(gguf(script=SCRIPT, width=FATAL_WIDTH), tmp_path / "doomed.gguf")
    (tmp_path / "models.txt").write_text(f"good {gguf(script=SCRIPT)} none\nbad {doomed} none\n")
    env = at_home(unsound, tmp_path)
    cause = "doomed.gguf crashed while reading a prompt (Segmentation fault), and no safer set-up works"
    with serving(tmp_path, "-m", "good", env=env) as server:
        refused, answered = (
            server.http.post("/v1/chat/completions", json={"model": name, "messages": user("Hi")})
            for name in ("bad", "good")
        )
        assert refused.status_code == 503 and cause in refused.json()["error"]["message"]
        assert TEXT in answered.raise_for_status().text
        assert cause in server.log.read_text()

    done = ask("bad", env=env)
    assert done.returncode == 1 and [cause in line for line in done.stderr.splitlines()] == [True]
    report = cli("doctor", env=env)
    assert report.returncode == 1 and cause in report.stdout
    doomed.unlink()
    assert "doomed.gguf crashed" not in cli("doctor", env=env).stdout


def test_a_crash_that_no_rehearsal_met_leaves_one_line(gguf, unsound):
    options = ("--kernels", "off", "--draft", "none")
    assert ask(gguf(script=SCRIPT), *options, env=unsound).returncode == 0
    done = ask(gguf(script=SCRIPT), *options, env=unsound | {"FATAL_WIDTH": "64"})
    assert done.returncode == -signal.SIGSEGV
    assert done.stderr.strip().splitlines() == warnings(done) and len(warnings(done)) == 1
    assert "crashed (Segmentation fault)" in done.stderr


@pytest.mark.parametrize("own_handler", [False, True])
def test_an_abort_is_explained_unless_the_program_handles_it(own_handler):
    code = "import os; from edge_smcsd.system import last_words; last_words.prepare(); os.abort()"
    flags = ["-X", "faulthandler"] if own_handler else []
    done = subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True)
    assert done.returncode == -signal.SIGABRT
    assert ("doctor" in done.stderr, "Fatal Python error" in done.stderr) == (not own_handler, own_handler)
