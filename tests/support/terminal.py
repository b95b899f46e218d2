"""A chat in a real pseudo-terminal."""

import json
import os
import signal

import pexpect
import pytest
from conftest import COMMAND
from systems import WINDOWS


def hear_signals():
    """A shell starts background jobs, and so perhaps these tests, with SIGINT ignored; and nohup, with SIGHUP."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Terminal:
    def __init__(self, home, *arguments, pick=None):
        if WINDOWS:
            pytest.skip("pexpect has no terminal on Windows; scripts/test-wine drives its console")
        self.home = home
        env = {**os.environ, "TERM": "xterm", "EDGE_SMCSD_HOME": str(home)}
        local = () if "--server" in arguments else ("--threads", "1", "--kernels", "off")
        words = [*COMMAND[1:], "chat", *local, *map(str, arguments)]
        self.child = pexpect.spawn(
            COMMAND[0], words, env=env, encoding="utf-8", timeout=60, dimensions=(30, 120), preexec_fn=hear_signals
        )
        if pick:
            self.child.expect("Which")
            self.child.sendline(pick)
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
        messages = json.loads(max(self.home.glob("conversations/2*.json"), key=os.path.getmtime).read_text())[
            "messages"
        ]
        return [message["content"] for message in messages if message["role"] == "user"]
