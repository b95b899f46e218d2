"""`run`, `batch` and `history` as a shell uses them."""

import json
import os
import signal
import subprocess
import sys

import pytest
import tiny
from conftest import COMMAND, cli
from serving import serving
from terminal import hear_ctrl_c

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


def test_ctrl_c_ends_the_process_by_its_signal(gguf):
    words = [*COMMAND, "run", "-n", "-m", gguf(context=8192), "--mode", "plain", "--top-k", "2", "Go on"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=hear_ctrl_c) as child:
        child.stdout.read(1)
        child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.communicate()[1]
    assert child.returncode == -signal.SIGINT


def test_a_batch_keeps_its_order_and_resumes(gguf, tmp_path):
    rows = [{"prompt": f"Question {i}", "max_tokens": 30 - i} for i in range(20)]
    rows += [
        "bare",
        {"id": "long", "prompt": "x" * 2000},
        {"messages": [{"role": "user", "content": "x"}], "schema": {"const": 7}},
    ]
    (prompts := tmp_path / "in.jsonl").write_text("\r\n".join(map(json.dumps, rows)) + "\r\n\r\n", "utf-8-sig")
    words = ("batch", prompts, "-o", out := tmp_path / "out.jsonl", "-m", gguf(), "--temperature", 0, "--max-tokens", 5)
    assert "1 of 23 prompts were refused" in cli(*words).stderr
    lines = out.read_text().splitlines(keepends=True)
    out.write_text("".join(lines[:9]) + lines[9][:40])
    assert cli(*words).returncode == 1 and out.read_text().startswith("".join(lines[:9]))
    results = [json.loads(line) for line in out.read_text().splitlines()]
    assert [result["id"] for result in results] == [*range(1, 22), "long", 23]
    assert [len(result["tokens"]) for result in results[:21]] == [*range(30, 10, -1), 5]
    assert "maximum context" in results[21]["error"] and json.loads(results[22]["text"]) == 7
    before = out.read_text()
    assert cli(*words, "--top-k", 2).returncode == cli("batch", prompts, "-o", prompts).returncode == 2
    assert out.read_text() == before and "line 2" in cli("batch", "-", stdin='"a"\n{"text": 1}').stderr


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
        path.write_bytes(tiny.write(tmp_path / "other.gguf", script=("New",), layers=1, width=32).read_bytes())
        assert cli("run", "x", env=env).stdout == "New\n"
    assert "cannot reach the server" in cli("run", "x", env=env).stderr


def test_batch_refuses_a_conversation_that_is_too_long_with_a_server_as_without(gguf, tmp_path):
    turns = [{"role": role, "content": "word " * 20} for role in ("user", "assistant") * 4]
    line = json.dumps({"messages": [*turns, {"role": "user", "content": "Hi"}]})
    path = gguf(script=SCRIPT)
    with serving(tmp_path, "-m", path, "--ctx", 128) as server:
        for where in (["--server", server.url], ["-m", path, "--ctx", 128]):
            done = cli("batch", *where, "-", stdin=line)
            assert done.returncode == 1 and "maximum context length" in json.loads(done.stdout)["error"]


def test_batch_refuses_only_the_line_whose_messages_are_no_list(gguf):
    done = cli("batch", "-m", gguf(script=SCRIPT), "-", stdin='{"prompt": "a", "messages": null}\n"b"')
    refused, answered = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1 and "messages must be a list" in refused["error"] and answered["text"] == "It rains."
