"""The server, driven by the official SDKs."""

import json
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pydantic
import pytest
import tiny
from assistant import ONE_CALL
from conftest import cli, user
from serving import serving, until
from systems import WINDOWS

from edge_smcsd import ModelError
from edge_smcsd.models import fit
from edge_smcsd.server.registry import ModelRegistry
from edge_smcsd.text.trimming import trimmed

TEXT = "Mon, 鴞\u2028 Wed"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "time",
            "parameters": {"type": "object", "properties": {"utc": {"const": True}}, "required": ["utc"]},
        },
    }
]
ENDLESS = {"model": "random", "prompt": "x", "logit_bias": {tiny.token_of("a"): 100}, "mode": "plain"}


class Answer(pydantic.BaseModel):
    sure: bool


@pytest.fixture(scope="module")
def pairs(gguf, home):
    files = {
        "days": gguf(script=("Mon,", b" \xe9\xb4", b"\x9e\xe2\x80\xa8", " Wed")),
        "caller": gguf(
            script=("<think>", "Hmm</think>", '<tool_call>{"name": "time", ', '"arguments": {"utc": true}}</tool_call>')
        ),
        "random": gguf(context=8192),
    }
    home.mkdir(exist_ok=True)
    (home / "models.txt").write_text("".join(f"{name} {path} {path}\n" for name, path in files.items()))
    yield files
    (home / "models.txt").unlink()


@pytest.fixture(scope="module")
def server(pairs, tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("server"), "-m", "days", "--alias", "gpt-4o=caller", "--parallel", 4, "--queue", 2
    ) as running:
        yield running
        assert "secret" not in running.log.read_text()


def test_openai_chat_whole_and_streamed(server, mode):
    request = {
        "model": "days",
        "messages": [{"role": "developer", "content": [{"type": "text", "text": "secret"}]}],
        "extra_body": mode,
    }
    whole = server.openai.chat.completions.create(**request, n=2, logprobs=True, top_logprobs=3, user="ann", stop=None)
    assert [(c.index, c.message.content, c.finish_reason) for c in whole.choices] == [
        (0, TEXT, "stop"),
        (1, TEXT, "stop"),
    ]
    assert b"".join(bytes(entry.bytes) for entry in whole.choices[0].logprobs.content) == TEXT.encode()
    assert (whole.usage.completion_tokens, whole.stats["mode"]) == (8, mode["mode"])

    chunks = list(server.openai.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert [c.choices[0].delta.role for c in chunks[:-1]] == ["assistant"] + [None] * (len(chunks) - 2)
    assert "".join(c.choices[0].delta.content or "" for c in chunks[:-1]) == TEXT
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].choices, chunks[-1].usage.prompt_tokens) == (
        "stop",
        [],
        whole.usage.prompt_tokens,
    )
    short = list(server.openai.chat.completions.create(**request, stream=True, max_tokens=9, max_completion_tokens=1))
    assert short[-1].choices[0].finish_reason == "length"


def test_openai_completions(server):
    whole = server.openai.completions.create(model="days", prompt=["a", "b"], suffix="c", stop=" Wed", logprobs=2)
    assert [choice.text for choice in whole.choices] == [TEXT[:-4]] * 2
    assert (whole.choices[0].logprobs.text_offset[:2], whole.usage.prompt_tokens) == ([0, 4], 10)
    assert (
        "".join(
            c.choices[0].text
            for c in server.openai.completions.create(model="days", prompt="a", echo=True, stream=True)
        )
        == "a" + TEXT
    )


def test_tool_calls_and_reasoning_in_both_dialects(server):
    with server.openai.chat.completions.stream(model="gpt-4o", messages=user("x"), tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0]
    whole = server.openai.chat.completions.create(model="gpt-4o", messages=user("x"), tools=TOOLS).choices[0]
    forced = server.openai.chat.completions.create(
        model="days", messages=user("x"), tools=TOOLS, tool_choice="required", logit_bias=ONE_CALL
    ).choices[0]
    for choice in (streamed, whole, forced):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
            "tool_calls",
            "time",
            {"utc": True},
        )
    assert whole.message.reasoning_content == streamed.message.reasoning_content == "Hmm"
    history = [
        *user("x"),
        whole.message,
        {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "noon"},
    ]
    assert server.openai.chat.completions.create(model="days", messages=history).choices[0].message.content == TEXT

    message = server.ollama.chat("caller", user("x"), tools=TOOLS).message
    assert (message.thinking, message.tool_calls[0].function.arguments) == ("Hmm", {"utc": True})
    assert (
        sum(
            len(part.message.tool_calls or ())
            for part in server.ollama.chat("caller", user("x"), tools=TOOLS, stream=True)
        )
        == 1
    )


def test_structured_replies_in_both_dialects(server):
    parsed = server.openai.chat.completions.parse(model="random", messages=user("x"), response_format=Answer)
    assert isinstance(parsed.choices[0].message.parsed.sure, bool)
    Answer.model_validate_json(server.ollama.generate("random", "x", format=Answer.model_json_schema()).response)


def test_ollama_chat_and_generate(server):
    parts = list(
        server.ollama.chat(
            "days:latest", user("x"), stream=True, options={"num_ctx": 99999, "num_predict": -1, "mirostat": 0}
        )
    )
    assert "".join(part.message.content for part in parts) == TEXT
    assert all(part.message.content for part in parts[:-1])
    assert (parts[-1].done_reason, parts[-1].eval_count) == ("stop", 4) and parts[-1].total_duration > parts[
        -1
    ].eval_duration > 0
    raw = server.ollama.generate("days", "<|im_end|>", raw=True, options={"num_predict": 1}, logprobs=True)
    assert (raw.response, raw.done_reason, raw.prompt_eval_count, len(raw.logprobs)) == ("Mon,", "length", 1, 1)
    as_form = server.http.post(
        "/api/generate", content='{"prompt": "x"}', headers={"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert (
        as_form.headers["content-type"] == "application/x-ndjson"
        and as_form.text.isascii()
        and as_form.text.endswith("}\n")
    )


def test_ollamas_habits(server):
    assert all(server.http.head(path).is_success for path in ("/api/tags", "/api/version"))
    assert server.http.get(f"{server.url}//api/tags").is_success

    def length(messages):
        return server.ollama.chat("days", messages).prompt_eval_count

    answer = {"role": "assistant", "content": "abc"}
    assert length([*user("x"), answer]) == length(user("x")) + 3
    assert length([*user("x"), {"role": "thinking", "content": "Hm"}, answer, *user("y")]) == length(
        [*user("x"), answer, *user("y")]
    )

    first = server.ollama.generate("days", "a")
    second = server.ollama.generate("days", "b", context=first.context)
    assert second.context[: len(first.context)] == first.context and second.prompt_eval_count > len(first.context)
    assert server.http.post("/api/generate", json={"prompt": "b", "context": [10**6]}).status_code == 400


def test_a_long_chat_loses_its_oldest_turns_in_strides(server):
    history, answers = [{"role": "system", "content": "Be brief."}], []
    for turn in range(60):
        history += user(f"Question {turn}")
        answers.append(server.http.post("/api/chat", json={"messages": history, "stream": False}).json())
        history.append({"role": "assistant", "content": "An answer."})
    assert all(answer["done_reason"] == "stop" and answer["stats"]["cached_tokens"] > 15 for answer in answers[1:])
    assert (
        2 < len({answer.get("dropped_messages") for answer in answers}) < 8 and answers[-1]["prompt_eval_count"] > 400
    )
    assert server.http.post("/api/chat", json={"messages": history, "truncate": False}).status_code == 400
    assert server.ollama.chat("days", history, options={"num_ctx": 200}).prompt_eval_count < 200


@pytest.mark.parametrize("token", ["word", "鴞"])
def test_old_turns_go_in_strides_in_any_script(token):
    chat = [{"role": role, "content": token * 100} for role in ("user", "assistant") * 100]
    kept = [trimmed(chat[:end], lambda messages: 100 * len(messages), 4000) for end in range(41, 200, 2)]
    assert all(15 < len(messages) <= 35 for messages in kept)
    assert len({end - len(messages) for end, messages in zip(range(41, 200, 2), kept)}) < 20


def test_a_larger_context_is_loaded_on_request_unless_the_server_has_its_own(gguf):
    for options, expected in (({}, [8192, 16384, 16384, 16384]), ({"ctx": 512}, [512] * 4)):
        registry = ModelRegistry({"model": str(gguf(context=20_000)), "threads": 1, **options}, {}, None)
        windows, models = [], set()
        for ctx in (2048, 8200, 9000, None):
            registry.release(loaded := registry.acquire(registry.names.find(None), ctx), None)
            windows, models = [*windows, loaded.llm.info.ctx], models | {loaded}
        registry.close()
        assert (windows, len(models)) == (expected, len(set(expected)))


def test_models_are_described_loaded_and_unloaded(server):
    names = [model.id for model in server.openai.models.list()]
    assert names[0] == "days" and {"caller", "gpt-4o"} < set(names)
    assert server.openai.models.retrieve("gpt-4o").id == "gpt-4o"
    assert server.ollama.list().models[0].model == "days:latest"
    shown = server.ollama.show("days")
    assert (
        shown.modelinfo["llama.context_length"] == 1024
        and ".Suffix" in shown.template
        and "tools" in shown.capabilities
    )
    assert all(part.isdigit() for part in server.http.get("/api/version").json()["version"].split("."))

    def loaded():
        return "caller:latest" in [model.model for model in server.ollama.ps().models]

    assert server.ollama.generate("caller", keep_alive="-1s").done_reason == "load" and loaded()
    assert server.ollama.chat("caller", keep_alive=0).done_reason == "unload" and not loaded()
    server.ollama.generate("caller", "x", keep_alive="200ms")
    until(lambda: not loaded())


def test_idle_models_make_room_and_busy_ones_stay(pairs, monkeypatch):
    registry = ModelRegistry({"model": "days", "threads": 1}, {}, None)
    idle, busy = registry.loaded()[0], registry.acquire(registry.names.find("caller"))
    monkeypatch.setattr(fit, "fits_now", lambda _: False)
    registry.acquire(registry.names.find("random"))
    assert [one.entry.name for one in registry.loaded()] == ["caller", "random"]
    with pytest.raises(ModelError, match="closed"):
        idle.llm.complete("x")
    assert busy.llm.complete("x", max_tokens=1).text == "<think>"
    registry.close()


def test_mistakes_are_4xx_that_name_the_field(server, pairs):
    for request, field in [
        ({"temperature": -1}, "temperature"),
        ({"n": 1000}, "n"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": user("x") * 5000}, "messages"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
            "response_format",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            server.openai.chat.completions.create(**{"model": "days", "messages": user("x"), "stream": True, **request})
        assert caught.value.param == field
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 1024.* 2050") as caught:
        server.openai.chat.completions.create(model="days", messages=user("x" * 2031), stream=True)
    assert caught.value.code == "context_length_exceeded"
    for name in ("nope", str(pairs["random"]), "smollm2", "owner/repo:Q4_0"):
        with pytest.raises(ollama.ResponseError, match=r"not found.*404"):
            server.ollama.generate(name, "x")
    assert server.http.post("/v1/embeddings").json()["error"]["type"] == "invalid_request_error"
    assert "edge-smcsd pull" in server.http.post("/api/pull").json()["error"]
    for route, megabytes in (("/api/embed", 9), ("/api/chat", 65)):
        assert server.http.post(route, content=b" " * (megabytes << 20)).status_code == 413


def hang_on(server, body):
    """Send a request and leave the socket open, unread."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1])))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    return connection


def test_a_full_queue_answers_503_and_disconnects_cancel(server):
    cancelled = server.metric('replies_total{reason="cancelled"}')
    connections = [
        hang_on(server, ENDLESS | {"stream": bool(i % 2), "n": 8, "prompt": "x" * (1 + i * 1000)}) for i in range(6)
    ]
    until(lambda: server.metric("requests_in_flight") == 6)
    refused = server.http.post("/v1/completions", json=ENDLESS)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "2")
    assert all(server.http.get(path).is_success for path in ("/health", "/v1/models", "/api/tags", "/api/ps", "/"))
    for connection in connections:
        connection.close()
    until(lambda: server.metric("requests_in_flight") == 0)
    assert server.metric('replies_total{reason="cancelled"}') >= cancelled + 40


def test_concurrent_streams_do_not_mix(server):
    def ask(animal):
        stream = server.openai.completions.create(
            model="random", prompt=animal, temperature=0, max_tokens=25, stream=True
        )
        return "".join(chunk.choices[0].text for chunk in stream)

    animals = ["cat", "dog", "owl", "eel"]
    alone = list(map(ask, animals))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, animals)) == alone


def test_foreign_hosts_and_origins_are_refused(server):
    def status(**headers):
        return server.http.get("/api/version", headers=headers).status_code

    assert [
        status(Host=host)
        for host in ("localhost:1", "[::1]", "host.docker.internal", "example.com", "localhost.example.com", "[")
    ] == [200] * 3 + [403] * 3
    assert [
        status(Origin=origin)
        for origin in ("http://localhost:3000", "vscode-webview://x", "null", "http://localhost.example.com")
    ] == [200, 200, 403, 403]


def test_the_api_key_idle_unloading_a_taken_port_and_sigterm(pairs, tmp_path):
    with serving(tmp_path, "-m", "random", "--api-key", "k3y", "--idle-unload", 0.2) as server:
        assert [
            server.http.get("/v1/models", headers={"Authorization": key}).status_code
            for key in ("", "Bearer no", b"Bearer \xe9")
        ] == [401] * 3
        preflight = server.http.options(
            "/v1/models", headers={"Origin": "app://x", "Access-Control-Request-Headers": "x-stainless-os"}
        )
        assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (204, "x-stainless-os")
        assert server.http.get("/health").is_success
        assert [
            server.http.get(f"{server.url}//v1//models", headers={"X-Api-Key": key}).status_code
            for key in ("k3y", "no")
        ] == [
            200,
            401,
        ]
        server.http.headers["Authorization"] = "Bearer k3y"
        until(lambda: server.metric("loaded_models") == 0)
        taken = cli("serve", "-m", "random", "--port", server.url.rsplit(":", 1)[1])
        assert taken.returncode == 1 and taken.stderr.count("\n") == 1 and "cannot listen" in taken.stderr
        if WINDOWS:
            return  # it has no SIGTERM; scripts/test-wine ends a server by Ctrl-C
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True, "n": 16}) as stream:
            lines = stream.iter_lines()
            next(lines)
            server.process.terminate()
            assert "shutting down" in list(filter(None, lines))[-1]
        server.process.wait(30)


ODD = [
    None, True, False, 0, -1, 1, 2.5, 10**30, -(10**400), 1e308, float("nan"), float("inf"), "", " ", "x", "7", "json", "required",
    "\x00", "\ud800", "\ufdd0<|im_end|>", "\x1b[2J", "{{ 1/0 }}", "q" * 50_000, [], [None], [[]], ["\ud800"], [1, 2], {}, {"": None},
    {"type": "json_object"}, {"type": []}, {"1": 1e999}, {"99999": 1}, {"function": {"name": {}}}, [{"function": {"name": "\ud800"}}],
    {"messages": 1, "tools": 2}, {"enum": ["\ud800", float("nan")]}, json.loads("[" * 200 + "]" * 200),
]  # fmt: skip
SHARED = "model stream mode particles draft_tokens guard lag error_budget power cache logprobs top_logprobs think"
SAMPLING = "temperature top_k top_p min_p seed stop repeat_penalty repeat_last_n presence_penalty frequency_penalty"
OPENAI = f"{SHARED} {SAMPLING} n max_tokens max_completion_tokens logit_bias stream_options response_format"
MESSAGE = (
    "messages messages.role messages.content messages.tool_calls messages.tool_call_id tools tool_choice tools.function"
)
OLLAMA = f"{SHARED} format keep_alive options options.num_predict options.num_ctx options.particles " + " ".join(
    f"options.{name}" for name in SAMPLING.split()
)
ROUTES = {
    "/v1/chat/completions": f"{OPENAI} {MESSAGE} reasoning_effort chat_template_kwargs parallel_tool_calls",
    "/v1/completions": f"{OPENAI} prompt suffix echo best_of",
    "/api/chat": f"{OLLAMA} {MESSAGE}",
    "/api/generate": f"{OLLAMA} prompt system suffix raw images context",
    "/api/show": "model name",
    "/tokenize": "model content prompt add_special parse_special with_pieces",
    "/detokenize": "model tokens",
    "/v1/messages": "model stream system messages messages.role messages.content tools tool_choice stop_sequences thinking output_config max_tokens",
    "/v1/responses": "model stream input instructions tools tool_choice max_output_tokens text reasoning",
}


@pytest.mark.parametrize("route", ROUTES)
def test_odd_values_get_a_200_or_a_4xx_and_the_next_request_works(server, route):
    rng, roles = random.Random(route), ["user", "assistant", "system" if route == "/v1/messages" else "tool"]
    for field in ROUTES[route].split():
        for value in rng.sample(ODD, 16):
            body = {
                "messages": [{"role": rng.choice(roles), "content": "x"}],
                "prompt": "x",
                "input": "x",
                "tokens": [9],
                "tools": [dict(TOOLS[0])],
            }
            body |= {"max_tokens": 8, "options": {"num_predict": 8}, "stream": rng.random() < 0.5}
            outer, _, inner = field.rpartition(".")
            (body if not outer else body[outer] if outer == "options" else body[outer][0])[inner] = value
            answer = server.http.post(route, content=json.dumps(body))
            assert answer.status_code < 500 and bool(re.search('"error":[^n]', answer.text)) == (
                answer.status_code != 200
            ), (
                field,
                ascii(value)[:80],
                answer.text,
            )
    for text in (b"", b"\xff\xfe", b"[]", b"[" * 100_000, b"1" * 9999):
        assert server.http.post(route, content=text).status_code == 400
    assert server.ollama.generate("days", "x").response == TEXT
    assert server.metric("requests_in_flight") == 0
