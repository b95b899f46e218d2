"""What differs between systems gives the same result on each."""

import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from datetime import datetime
from pathlib import Path

import pytest
import systems
from conftest import COMMAND
from systems import only_on_windows

import edge_smcsd
from edge_smcsd import EdgeError, InputError, files, machine
from edge_smcsd.cli.conversations import question, store
from edge_smcsd.cli.conversations.saved import SavedConversation
from edge_smcsd.llama import child, contexts, runtime
from edge_smcsd.llama.gguf.quantize import quantize
from edge_smcsd.llama.kernels import choose, plugin
from edge_smcsd.models import faults, finder, pairs
from edge_smcsd.server.app import bind
from edge_smcsd.system import clock, console, hardware, processes, shell, storage, waiting

AWKWARD = "José's 模型 (new)"


def test_only_one_package_asks_which_system_this_is():
    package = Path(edge_smcsd.__file__).parent
    asking = re.compile(r"sys\.platform|os\.name\b|import (termios|resource|fcntl|msvcrt|winreg)|hasattr\((os|signal),")
    folders = {path.parent.name for path in package.rglob("*.py") if asking.search(path.read_text("utf-8"))}
    assert folders == {"system"}


def test_text_passes_through_pipes_and_arguments_unchanged(root, gguf):
    (root / "what.txt").touch()
    prompt = ["é ☕", "wh?t.txt", "*", "$PATH", "%PATH%", "~"]
    words = [*COMMAND, "run", "-m", gguf(script=("Ça ", "va ☕")), "--threads", "1", *prompt]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUTF8"}
    done = subprocess.run(words, input="Größe 模\r\n".encode(), capture_output=True, cwd=root, env=env)
    assert done.stdout.decode().splitlines() == ["Ça va ☕"], done.stderr
    asked = json.loads(store.last().read_bytes())["messages"][0]["content"]
    assert " ".join(prompt) in asked and "Größe 模" in asked


def test_a_model_is_found_quantized_and_run_under_an_awkward_path(root, gguf, load):
    (folder := root / AWKWARD).mkdir()
    model = folder / f"{AWKWARD}.gguf"
    quantize(gguf(script=("Yes", ".")), model, "Q8_0", {})
    assert list(folder.iterdir()) == [model]
    pairs.own_list().parent.mkdir()
    lines = [
        f"bare {model} none",
        f'quoted "{model}" none  # as Explorer copies it',
        f"near {Path('..', AWKWARD, model.name)}",
    ]
    pairs.own_list().write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    for name in ("bare", "quoted", "near"):
        assert load(name, "none").chat("Hi", temperature=0).text == "Yes."
    with pytest.raises(EdgeError, match="there is no file"):
        load(str(folder / "absent"))


def test_a_typed_path_may_have_spaces_and_this_systems_separator(tmp_path):
    (picture := tmp_path / AWKWARD / "(1).png").parent.mkdir()
    picture.touch()
    for typed in (picture, f'"{picture}"', picture.as_uri()):
        assert question.named_media(f"What is in {typed}?") == ([picture], "What is in (1).png?")
    assert store.path_of(str(tmp_path / "talk")) == tmp_path / "talk"
    assert shell.split(f'"{picture}" -O2') == [str(picture), "-O2"]


def test_other_programs_models_are_found_in_their_usual_places(root, gguf, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    moved = root / AWKWARD
    texts = {
        Path.home() / ".lmstudio/settings.json": json.dumps({"downloadsFolder": str(moved)}, ensure_ascii=False),
        moved / "org/repo/cat-Q4_0.gguf": "",
        Path.home() / ".ollama/models/blobs/sha256-1": "",
        Path.home() / ".ollama/models/manifests/registry.ollama.ai/library/owl/1b": json.dumps(
            {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1"}]}
        ),
    }
    for path, text in texts.items():
        path.parent.mkdir(parents=True)
        path.write_text(text, "utf-8")
    assert {found.name for found in finder.on_disk()} == {"org/repo:Q4_0", "owl:1b"}


def test_what_is_private_is_kept_from_other_users(tmp_path):
    storage.make_private_folder(tmp_path / "a/b")
    SavedConversation().save(tmp_path / "talk.json")
    assert systems.is_private(tmp_path / "a/b") and systems.is_private(tmp_path / "talk.json")


def test_a_file_is_replaced_once_its_reader_lets_go(tmp_path):
    (path := tmp_path / "a.json").write_text("old")
    reader = path.open("rb")
    (closing := threading.Timer(0.1, reader.close)).start()
    files.write_versioned(path, 1, {})
    closing.join()
    assert files.read_versioned(path, 1) == {"version": 1}


@only_on_windows
def test_a_file_that_stays_open_is_named_and_kept(tmp_path):
    (path := tmp_path / "talk.json").write_text("old")
    with path.open("rb"), pytest.raises(InputError, match=r"talk\.json: .* open in a program"):
        SavedConversation().save(path)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]


@only_on_windows
@pytest.mark.parametrize("name", ["b:2", "notes:2", "why?", "NUL", "con.old"])
def test_a_name_that_windows_would_misread_is_refused(root, name):
    with pytest.raises(InputError, match="a file's name cannot have"):
        SavedConversation().save(store.path_of(name))


def test_two_servers_never_share_a_port():
    first, _ = bind("127.0.0.1", 0)
    with first:
        first.listen()
        with pytest.raises(EdgeError, match="cannot listen"):
            bind(*first.getsockname())
        with socket.socket() as other, pytest.raises(OSError):
            other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            other.bind(first.getsockname())


@pytest.mark.parametrize(
    ("code", "crash"),
    [
        ("import ctypes; ctypes.string_at(8)", "Segmentation fault"),
        ("import os, sys; print('a.c:1: assertion failed', file=sys.stderr); os.abort()", "assertion failed"),
        ("from edge_smcsd.llama.child import refuse; refuse('no')", None),
        ("open('absent')", None),
    ],
)
def test_a_crash_is_told_from_an_error(code, crash):
    done = systems.python(code)
    assert done.returncode and child.crash_of(done) == crash


ON_ANOTHER_THREAD = {
    True: "k = ctypes.WinDLL('kernel32'); k.CreateThread(None, None, ctypes.c_void_p(8), None, 0, None); time.sleep(60)",
    False: "t = threading.Thread(target=ctypes.string_at, args=(8,)); t.start(); t.join()",
}


@pytest.mark.parametrize(
    ("crash", "status", "cause"),
    [
        ("os.abort()", systems.ABORTED, "Aborted"),
        ("last_words.call(ctypes.string_at, 8)", systems.SEGMENTATION_FAULT, "Segmentation fault"),
        (ON_ANOTHER_THREAD[systems.WINDOWS], systems.SEGMENTATION_FAULT, "Segmentation fault"),
    ],
    ids=["an abort", "in a call", "on another thread"],
)
def test_a_crash_leaves_one_line(crash, status, cause):
    done = systems.python(
        f"import ctypes, os, threading, time\nfrom edge_smcsd.system import last_words\nlast_words.prepare()\n{crash}",
        text=True,
    )
    assert done.returncode == status
    assert [f"crashed ({cause})" in line for line in done.stderr.strip().splitlines()] == [True]


def test_a_wait_comes_up_for_ctrl_c_and_keeps_its_timeout(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    slices = []

    def never(seconds):
        slices.append(seconds)
        now[0] += seconds

    waiting.in_slices(never, 0.25)
    assert slices == pytest.approx([0.1, 0.1, 0.05])
    future = Future()
    threading.Timer(0.15, future.set_result, ["late"]).start()
    assert waiting.result_of(future) == "late"


def test_nothing_is_no_terminal():
    with open(os.devnull) as nothing:
        assert not console.is_terminal(nothing) and not console.is_terminal(io.StringIO())


def test_the_cpu_is_described_and_its_memory_counted():
    assert machine.cpu_name().strip(" ()") and 1 <= machine.default_threads() <= len(hardware.allowed_cpus())
    if hardware.architecture() == "x86_64" and sys.platform != "darwin":
        assert ("avx2" in machine.cpu_features()) == ("AVX2 = 1" in runtime.system_info())
    assert 10**7 < processes.peak_memory() < 10**11


def test_a_templates_date_may_lack_its_zeros():
    today = datetime.now()
    assert clock.now("%-m %%-m") == f"{today.month} %-m"


def test_a_team_of_threads_gives_the_same_reply_and_goes_with_its_model(gguf, load, monkeypatch):
    def reply(needs_teams):
        monkeypatch.setattr(contexts, "needs_teams", lambda: needs_teams)
        before = len(contexts._teams)
        with load(gguf(layer_type="Q4_0"), "none", threads=2) as llm:
            assert len(contexts._teams) - before == needs_teams
            tokens = llm.complete("Cat", temperature=0, max_tokens=8).tokens
        assert len(contexts._teams) == before
        return tokens

    assert reply(True) == reply(False)


def test_a_llama_cpp_that_msvc_built_keeps_its_own_kernels_and_doctor_names_the_way_to_ours(monkeypatch):
    if not choose.supported_sets(machine.cpu_features()):
        pytest.skip("the kernels are not for this CPU")
    assert not faults.missed_speed(choose.plugged_in())
    monkeypatch.setattr(plugin, "_EXTRA_BUFFER_TYPES", "a name of another ABI")
    kernels = choose.plugged_in.__wrapped__()
    assert kernels.plugin is None and "MSVC" in kernels.reason and not kernels.failed
    assert [problem.command for problem in faults.missed_speed(kernels)] == [shell.RUN_SCRIPT]
