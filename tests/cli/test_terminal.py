"""The chat, through a real pseudo-terminal."""

import json
import os
import signal

import pexpect
import pytest
from conftest import cli
from serving import serving
from terminal import Terminal

from edge_smcsd import InputError
from edge_smcsd.cli.chat.markdown import Styler
from edge_smcsd.cli.conversations.saved import SavedConversation

SCRIPT = ("**Hello**", " vector<int>", " [red]x", "\x1b]0;title\x07")


FIRST_TEXT = r"\x1b\[2K[^\x1b\s]"  # a redrawn line that is not empty


def test_a_conversation_whose_settings_clash_still_opens(gguf, tmp_path):
    SavedConversation(settings={"power": 2.0, "error_budget": 0.0}).save(tmp_path / "conversations/.latest.json")
    terminal = Terminal(tmp_path, "-m", gguf(script=SCRIPT), "-c")
    terminal.say("first", "drop one of them")
    terminal.say("/set power default", "power 1")
    terminal.say("second")
    terminal.leave()


def test_a_chat_shows_its_candidates_at_work_and_ctrl_c_ends_a_check(gguf, tmp_path):
    check = f"test -e {tmp_path}/go || sleep 600"
    terminal = Terminal(tmp_path, "-m", gguf(script=SCRIPT), "--check", check, "--max-words", "9")
    terminal.child.send("first\r")
    terminal.child.expect_exact("running, 0 ended")
    terminal.child.sendintr()
    terminal.child.expect_exact("stopped")
    terminal.child.expect(">>>")
    (tmp_path / "go").touch()
    terminal.say("/set contains snow", "contains snow")
    assert "no candidate passed" in terminal.say("second", "lacks 'snow'")
    terminal.leave()


def test_a_whole_chat(gguf, tmp_path):
    terminal = Terminal(tmp_path, "-m", gguf(script=SCRIPT))
    shown = terminal.say("first")
    assert "\x1b[1mHello" in shown and "vector<int> [red]x" in shown and "\x1b]0" not in shown
    terminal.say("\x1b[A")
    terminal.say("\x1b[200~pasted\n/lines\x1b[201~")
    terminal.say('"""block\rend"""')
    terminal.say("/hlep", "did you mean /help")
    terminal.say("/help", "/retry")
    terminal.say("/set temperature hot", "not a valid float")
    terminal.say("/set top_p 7", "top_p must be")
    terminal.say("/mode exact", "mode exact")
    terminal.say("/system Be brief.", "System prompt: Be brief.")
    terminal.say("/retry", "tokens/s, exact")
    terminal.child.send("/sta")
    terminal.child.expect_exact("/stats")
    terminal.say("\t", "cached_tokens")
    assert terminal.asked == ["first", "first", "pasted\n/lines", "block\nend"]
    terminal.say("/save work", "Saved to")
    terminal.say("/clear", "Cleared")
    terminal.say("fresh")
    assert terminal.asked == ["fresh"]
    terminal.say("/load work", "after 8 messages")
    terminal.say("more")
    terminal.leave()

    resumed = Terminal(tmp_path, "--continue")
    resumed.say("again", "tokens/s, exact")
    assert resumed.asked[-3:] == ["block\nend", "more", "again"]
    resumed.child.send("/bye\r")
    resumed.child.expect(pexpect.EOF)


def test_ctrl_c_stops_the_reply_and_particles_are_drawn(gguf, tmp_path):
    model = gguf(context=8192)
    terminal = Terminal(tmp_path, "-m", model, "--draft", model, "--show-particles", "--top-k", 3)
    terminal.child.send("go on\r")
    terminal.child.expect(r"ESS \d\.\d of 4")
    terminal.child.sendintr()
    terminal.child.expect("stopped.*>>>")
    assert terminal.asked == ["go on"]
    terminal.child.sendintr()
    terminal.child.expect("Ctrl-D.*>>>")
    terminal.leave()


@pytest.mark.parametrize("closes", [False, True])
def test_a_chat_that_is_ended_in_mid_reply_keeps_the_reply(gguf, tmp_path, closes):
    child = Terminal(tmp_path, "-m", gguf(context=8192), "--mode", "plain", "--top-k", 2).child
    child.send("Go on\r")
    child.expect(FIRST_TEXT)
    if closes:
        child.ptyproc.fileobj.close()
    else:
        child.kill(signal.SIGTERM)
        child.expect(pexpect.EOF)
        assert child.getecho() and "Traceback" not in child.before
    child.wait()
    (saved,) = tmp_path.glob("conversations/*.json")
    assert child.signalstatus == (signal.SIGHUP if closes else signal.SIGTERM)
    assert json.loads(saved.read_text())["messages"][1]["content"]


def test_a_full_context_drops_old_turns_and_says_so(gguf, tmp_path):
    terminal = Terminal(tmp_path, "-m", gguf(script=("Fine",)), "--ctx", 200, "--system", "Code word")
    terminal.say("a" * 60)
    assert "no longer sees the 2 oldest" in terminal.say("b" * 60)
    terminal.say("c" * 300, "maximum context length")
    assert terminal.asked == ["a" * 60, "b" * 60]
    terminal.leave()


@pytest.mark.parametrize(
    "text",
    [
        r"2*3*4 and __init__.py and C:\temp\*.txt", "def f(*a, **b):\n    return a **b** c\n\n\tx = 2**3**4", "f(**a, **b) &amp; <b>x</b>",
        "5. five\n5. again\n---\n| a | b |\n|---|\n[a](b) ![c](d) ~~e~~ `**f**`", "````md\n```py\n**x** = 1\n```\n**y**\n````", "ls src/**/*.py **/a/**",
    ],
)  # fmt: skip
def test_markdown_keeps_every_character(text):
    styler, shown = Styler(True), []
    for line in text.split("\n"):
        shown.append(styler.styled(line).plain)
        styler.move_past(line)
    assert "\n".join(shown) == text
    assert styler.styled("- **So:** it is **done**.").plain == "- So: it is done."


def test_editing_and_ollamas_spellings(gguf, tmp_path, monkeypatch):
    (tmp_path / "my notes.txt").write_text("Milk\r\n")
    (editor := tmp_path / "editor").write_text('#!/bin/sh\nsleep 0.1; echo edited >"$1"')
    editor.chmod(0o700)
    monkeypatch.setenv("VISUAL", str(editor))
    terminal = Terminal(tmp_path, "-m", gguf(script=SCRIPT), "--draft", "none")
    terminal.say("/tmp is full, why?")
    terminal.say("two\x1b\rlines")
    terminal.say("wrong")
    terminal.say("/undo", "Took back")
    terminal.say(f"/file '{tmp_path}/my notes.txt'", "next message")
    terminal.say("Sum up")
    terminal.say("typo")
    terminal.say("/edit")
    assert terminal.asked == ["/tmp is full, why?", "two\nlines", "File my notes.txt:\nMilk\n\nSum up", "edited"]
    terminal.child.send("\x07")
    terminal.child.expect("edited")
    terminal.say("")
    terminal.say("/markdown off", "is off")
    assert "**Hello**" in terminal.say("/retry")
    terminal.say("/history", "Sum up")
    terminal.say("/set parameter num_predict 1", "max_tokens 1")
    terminal.say("/set parameter num_ctx 900", "ctx 900")
    terminal.say("/model nope", "no model called")
    terminal.say("/show", "ctx 900")
    terminal.say(f"/model {gguf(script=('Other', ' words'))}", "Model: tiny")
    assert "Other" in terminal.say("hi", "cut at the length limit")
    terminal.leave()


def test_ollamas_switches_for_wrapping_and_typed_lines(gguf, tmp_path):
    words = [f"{letter * 15} " for letter in "abcdefghij"]
    terminal = Terminal(tmp_path, "-m", gguf(script=words), "--draft", "none")
    assert "".join(words).strip() not in terminal.say("wrapped")
    terminal.say("/set nowordwrap", "Set nowordwrap")
    terminal.say("/set nohistory", "conversation is still kept")
    assert "".join(words).strip() in terminal.say("secret")
    terminal.say("/set history", "Set history")
    terminal.say("open")
    terminal.leave()
    lines = (tmp_path / "history").read_text()
    assert "wrapped" in lines and "secret" not in lines and "open" in lines


def test_conversations_are_kept_apart_and_picked(gguf, tmp_path):
    first = Terminal(tmp_path, "-m", gguf(script=SCRIPT), "--draft", gguf(script=SCRIPT, width=32))
    first.say("shared")
    second = Terminal(tmp_path, "-c")
    second.say("/show info", gguf(script=SCRIPT, width=32).name)
    first.say("one")
    second.say("two")
    first.say("/save work", "Saved")
    second.child.send("/save work\r")
    second.child.expect_exact("[y/N]")
    second.say("", "Not saved")
    second.say("/clear", "Cleared")
    first.leave(), second.leave()
    kept = {
        path.stem[:2] + "".join(m["content"] for m in SavedConversation.read(path).messages[::2])
        for path in tmp_path.glob("conversations/*.json")
    }
    assert kept == {"20sharedone", "20sharedtwo", "wosharedone", "20"}
    env = {**os.environ, "EDGE_SMCSD_HOME": str(tmp_path)}
    assert json.loads(cli("history", "export", env=env).stdout)["messages"] == []
    picked = Terminal(tmp_path, "--resume", pick="2")
    picked.say("three")
    assert picked.asked == ["shared", "two", "three"]
    picked.leave()


def test_typing_during_a_reply_is_not_echoed_and_no_save_keeps_nothing(gguf, tmp_path):
    endless = ("-m", gguf(context=8192), "--top-k", 3)  # the end tokens are never among the likeliest
    terminal = Terminal(tmp_path, *endless, "--particles", 32, "--show-particles", "--no-save")
    terminal.child.send("go on\r")
    terminal.child.expect("ESS")
    terminal.child.send("typed ahead\r")
    terminal.child.expect("ESS(.*ESS){2}")
    drawn = terminal.child.before + terminal.child.after
    terminal.child.sendintr()
    terminal.child.expect("stopped.*>>>")
    assert "typed ahead" not in drawn + terminal.child.before and "^C" not in terminal.child.before
    terminal.leave()
    assert not [path for name in ("conversations", "history", "prompts") for path in tmp_path.glob(name)]


def test_a_chat_through_a_server(gguf, tmp_path):
    with serving(tmp_path, "-m", gguf(context=8192), "--draft", "none", "--top-k", 2) as server:
        terminal = Terminal(tmp_path, "--server", server.url, "--mode", "plain")
        terminal.child.send("go on\r")
        terminal.child.expect(FIRST_TEXT)
        terminal.child.sendintr()
        terminal.child.expect("stopped.*>>>")
        terminal.say("/set parameter num_predict 3", "max_tokens 3")
        terminal.say("more", "3 tokens")
        terminal.say("/stats", "cached_tokens")
        assert terminal.asked == ["go on", "more"] and server.metric('replies_total{reason="cancelled"}') == 1
        terminal.leave()


def test_a_version_1_conversation_opens_whole(tmp_path):
    stored = {
        "model": "m",
        "system": "s",
        "settings": {"temperature": 0.2},
        "messages": [{"role": "user", "content": "鴞"}],
    }
    (tmp_path / "c.json").write_text(json.dumps({"version": 1, **stored}))
    assert vars(SavedConversation.read(tmp_path / "c.json")) == stored | {"loading": {}}


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 3, "messages": []}', '{"version": 1, "messages": [7]}'])
def test_a_damaged_or_newer_conversation_is_refused_and_left_alone(tmp_path, text):
    path = tmp_path / "conversations/.latest.json"
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(InputError, match="latest"):
        SavedConversation.read(path)
    assert cli("chat", "--continue", env={**os.environ, "EDGE_SMCSD_HOME": str(tmp_path)}).returncode == 2
    assert path.read_text() == text
