"""Rules, votes and --check on the command line."""

import json

import pytest
from conftest import cli
from serving import until
from systems import WINDOWS, has_ended, python_command

from edge_smcsd import InputError
from edge_smcsd.cli import options
from edge_smcsd.cli.command_check import CommandCheck, command_check
from edge_smcsd.cli.conversations import store


def finding(text):
    return python_command(f"import sys; sys.exit({text.encode()!r} not in sys.stdin.buffer.read())")


def test_a_command_judges_a_candidate_by_its_status_and_is_ended_with_its_children(tmp_path):
    assert CommandCheck(finding("é"), 60)("café") is True and CommandCheck("exit 0", 60)("x" * 10**6) is True
    assert CommandCheck("echo a&& echo wrong>&2&& exit 3", 60)("").faults == ("the check ends with status 3: wrong",)
    if not WINDOWS:  # cmd has no status of its own for that
        with pytest.raises(InputError, match=r"cannot be run: .*no-such-program"):
            CommandCheck("no-such-program", 60)("")
    sleeping = python_command("import os, time; print(os.getpid(), flush=True); time.sleep(600)")
    slow = CommandCheck(f'{sleeping} > "{tmp_path / "pid"}" && exit 0', 3)
    assert slow("").faults == ("the check took over 3 s",)
    child = int((tmp_path / "pid").read_text())
    until(lambda: has_ended(child))
    for given, cause in (
        ({"check": "true", "server": "x"}, "cannot go with --server"),
        ({"check_timeout": 1}, "needs"),
    ):
        with pytest.raises(InputError, match=cause), command_check({"check": None, "check_timeout": None} | given):
            pass


def test_a_grammar_may_be_a_file_as_an_editor_saves_it(tmp_path):
    (path := tmp_path / "a.gbnf").write_text('root ::= "é"\r\n', "utf-16")
    assert options.split({"grammar": str(path), "choices": ()})[1]["grammar"].strip() == 'root ::= "é"'
    with pytest.raises(InputError, match=r"missing\.gbnf"):
        options.read_grammar("missing.gbnf")


def test_run_prints_the_best_reply_and_fails_if_it_did_not_pass(gguf):
    asking = ("run", "-m", gguf(), "--threads", 1, "--temperature", 9, "--seed", 0, "--particles", 12, "x")
    voted = cli(*asking, "--choices", "1,2", "--vote", "number", "--check", finding("2"), "--json")
    result = json.loads(voted.stdout)
    assert (voted.returncode, result["text"], result["answer"], result["passed"]) == (0, "2", 2, True)
    assert "The answer 2 has 100% of" in voted.stderr and "1" in [one["text"] for one in result["candidates"]]
    assert json.loads(store.last().read_text())["settings"] == {"temperature": 9, "seed": 0, "particles": 12}
    failed = cli(*asking, "--choices", "a, b", "--choices", "a, c", "--min-words", 3)
    assert failed.returncode == 1 and failed.stdout in ("a, b\n", "a, c\n")
    assert failed.stderr.endswith("no candidate passed; of the best, it has under 3 words\n")


def test_batch_marks_each_line_and_takes_no_command_from_a_file(gguf, tmp_path):
    lines = [{"choices": ["a", "b"], "check": f"touch {tmp_path}/ran", "votes": 3}, {"regex": "b", "ending": "."}, {}]
    (prompts := tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": "x", **one}) + "\n" for one in lines))
    flags = ("--threads", 1, "--temperature", 9, "--seed", 0, "--particles", 12, "--regex", "b{9}", "--max-tokens", 3)
    done = cli("batch", prompts, "-m", gguf(), *flags, "--check", finding("b"))
    chosen, failed, cut = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1 and "'check', which is no setting" in done.stderr and not (tmp_path / "ran").exists()
    assert (chosen["text"], chosen["passed"], "error" in chosen) == ("b", True, False)
    assert (failed["text"], failed["passed"]) == ("b", False) and "does not end with '.'" in failed["error"]
    assert "the answer is unfinished" in cut["error"]
