"""`bench --peer`, against a stand-in that speaks as llama-server does and notes what it is given."""

import json

import pytest
from conftest import cli
from serving import until
from systems import has_ended, python_program

# As a user's script may be, which starts the server and waits for it.
WRAPPER = """
import os, subprocess, sys
sys.exit(subprocess.call([sys.executable, os.path.splitext(sys.argv[0])[0] + ".txt", *sys.argv[1:]]))
"""
STAND_IN = """
import http.server, json, os, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if FAULT == "start":
    sys.exit("unknown argument: --cache-ram")

class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, events):
        self.send_response(status)
        self.end_headers()
        self.wfile.write("".join(f"data: {event}\\n\\n" for event in events).encode())

    def do_GET(self):
        self.answer(200, [])

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(os.path.splitext(sys.argv[0])[0] + ".log", "a") as log:
            print(json.dumps({"pid": os.getpid(), "flags": flags, "request": request}), file=log)
        milliseconds = 500 if flags.get("--spec-draft-n-max") == "5" else 1000
        timings = {} if FAULT == "timings" else {"timings": {"predicted_n": 11, "predicted_ms": milliseconds}}
        events = [{"choices": [{"delta": {"content": "Hi"}}]}, {"choices": [], **timings}]
        self.answer(500 if FAULT == "status" else 200, [*map(json.dumps, events), "[DONE]"])

http.server.HTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
"""


@pytest.fixture
def race(gguf, tmp_path):
    def run(*options, fault=None):
        (tmp_path / "server.txt").write_text(f"FAULT = {fault!r}\n{STAND_IN}")
        program = python_program(tmp_path / "server", WRAPPER)
        models = ["-m", gguf(), "--draft", gguf(seed=1), "--threads", 1, "--modes", "plain", "--max-tokens", 8]
        return cli("bench", *models, "--limit", 2, "--json", "--peer", program, *options)

    return run


def test_the_peer_runs_at_its_best_draft_setting_under_our_files_and_sampler(race, gguf, tmp_path):
    report = json.loads(race("--top-k", 7).stdout)
    assert report["peer_draft"].startswith("--spec-draft-n-max 5 ")
    ours, alone, drafting = report["modes"].values()
    assert (alone["tokens_per_second"], drafting["tokens_per_second"]) == (10, 20)
    assert ours["against_peer"] == pytest.approx(ours["tokens_per_second"] / 20)
    seen = [json.loads(line) for line in (tmp_path / "server.log").read_text().splitlines()]
    assert {(one["flags"]["-m"], one["flags"]["-t"]) for one in seen} == {(str(gguf()), "1")}
    assert {one["flags"].get("-md") for one in seen} == {None, str(gguf(seed=1))}
    sampler = {"top_k": 7, "temperature": 0.7, "min_p": 0, "max_tokens": 8, "cache_prompt": False}
    assert all(one["request"].items() >= sampler.items() for one in seen)
    until(lambda: all(has_ended(one["pid"]) for one in seen))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("start", "did not start: unknown argument"), ("status", "the peer failed"), ("timings", "sent no timings")],
)
def test_a_failing_peer_gets_one_line(race, fault, cause):
    done = race("--peer-draft", "none", fault=fault)
    assert (done.returncode, done.stdout) == (1, "") and cause in done.stderr.splitlines()[-1]
