"""Nothing that a request asks for is lost in silence."""

import asyncio
import base64
import json
import re
from pathlib import Path

import anthropic
import ollama
import openai
import pytest
from assistant import CITY, TOOLS
from conftest import user
from serving import serving

from edge_smcsd.server import fields
from edge_smcsd.server.dialects import responses
from edge_smcsd.server.dialects.anthropic import Messages
from edge_smcsd.server.dialects.ollama import replies
from edge_smcsd.server.dialects.openai import ChatBody, CompletionBody
from edge_smcsd.server.dialects.responses import Asked, Item
from edge_smcsd.server.wire import Refusal
from edge_smcsd.settings import OLLAMA_OPTIONS, Settings
from edge_smcsd.text.trimming import trimmed

CHAT = {"messages": user("x")}
# Each table's routes, with a request that works.
ROUTES = {
    "/v1/chat/completions": (fields.OPENAI, CHAT),
    "/v1/completions": (fields.OPENAI, {"prompt": "x"}),
    "/v1/responses": (fields.RESPONSES, {"input": "x"}),
    "/v1/messages": (fields.ANTHROPIC, CHAT),
    "/api/chat": (fields.OLLAMA, CHAT),
    "/api/generate": (fields.OLLAMA, {"prompt": "x"}),
}
UNIQUE = {"type": "array", "uniqueItems": True}
FUNCTIONS = [{"type": "function", "name": name, "parameters": CITY} for name in ("weather", "time")]


@pytest.fixture(scope="module")
def server(gguf, home, tmp_path_factory):
    scripts = {
        "words": ("It ", "rains."),
        "twice": ("[1, ", "1]"),
        "thinker": ("<think>", "One, ", "two, ", "three.", "</think>", "Done."),
        "caller": ('<tool_call>{"name": "weather", "arguments": {"ci', 'ty": [1, 1]', "}}</tool_call>"),
    }
    lines = [f"{name} {gguf(script=script)} none\n" for name, script in scripts.items()]
    (home / "models.txt").write_text("".join(lines) + f"random {gguf()} none\n")
    with serving(tmp_path_factory.mktemp("server"), "-m", "words") as running:
        yield running
    (home / "models.txt").unlink()


def test_the_tables_hold_every_field_of_the_sdks_and_of_llama_server(llama_source):
    source = (llama_source / "tools/server/server-schema.cpp").read_text().partition('"speed"')[0]  # speech follows
    for table, names in (
        (fields.OPENAI, openai.types.chat.completion_create_params.CompletionCreateParamsBase.__annotations__),
        (fields.OPENAI, openai.types.completion_create_params.CompletionCreateParamsBase.__annotations__),
        (fields.OPENAI, set(re.findall(r'(?:field_\w+(?:<\w+>)?|add_alias)\("([\w.]+)"', source)) - {"include_usage"}),
        (fields.RESPONSES, openai.types.responses.response_create_params.ResponseCreateParamsBase.__annotations__),
        (fields.ANTHROPIC, anthropic.types.message_create_params.MessageCreateParamsBase.__annotations__),
        (fields.OLLAMA, ollama._types.ChatRequest.model_fields | ollama._types.GenerateRequest.model_fields),
        (fields.OLLAMA_OPTIONS, ollama.Options.model_fields),
    ):
        assert len(names) > 10 and set(names) - table.names == set()


def test_what_is_honoured_is_read_and_what_is_refused_is_documented():
    def read_by(*bodies):
        return {field.alias or name for body in bodies for name, field in body.model_fields.items()}

    settings = {*Settings.__annotations__, *fields.OTHER_NAMES}
    manual = (Path(__file__).parents[2] / "docs/server.md").read_text()
    for table, read in (
        (fields.OPENAI, read_by(ChatBody, CompletionBody) | settings),
        (fields.RESPONSES, read_by(Asked) | settings),
        (fields.ANTHROPIC, read_by(Messages) | settings),
        (fields.OLLAMA, read_by(replies.ChatBody, replies.GenerateBody) | replies.OWN_SETTINGS),
        (fields.OLLAMA_OPTIONS, {*OLLAMA_OPTIONS, "num_ctx"} | replies.OWN_SETTINGS),
    ):
        assert table.honoured - read == set() and len(table.names) == sum(map(len, table))
        assert [name for name in table.refused if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("route", ROUTES)
def test_a_refused_field_is_named_and_a_harmless_one_passes(server, route):
    table, body = ROUTES[route]
    for name in table.refused:
        response = server.http.post(route, json=body | {name: "on"})
        assert response.status_code == 400 and f"{name} is not supported" in response.text
    idle = {name: values[-1] for name, values in table.refused.items() if values}
    assert "rains." in server.http.post(route, json=body | idle | dict.fromkeys(table.harmless, 1)).text


def test_other_servers_names_for_a_schema_and_a_limit_are_honoured(server):
    def text(**given):
        return server.http.post("/v1/chat/completions", json=CHAT | given).json()["choices"][0]["message"]["content"]

    seven = {"const": 7}
    for given in ({"json_schema": seven}, {"guided_json": json.dumps(seven)}, {"structured_outputs": {"json": seven}}):
        assert text(**given).strip() == "7"
    assert (text(n_predict=1), text(n_predict=-1)) == ("It ", "It rains.")
    for given in ({"choice": ["7"]}, {"regex": "7"}, {"grammar": 'root ::= "7"'}):
        assert text(structured_outputs=given) == "7"
    tagged = {"prompt": "x", "structured_outputs": {"structural_tag": "a"}}
    assert "structured_outputs.structural_tag" in server.http.post("/v1/completions", json=tagged).text
    assert "typical_p" in server.http.post("/api/chat", json=CHAT | {"options": {"typical_p": 0.5}}).json()["error"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_does_not_fit_is_an_error_and_a_call_is_marked(server, stream):
    for route, schema in {
        "/v1/chat/completions": {"json_schema": UNIQUE},
        "/v1/responses": {"text": {"format": {"type": "json_schema", "schema": UNIQUE}}},
        "/v1/messages": {"output_format": {"schema": UNIQUE}},
        "/api/chat": {"format": UNIQUE},
    }.items():
        response = server.http.post(route, json={**ROUTES[route][1], **schema, "model": "twice", "stream": stream})
        assert response.status_code == (200 if stream else 422) and "non-unique" in response.text
        assert stream or '"failed_generation":"[1, 1]"' in response.text
        assert not re.search(r'"(stop|end_turn|response\.completed)"', response.text)
    tools = [{"function": {"name": "weather", "parameters": {"properties": {"city": UNIQUE}}}}]
    response = server.http.post(
        "/v1/chat/completions", json=CHAT | {"model": "caller", "tools": tools, "stream": stream}
    )
    assert re.search(r'"tool_calls".*"misfit":"the call of weather', response.text, re.S)


@pytest.mark.parametrize("route", ROUTES)
def test_constraints_rules_and_votes_reach_every_dialect_by_field_or_by_name(server, route):
    def ask(**given):
        return server.http.post(route, json={**ROUTES[route][1], "model": "random", "stream": False, **given})

    for name, value in (("choices", ["Seven"]), ("regex", "Seven"), ("grammar", 'root ::= "Seven"')):
        assert '"Seven"' in ask(**{name: value}).text and '"Seven"' in ask(**{f"guided_{name.rstrip('s')}": value}).text
    assert '"two"' in ask(choices=["one", "two"], banned_strings=["ON"]).text
    voted = ask(model="random+vote+regex=[7]+ ?+max-words=1+particles=3+max_tokens=1:latest").json()
    assert (voted["passed"], voted["answer"], voted["share"]) == (True, 7, 1) and len(voted["candidates"]) > 1
    failed = ask(model="words+contains=snow+contains=rain+particles=5", particles=2).json()
    one = {"text": "It rains.", "weight": 0, "passed": False, "answer": None, "fault": "it lacks 'snow'"}
    assert failed["passed"] is False and failed["candidates"] == [one, one]
    assert '"passed":true' in ask(model="words", ending="rains.", stream=True).text.replace(": ", ":")
    for given, status, cause in (
        ({"model": "words+particles=many"}, 400, "particles must be"),
        ({"model": "words+max_words"}, 400, "needs a value"),
        ({"model": "words+check=true"}, 404, "not found"),
        ({"regex": "a", "guided_regex": "b"}, 400, "two values"),
        ({"vote": "(a"}, 400, "not a regular expression"),
    ):
        assert ((response := ask(**given)).status_code, cause in response.text) == (status, True)


def test_each_dialects_budget_for_reasoning_is_kept(server):
    for route, budget in (
        ("/v1/chat/completions", {"reasoning_budget_tokens": 1}),
        ("/v1/chat/completions", {"thinking_token_budget": 1, "reasoning_budget": -1}),
        ("/v1/responses", {"reasoning": {"max_tokens": 1}}),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 1}}),
        ("/api/chat", {"options": {"reasoning_budget": 1}}),
    ):
        asked = {**ROUTES[route][1], "model": "thinker+max_tokens=12", "stream": False}
        assert '"One,"' in server.http.post(route, json=asked | budget).text
        assert '"One, two, three."' in server.http.post(route, json=asked).text


def test_a_call_that_is_cut_comes_once(server):
    asked = {"model": "caller", "max_tokens": 1, "max_output_tokens": 1, "input": "x", **CHAT}
    for route, tools in {
        "/v1/chat/completions": TOOLS,
        "/v1/responses": FUNCTIONS,
        "/v1/messages": [{"name": "weather", "input_schema": CITY}],
    }.items():
        streamed, whole = (
            server.http.post(route, json=asked | {"tools": tools, "stream": one}).text for one in (True, False)
        )
        assert '{\\"ci' in streamed and "<tool_call>" not in streamed and "<tool_call>" in whole


def test_a_response_repeats_its_request_and_says_what_was_cut(server):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "time"}]}
    asked = {"model": "words", "input": "x", "tools": [*FUNCTIONS, {"type": "web_search"}], "max_output_tokens": 1}
    whole = server.openai.responses.create(**asked, tool_choice=choice, temperature=0.5)
    streamed = list(server.openai.responses.create(**asked, tool_choice="auto", stream=True))[-1].response
    assert whole.to_dict().items() >= {"tools": asked["tools"], "tool_choice": choice, "temperature": 0.5}.items()
    assert [item.status for item in whole.output + streamed.output] == ["incomplete"] * 2
    assert whole.usage.input_tokens < streamed.usage.input_tokens and whole.tools_left_out == ["web_search"]


def test_text_in_any_block_and_a_results_status_reach_the_model():
    document = {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "B"}}
    found = {"type": "search_result", "title": "C", "source": "D", "content": [{"type": "text", "text": "E"}]}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [document, found]}
    messages = Messages.model_validate({"messages": user([result, document])}).prompt({}, inputs=["text"])["messages"]
    assert [message["content"] for message in messages] == ["Error: A\nB\nC\nD\nE", "A\nB"]
    file = {
        "type": "input_file",
        "filename": "a.txt",
        "file_data": f"data:text/plain;base64,{base64.b64encode(b'F').decode()}",
    }
    item = Item.model_validate({"type": "function_call_output", "status": "incomplete", "output": [file]})
    assert item.result(["text"]) == "Status: incomplete\na.txt\nF"


def test_a_full_context_is_told_from_the_token_limit(server):
    reply = server.anthropic.messages.create(
        model="random", max_tokens=99, messages=user("x" * 1000), extra_body={"top_k": 1}
    )
    assert reply.stop_reason == "model_context_window_exceeded"


def test_any_base_address_and_a_prompt_of_tokens_work(server):
    bare = openai.OpenAI(base_url=server.url, api_key="x")
    assert bare.models.list().data and bare.responses.create(model="words", input="x").output_text == "It rains."
    assert server.http.post("/v1/v1/messages", json=CHAT).is_success
    for prompt, tokens in (([9, 10], 2), ([[9], [9, 10], "abc"], 6)):
        assert bare.completions.create(model="words", prompt=prompt).usage.prompt_tokens == tokens
    assert "0 to" in server.http.post("/completions", json={"prompt": [9, 10**6]}).json()["error"]["message"]
    assert tuple(map(int, server.http.get("/api/version").json()["version"].split("."))) >= (0, 13, 4)  # for Codex


def test_a_silence_in_responses_is_filled_with_events(monkeypatch):
    async def silence(*_):
        yield None
        raise Refusal(499, "gone")

    async def lines():
        return [line async for line in responses._events(Asked.model_validate({"input": "x"}), None, {"output": []})]

    monkeypatch.setattr(responses, "block_events", silence)
    assert asyncio.run(lines())[2].startswith("event: response.in_progress\n")


def test_a_long_tool_loop_loses_its_oldest_steps_and_keeps_its_question():
    steps = [[{"role": "assistant", "tool_calls": [i]}, {"role": "tool", "content": "x" * 99}] for i in range(50)]
    messages = [*user("old"), *user("question"), *(message for step in steps for message in step)]
    kept = trimmed(messages, lambda kept: 20 * len(kept), 1000)
    assert 20 < len(kept) <= 43 and kept == [*user("question"), *messages[1 - len(kept) :]] and "tool_calls" in kept[1]
