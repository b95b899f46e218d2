"""`run` and `history` as a shell uses them."""

import json
import os
import signal
import subprocess
import sys

import pytest
import tiny
from conftest import COMMAND, cli, user
from serving import serving
from systems import WINDOWS, needs_folder_links, needs_signals
from terminal import hear_signals

from edge_smcsd.caches import disk

SCRIPT = ("It ", "rains.")


def asked(name="last"):
    return [message["content"] for message in json.loads(cli("history", "export", name).stdout)["messages"][::2]]


def test_piped_chats_and_runs_are_kept_continued_searched_and_deleted(root, gguf):
    (root / "a.txt").write_text("Ä\r\n", "utf-16")
    cli("chat", "-m", gguf(script=SCRIPT), stdin="Older")
    cli("chat", "-m", gguf(script=SCRIPT), "-s", "Be brief.", stdin="My name is Wren.\n")
    assert (
        cli("run", "-c", "-n", "-f", root / "a.txt", "-f", root / "a.txt", "Who?", stdin="unread").stdout
        == "It rains.\n"
    )
    cli("run", "-c", "--no-save", "Secret")
    assert asked() == ["My name is Wren.", "File a.txt:\nÄ\n\nFile a.txt:\nÄ\n\nWho?"]
    assert cli("history", "show").stdout.startswith("## System\n\nBe brief.\n\n## User\n\nMy name")
    (row,) = cli("history", "search", "wren", "WHO").stdout.splitlines()[2:]
    assert cli("history", "rm", root / "a.txt").returncode == 2 and (root / "a.txt").exists()
    assert cli("history", "rm", row.split()[0][-4:]).returncode == 0
    assert asked() == ["Older"] and len(cli("history").stdout.splitlines()) == 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [("café ☕".encode() + b"\xff", b"byte 0xff"), (b"\x89PNG\r\n", b"not text"), (b"a\0b\0", b"not text")],
)
def test_what_is_not_text_gets_one_line(data, cause):
    done = subprocess.run([*COMMAND, "run", "-m", "absent"], input=data, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (2, b"", 1) and cause in done.stderr


def test_a_cut_reply_says_so_and_cut_json_fails(gguf):
    cut, half = (
        cli("run", "-m", gguf(script=SCRIPT), "--max-tokens", 1, *more, "x") for more in ((), ("--format", "json"))
    )
    assert (cut.returncode, cut.stdout, half.returncode) == (0, "It \n", 1)
    assert all("cut at --max-tokens" in done.stderr for done in (cut, half))


@needs_signals
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_reply_ends_the_process_and_keeps_what_was_printed(gguf, number):
    words = [*COMMAND, "run", "-n", "-m", gguf(context=8192), "--mode", "plain", "--top-k", "2", "Go on"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=hear_signals) as child:
        child.stdout.read(1)
        child.send_signal(number)
        assert b"Traceback" not in child.communicate()[1]
    assert child.returncode == -number and json.loads(cli("history", "export").stdout)["messages"][1]["content"]


@needs_signals
@pytest.mark.parametrize("module", ["click", "numpy"])
def test_ctrl_c_during_an_import_is_quiet(gguf, module):
    program = f"""
import os, signal, sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        try:
            signal.raise_signal(signal.SIGINT)
            for _ in range(99): pass
        except KeyboardInterrupt as error:
            raise ImportError from error
sys.addaudithook(interrupt)
from edge_smcsd.__main__ import main
main()"""
    words = [sys.executable, "-c", program, "run", "-n", "-m", gguf(), "x"]
    done = subprocess.run(words, capture_output=True, preexec_fn=hear_signals)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


@needs_folder_links
def test_what_is_not_to_be_kept_leaves_the_prompt_cache(root, gguf):
    model, long = ("-m", gguf(script=SCRIPT), "--threads", 1), "word " * 120
    (root / "elsewhere").mkdir()
    disk.folder().parent.mkdir()
    disk.folder().symlink_to(root / "elsewhere")
    unsaved = cli("batch", *model, "-", stdin=json.dumps(long), env=os.environ | {"EDGE_SMCSD_NO_SAVE": "1"})
    assert unsaved.returncode == 0 and not list(disk.stored())

    (left := root / "elsewhere/.0123.unfinished").write_text("half")
    (older := root / "elsewhere/of-an-earlier-chat").touch()
    os.utime(older, (0, 0))
    cli("run", "-n", *model, long)
    assert len(list(disk.stored())) > 1 and not left.exists()
    cli("history", "rm", "last")
    assert [file.path for file in disk.stored()] == [str(disk.folder() / older.name)]
    assert cli("cache", "--clear").returncode == 0 and not list(disk.stored()) and disk.folder().is_symlink()


def test_a_conversation_goes_on_past_the_limit_on_messages(tmp_path, gguf):
    messages = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2048]
    (tmp_path / "long.json").write_text(
        json.dumps({"version": 1, "model": str(gguf(script=SCRIPT)), "messages": messages})
    )
    done = cli("chat", "--resume", tmp_path / "long.json", stdin="Hi")
    assert done.stdout == "It rains.\n" and "no longer sees" in done.stderr and len(asked()) == 2049


def test_a_running_server_is_used_with_nothing_heavy_imported_and_notices_a_changed_file(tmp_path):
    path = tiny.write(tmp_path / "served.gguf", script=SCRIPT)
    with serving(tmp_path, "-m", path, "--api-key", "k") as server:
        env = os.environ | {"EDGE_SMCSD_SERVER": server.url.removeprefix("http://"), "EDGE_SMCSD_API_KEY": "k"}
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *COMMAND[1:], "run", "-n", "Hi"],
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.stdout == "It rains.\n" and not any(
            name in done.stderr for name in ("numpy", "llama_cpp", "pydantic", "rich")
        )
        assert (
            json.loads(cli("run", "-c", "--json", "--mode", "exact", "Again", env=env).stdout)["stats"]["mode"]
            == "exact"
        )
        assert asked() == ["Hi", "Again"]
        assert cli("run", "-m", path, "--raw", "--max-tokens", 1, "x", env=env).stdout == "It \n"
        assert [
            json.loads(line)["text"] for line in cli("batch", "-", stdin='"a"\n"b"', env=env).stdout.splitlines()
        ] == ["It rains."] * 2
        for words, cause in (
            (["-m", "nope"], "not found"),
            (["--threads", 1], "server's to choose"),
            (["x" * 2000], "maximum context"),
        ):
            assert cause in cli("run", *words, "x", env=env).stderr
        if WINDOWS:
            return  # it lets nobody change a file that is mapped
        path.write_bytes(tiny.write(tmp_path / "other.gguf", script=("New",), layers=1, width=32).read_bytes())
        assert cli("run", "x", env=env).stdout == "New\n"
        tiny.write(tmp_path / "moved.gguf", script=("[1, 1]",), layers=3).replace(path)
        assert server.http.post("/api/chat", json={"messages": user("x")}, headers={"X-Api-Key": "k"}).is_success
        (loaded,) = server.http.get("/api/ps", headers={"X-Api-Key": "k"}).json()["models"]
        assert loaded["size"] == path.stat().st_size
        unfit = cli("run", "--schema", '{"uniqueItems": true}', "x", env=env)
        assert (unfit.returncode, unfit.stdout) == (1, "[1, 1]\n") and "non-unique" in unfit.stderr
    assert "cannot reach the server" in cli("run", "x", env=env).stderr
