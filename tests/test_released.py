"""The surface of the releases, 84360ed and 075be5d, and the files in released/, which they wrote. This only ever grows."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from conftest import cli, user
from serving import serving
from terminal import Terminal

import edge_smcsd
from edge_smcsd import LLM, ContextError, EdgeError, InputError, ModelError, Reply
from edge_smcsd.cli.main import commands

STORED = Path(__file__).with_name("released")
SCRIPT, TEXT = ("Snow ", "is cold."), "Snow is cold."
LOADING = "-m --model --draft --ctx --threads --gpu-layers --kv-type --kernels --parallel --rpc --chat-template --system --verbose"
REPLYING = f"""{LOADING} --mode --error-budget --particles --draft-tokens --guard --lag --power --temperature --top-k --top-p --min-p
--repeat-penalty --repeat-last-n --presence-penalty --frequency-penalty --seed --max-tokens --stop --no-cache --think --no-think"""
FLAGS = {
    "chat": f"-c --continue --show-particles {REPLYING}",
    "run": f"--json --schema --raw {REPLYING}",
    "serve": f"--host --port --api-key --alias --idle-unload --queue --allow-origin --allow-host {REPLYING}",
    "tune": f"--drafts --json {LOADING}",
    "bench": f"--data --limit --modes --cached --schema --clients --peer --peer-draft --plot --json {REPLYING}",
    "eval": f"--data --limit --modes --json {REPLYING}",
    **dict.fromkeys(("pull", "list", "rm", "doctor"), ""),
}
STATS = """mode prompt_tokens cached_tokens completion_tokens rounds plain_rounds target_rows draft_steps resamples particles
ess kl_per_token draft_outrun prefill_seconds decode_seconds target_seconds draft_seconds tokens_per_second"""
OWN = {"mode": "smc", "error_budget": 0.01, "particles": 2, "draft_tokens": 3, "guard": 2, "lag": 1, "power": 1, "cache": False}  # fmt: skip
SAMPLING = {
    "temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repeat_penalty": 1.1, "repeat_last_n": 8,
    "presence_penalty": 0.1, "frequency_penalty": 0.1, "seed": 1, "stop": ["END"],
}  # fmt: skip
SETTINGS = {**OWN, **SAMPLING, "max_tokens": 9, "logit_bias": {8: -1}, "logprobs": 2}
TOOLS = [{"type": "function", "function": {"name": "time", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    home = tmp_path_factory.mktemp("released")
    for folder in ("My Models", "conversations"):
        (home / folder).mkdir()
    for name, place in (("models.txt", ""), ("history", ""), ("snow.json", "conversations")):
        shutil.copy(STORED / name, home / place)
    tiny.write(home / "My Models/target.gguf", script=SCRIPT)
    tiny.write(home / "draft.gguf", script=SCRIPT, width=32)
    # A new home would compile the kernels again.
    return {**os.environ, "EDGE_SMCSD_HOME": str(home), "EDGE_SMCSD_ISA": "none"}


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    offered = {flag for option in commands.commands[name].params for flag in option.opts + option.secondary_opts}
    assert offered >= set(FLAGS[name].split())


def test_python(gguf):
    assert issubclass(ContextError, InputError) and all(issubclass(e, EdgeError) for e in (InputError, ModelError))
    options = {"ctx": 256, "threads": 1, "gpu_layers": 0, "kv_type": "q8_0", "kernels": "off", "parallel": 2, "rpc": None}  # fmt: skip
    options |= {"chat_template": "chatml", "system": "Be brief.", "download": False, "verbose": False}
    with edge_smcsd.load(model=gguf(script=SCRIPT), draft=str(gguf(script=SCRIPT)), **options, **SETTINGS) as llm:
        asked = {"system": "", "tools": TOOLS, "tool_choice": "none", "schema": None, "think": False}
        reply = llm.chat(messages=user("Hi"), chat_template_kwargs={"a": 1}, **asked, **SETTINGS)
        assert isinstance(llm, LLM) and isinstance(reply, Reply)
        assert ("".join(reply), reply.text, reply.reasoning, reply.tool_calls) == (TEXT, TEXT, "", [])
        assert (len(reply.tokens), reply.finish_reason, reply.cancel()) == (2, "stop", None)
        assert [(entry.piece.decode(), len(entry.top)) for entry in reply.logprobs] == [(text, 2) for text in SCRIPT]
        assert dataclasses.asdict(reply.stats).keys() >= set(STATS.split())
        assert llm.complete(prompt="x", suffix="y", schema=None, **dict.fromkeys(SETTINGS)).text == TEXT
        assert llm.complete("x", schema={"const": 1}).text == "1"
        numbers = {"max_tokens": np.int64(1), "top_p": np.float32(0.5), "logit_bias": {np.int32(8): np.float32(1)}}
        assert llm.complete("x", stop="END", **numbers).finish_reason == "length"
        assert llm.complete("x", stop=("cold",), guard=float("inf")).text == "Snow is "


def test_json_output(env):
    flags = [
        word
        for name, value in (OWN | SAMPLING).items()
        if name not in ("cache", "stop")
        for word in ("--" + name.replace("_", "-"), value)
    ]
    answer = json.loads(cli("run", "-m", "work", "--json", "--no-cache", *flags, "Hi", env=env).stdout)
    assert (answer["text"], answer["reasoning"], len(answer["tokens"]), answer["finish_reason"]) == (TEXT, "", 2, "stop")  # fmt: skip
    assert answer["stats"].keys() >= set(STATS.split()) and answer["stats"]["draft_steps"]
    tuned = json.loads(cli("tune", "-m", "alone", "--threads", 1, "--json", env=env).stdout)
    assert tuned.keys() >= {"target", "draft", "steady", "kernels", "plans", "drafts"}
    assert tuned["target"].keys() >= {"rows", "seconds", "attention", "prompt_row", "fetch"}
    assert tuned["plans"][0].keys() >= {"text", "context", "particles", "depth", "tokens", "gain"}


def test_stored_files_open_whole(env, monkeypatch):
    monkeypatch.setenv("EDGE_SMCSD_ISA", "none")
    home = Path(env["EDGE_SMCSD_HOME"])
    terminal = Terminal(home, "-m", "work")
    terminal.say("\x1b[A\x1b[A")
    assert terminal.asked == ["Is 雪 cold?"]
    terminal.say("/load snow", TEXT)
    terminal.say("/save again", "Saved")
    terminal.leave()
    stored, again = (json.loads(path.read_text()) for path in (STORED / "snow.json", home / "conversations/again.json"))
    assert again.items() >= stored.items()
    shutil.copy(STORED / "snow.json", home / "conversations/.latest.json")
    assert cli("chat", "-c", stdin="Again?", env=env).stdout == TEXT + "\n"


def test_a_batch_resumes_from_its_stored_results(env, tmp_path):
    stored = (STORED / "results.jsonl").read_text("utf-8")
    (tmp_path / "results.jsonl").write_text(stored, "utf-8")
    prompts = (STORED / "prompts.jsonl").read_text("utf-8") + '"One more"\n'
    done = cli("batch", "-m", "work", "--max-tokens", 9, "-", "-o", tmp_path / "results.jsonl", stdin=prompts, env=env)
    assert done.returncode == 0, done.stderr
    added = (tmp_path / "results.jsonl").read_text("utf-8").removeprefix(stored)
    assert json.loads(added).items() >= {"id": 3, "text": TEXT}.items()


def test_routes(env, tmp_path):
    with serving(tmp_path, "-m", "work", env=env) as server:
        chat, prompt = {"messages": user("Hi"), "tools": TOOLS, "tool_choice": "none"}, {"prompt": "x"}
        openai = {**OWN, **SAMPLING, "max_tokens": 9, "logit_bias": {"8": -1}, "seed": "1", "top_k": 5.0}
        for path, body in {
            "/v1/chat/completions": chat | openai | {"reasoning_effort": "none"},
            "/v1/completions": prompt | openai,
            "/api/chat": chat | OWN | {"think": False, "options": SAMPLING | {"num_predict": 9, "num_ctx": 99}},
            "/api/generate": prompt | {"options": OWN | SAMPLING, "keep_alive": "5m"},
        }.items():
            answer = server.http.post(path, json={"model": "work", "stream": False, **body}).raise_for_status()
            assert TEXT in answer.text and answer.json()["stats"].keys() >= set(STATS.split())
            assert answer.json()["stats"]["particles"] == 2
        for path in ("/v1/models", "/v1/models/work", "/api/tags", "/api/ps"):
            assert '"work' in server.http.get(path).raise_for_status().text
        assert "tools" in server.http.post("/api/show", json={"model": "alone"}).json()["capabilities"]
        assert all(server.http.get(path).is_success for path in ("/", "/health", "/api/version"))
        assert server.metric("completion_tokens_total") == 8
        refused = [server.http.post(path, json={}).json()["error"] for path in ("/v1/embeddings", "/api/embed", "/api/pull", "/x")]  # fmt: skip
        assert list(map(type, refused)) == [dict, str, str, dict]
