"""The chat, through a real pseudo-terminal."""

import io
import json
import os
import signal

import pexpect
import pytest
from conftest import COMMAND, cli
from rich.console import Console

from edge_smcsd import InputError
from edge_smcsd.cli.chat.conversation import Conversation
from edge_smcsd.cli.chat.render import markdown, settled_length

SCRIPT = ("**Hello**", " vector<int>", " [red]x", "\x1b]0;title\x07")


def hear_ctrl_c():
    """A shell starts background jobs, and so perhaps these tests, with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Terminal:
    def __init__(self, home, *arguments):
        self.home = home
        env = {**os.environ, "TERM": "xterm", "EDGE_SMCSD_HOME": str(home)}
        words = [*COMMAND[1:], "chat", "--threads", "1", "--kernels", "off", *map(str, arguments)]
        self.child = pexpect.spawn(
            COMMAND[0], words, env=env, encoding="utf-8", timeout=60, dimensions=(30, 120), preexec_fn=hear_ctrl_c
        )
        self.child.expect(">>>")

    def say(self, keys, expected="tokens/s"):
        self.child.send(keys + "\r")
        self.child.expect_exact(expected)
        shown = self.child.before
        self.child.expect(">>>")
        return shown

    def leave(self):
        self.child.sendeof()
        self.child.expect(pexpect.EOF)
        assert self.child.wait() == 0

    @property
    def asked(self):
        self.say("/mode", "mode ")  # so that the last turn has been saved
        messages = json.loads((self.home / "conversations/.latest.json").read_text())["messages"]
        return [message["content"] for message in messages if message["role"] == "user"]


def test_a_conversation_whose_settings_clash_still_opens(gguf, tmp_path):
    Conversation(settings={"power": 2.0, "error_budget": 0.0}).save(tmp_path / "conversations/.latest.json")
    terminal = Terminal(tmp_path, "-m", gguf(script=SCRIPT), "-c")
    terminal.say("first", "drop one of them")
    terminal.say("/set power default", "power 1")
    terminal.say("second")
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


def test_a_full_context_drops_old_turns_and_says_so(gguf, tmp_path):
    terminal = Terminal(tmp_path, "-m", gguf(script=("Fine",)), "--ctx", 200, "--system", "Code word")
    terminal.say("a" * 60)
    assert "no longer sees the 2 oldest" in terminal.say("b" * 60)
    terminal.say("c" * 300, "maximum context length")
    assert terminal.asked == ["a" * 60, "b" * 60]
    terminal.leave()


def test_blocks_settle_outside_code_and_keep_their_text():
    assert settled_length("One\n\n```\na\n\nb") == len("One\n\n")
    assert settled_length("1. a\n\n   more") == 0
    console = Console(file=io.StringIO(), width=60)
    console.print(markdown("<b>x</b> &#13;\nline [a](b.html)"))
    assert console.file.getvalue().split() == ["<b>x</b>", "line", "a", "(b.html)"]


def test_a_version_1_conversation_opens_whole(tmp_path):
    stored = {
        "model": "m",
        "system": "s",
        "settings": {"temperature": 0.2},
        "messages": [{"role": "user", "content": "鴞"}],
    }
    (tmp_path / "c.json").write_text(json.dumps({"version": 1, **stored}))
    assert vars(Conversation.read(tmp_path / "c.json")) == stored


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 2, "messages": []}', '{"version": 1, "messages": [7]}'])
def test_a_damaged_or_newer_conversation_is_refused_and_left_alone(tmp_path, text):
    path = tmp_path / "conversations/.latest.json"
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(InputError, match="latest"):
        Conversation.read(path)
    assert cli("chat", "--continue", env={**os.environ, "EDGE_SMCSD_HOME": str(tmp_path)}).returncode == 2
    assert path.read_text() == text
