"""Names, the log, `ps` and `stop`, and what evaluation harnesses ask for."""

import json
import re

import ollama
import pytest
import tiny
from conftest import cli, user
from serving import serving, until

from edge_smcsd.server import journal

ENDLESS = {"prompt": "x", "logit_bias": {"a": 100}, "mode": "plain", "stream": True}


@pytest.fixture(scope="module")
def server(gguf, home, tmp_path_factory):
    lines = f"words {gguf(script=('It ', 'rains', '.'))} none\nrandom {gguf(context=32_768)} none\n"
    (home / "models.txt").write_text(lines)
    (home / "models.toml").write_text("[random]\nctx = 32768\nmax_tokens = 30000\n")
    flags = ("-m", "words", "--allow-pull", "--max-tokens", 2, "--ctx", 512)
    with serving(tmp_path_factory.mktemp("server"), *flags) as running:
        running.cli = lambda *arguments: cli(*arguments, "--server", running.url)
        yield running
    (home / "models.txt").unlink()
    (home / "models.toml").unlink()


def running(server):
    return {model["name"].removesuffix(":latest"): model for model in server.http.get("/api/ps").json()["models"]}


def logged(server, request):
    before = len(server.log.read_text())
    request()
    return until(lambda: re.search(r"^\d\d:\d\d:\d\d (.*); [\d.]+ s$", server.log.read_text()[before:], re.M))[1]


def test_names_are_made_shared_changed_and_deleted(server):
    made = server.ollama.create("owl", from_="words", system="Hoot.", parameters={"num_predict": 1}, template="x", stream=True)  # fmt: skip
    assert [line.status.split(":")[0] for line in made] == ["TEMPLATE is not used", "success"]
    usual, own = (server.ollama.chat(name, user("x")) for name in ("words", "owl"))
    assert (usual.message.content, own.message.content) == ("It rains", "It ")
    assert own.prompt_eval_count > usual.prompt_eval_count
    assert server.openai.chat.completions.create(model="owl", messages=user("x"), max_tokens=9).choices[0].message.content == "It rains."  # fmt: skip
    assert server.anthropic.messages.count_tokens(model="owl", messages=user("x")).input_tokens == own.prompt_eval_count
    bare = server.http.post("/api/chat", json={"model": "owl", "messages": user("x"), "system": "", "stream": False})
    assert bare.json()["prompt_eval_count"] == usual.prompt_eval_count
    assert running(server)["owl"]["shares_memory_with"] == "words" and server.metric("loaded_models") == 1

    server.ollama.copy("owl", "bird")
    assert server.cli("create", "owl", "--ctx", 64, "--max-tokens", 3).stdout == "Created owl.\n"
    assert server.ollama.generate("owl", "x").response == "It rains." and running(server)["owl"]["context_length"] == 64
    assert "num_predict 3" in server.ollama.show("owl").parameters and "Hoot." in server.cli("show", "owl").stdout
    assert server.cli("rm", "owl").returncode == 0 and list(running(server)) == ["words"]
    assert "bird" in server.cli("list").stdout and server.ollama.generate("bird", "x").response == "It "
    assert server.ollama.delete("bird").status == "success" and server.ollama.generate("words", "x").response


def test_no_request_names_a_file_or_deletes_one(server, gguf):
    for body, status in (
        ({"from": str(gguf())}, 404),
        ({"from": "words", "files": {"a.gguf": "sha256:00"}}, 400),
        ({"from": "words", "parameters": {"top_p": 7}}, 400),
        ({"from": "words", "parameters": {"num_ctx": [1]}}, 400),
        ({"from": "words", "model": "../x"}, 400),
        ({"from": "words", "system": "\ud800"}, 400),
        ({}, 400),
    ):
        assert server.http.post("/api/create", content=json.dumps({"model": "x", **body})).status_code == status
    for name, status in (("words", 400), ("x", 404)):
        with pytest.raises(ollama.ResponseError) as refused:
            server.ollama.delete(name)
        assert refused.value.status_code == status
    told = server.http.post(
        "/api/create", json={"model": "x", "from": "words", "parameters": {"lora": "a", "rpc": "b"}}
    )
    assert told.text.count("is not used") == 2 and server.cli("show", "x", "--json").stdout.endswith('"set_up": {}}\n')
    server.ollama.delete("x")


def test_a_model_stops_when_its_requests_have_ended(server):
    with server.http.stream("POST", "/v1/completions", json={"model": "random", **ENDLESS}):
        assert re.search(r"random +\d+ MB +CPU +32768 +1 ", server.cli("ps").stdout)
        assert "will stop" in server.cli("stop", "random").stdout
    until(lambda: "random" not in running(server))
    assert server.cli("stop", "random").stdout == "random is not loaded.\n"
    assert server.cli("stop", "words").stdout == "Stopped words.\n" and not running(server)


def test_a_long_prompt_shows_its_progress(server, caplog, monkeypatch):
    body = {"model": "random", "prompt": "ab " * 10_000, "raw": True, "return_progress": True, "cache": False}
    with server.http.stream("POST", "/api/generate", json=body) as response:
        lines = response.iter_lines()
        progress = json.loads(next(lines))["prompt_progress"]
        assert progress["processed"] < progress["total"] == running(server)["random"]["reading"][0]["total"] == 30_000
    monkeypatch.setattr(journal, "PROGRESS_SECONDS", -1)
    monkeypatch.setattr(journal.log, "propagate", True)
    with caplog.at_level("INFO", "edge_smcsd"):
        journal.Visit(route="POST /a", model="m").report(5, 20)
    assert caplog.text.endswith("POST /a m: reading, 5 of 20 (25%)\n")
    until(lambda: not server.metric("requests_in_flight"))


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(server):
    def post(**given):
        return logged(server, lambda: server.http.post("/v1/completions", json={"prompt": "secret", **given}))

    assert re.fullmatch(r"POST /v1/completions 200 words: 6 tokens read, 0 cached, 2 written at \S+ tokens/s", post())
    assert "1 tokens read, 5 cached" in post(stream=True)
    assert post(top_p=2).endswith("400 words: top_p must be a number from 0 to 1, not 2")
    assert "404: model 'owl' not found" in post(model="owl") and "maximum context length" in post(prompt="secret" * 99)
    for field, value in {
        "top_k": "secret",
        "regex": "(secret",
        "pattern": "(?P<secret>a)(?P=secret2)",
        "grammar": "root ::= secret",
        "json_schema": {"type": "secret"},
        "guided_json": {"$ref": "#/secret"},
        "vote": "secret",
        "logit_bias": {"secret": 999},
    }.items():
        assert " 400" in post(**{field: value}), field
    assert logged(server, lambda: server.http.get("/a%0Ab%1B")).startswith("GET /a%0Ab%1B 404")
    assert "secret" not in server.log.read_text() and "\x1b" not in server.log.read_text()


def test_a_harness_can_tokenize_and_score_a_text(server):
    def post(route, **body):
        return server.http.post(route, json={"model": "random", **body}).json()

    tokens = post("/tokenize", content="aé<|im_end|>")["tokens"]
    assert len(tokens) == 4 and tokens[-1] == tiny.END_OF_TURN
    assert post("/detokenize", tokens=tokens)["content"] == "aé<|im_end|>"
    assert [one["piece"] for one in post("/tokenize", prompt="aé", with_pieces=True)["tokens"]] == ["a", [195], [169]]
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"

    asked = {"model": "random", "echo": True, "logprobs": 1, "temperature": 0, "logit_bias": {"z": 100}}
    written = server.openai.completions.create(prompt="aé", max_tokens=2, **asked).choices[0]
    assert (written.text, written.logprobs.text_offset) == ("aézz", [0, 1, 1, 2, 3])
    ended = post("/v1/completions", **asked | {"prompt": "a", "max_tokens": 1, "logit_bias": {"0": 100}})["choices"][0]
    assert (ended["text"], ended["logprobs"]["tokens"]) == ("a", ["a", "<|endoftext|>"])
    ids = post("/tokenize", content=written.text)["tokens"]
    read = server.openai.completions.create(prompt=[ids, ids[:1]], max_tokens=0, **asked)
    assert [choice.text for choice in read.choices] == ["aézz", "a"] and read.usage.total_tokens == 6
    first, *scores = read.choices[0].logprobs.token_logprobs
    assert first is None and scores == pytest.approx(written.logprobs.token_logprobs[1:], abs=0.02)
    parts = [part.choices[0].logprobs for part in server.openai.completions.create(prompt="aé", max_tokens=2, stream=True, **asked)]  # fmt: skip
    assert [offset for part in parts if part for offset in part.text_offset] == written.logprobs.text_offset
