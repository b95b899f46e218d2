"""Responses and Messages, through the official SDKs."""

import json

import anthropic
import openai
import pydantic
import pytest
from assistant import ONE_CALL
from conftest import user
from serving import serving

from edge_smcsd.server.dialects.anthropic import Messages
from edge_smcsd.server.dialects.responses import Asked

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
TOOL = {"name": "weather", "input_schema": CITY}
CALLING = (
    "<think>",
    "Hmm</think>",
    "Wait.",
    '<tool_call>{"name": "weather", "arguments": {"ci',
    'ty": "Os',
    'lo"}}</tool_call>',
)
PLAIN = {"extra_body": {"mode": "plain"}}  # a token to each piece


class Answer(pydantic.BaseModel):
    sure: bool


@pytest.fixture(scope="module")
def server(gguf, home, tmp_path_factory):
    scripts = {
        "words": ("It ", "rains."),
        "caller": CALLING,
        "patcher": ('{"name": "files__patch", "arguments": {"input": "+x"}}',),
    }
    lines = [f"{name} {gguf(script=script)} none\n" for name, script in scripts.items()]
    (home / "models.txt").write_text("".join(lines) + f"random {gguf()} none\nabsent {home}/absent.gguf\n")
    with serving(tmp_path_factory.mktemp("server"), "-m", "words", "--allow-pull") as running:
        yield running
    (home / "models.txt").unlink()


def test_a_tool_loop_in_responses(server):
    asked = {"model": "caller", "input": "Weather?", "instructions": "Be brief.", "tools": [FUNCTION], **PLAIN}
    with server.openai.responses.stream(**asked) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.delta for event in events if event.type.endswith("arguments.delta")] == ['{"ci', 'ty": "Os', 'lo"}']
    for response in (streamed, server.openai.responses.create(**asked)):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text, response.status) == ("Hmm", "Wait.", "completed")
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
        assert response.usage.output_tokens_details.reasoning_tokens == 2
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    answer = server.openai.responses.create(
        model="words", input=[*user("Weather?"), *response.output, result], tools=[FUNCTION]
    )
    assert (answer.output_text, answer.usage.output_tokens) == ("It rains.", 2)
    openai.types.responses.Response.model_validate(answer.to_dict())


def test_responses_that_are_structured_cut_or_refused(server):
    assert isinstance(
        server.openai.responses.parse(model="random", input="x", text_format=Answer).output_parsed.sure, bool
    )
    events = list(
        server.openai.responses.create(model="caller", input="x", tools=[FUNCTION], max_output_tokens=5, stream=True)
    )
    calls = [item for item in events[-1].response.output if item.type == "function_call"]
    assert (events[-1].type, [call.status for call in calls]) == ("response.incomplete", ["incomplete"])
    picture = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]
    for given, field in (
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": picture}, "input"),
        ({"input": "x" * 2000}, "input"),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            server.openai.responses.create(**{"model": "words", "input": "x", "stream": True, **given})
        assert caught.value.param == field


def test_what_codex_sends(server):
    patch = {
        "type": "custom",
        "name": "patch",
        "description": "x",
        "format": {"type": "grammar", "syntax": "lark", "definition": ""},
    }
    tools = [
        FUNCTION | {"strict": False},
        {"type": "web_search"},
        {"type": "namespace", "name": "files", "description": "x", "tools": [patch]},
    ]
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]},
        {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": "Hm"}],
            "content": None,
            "encrypted_content": None,
        },
        {"type": "web_search_call", "status": "completed"},
        {"type": "custom_tool_call", "call_id": "c", "namespace": "files", "name": "patch", "input": "-x"},
        {
            "type": "custom_tool_call_output",
            "call_id": "c",
            "output": [{"type": "input_text", "text": "Done"}, {"type": "input_image"}],
        },
    ]
    body = {
        "model": "patcher",
        "input": items,
        "tools": tools,
        "reasoning": None,
        "store": False,
        "prompt_cache_key": "k",
        "text": {"verbosity": "low"},
    }
    (call,) = list(server.openai.responses.create(**body, include=["reasoning.encrypted_content"], stream=True))[
        -1
    ].response.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "+x")
    messages = []
    for item in Asked.model_validate(body).input:
        item.join(messages, inputs=["text"])
    assert [message["role"] for message in messages] == ["developer", "user", "assistant", "tool"]
    assert (messages[2]["reasoning_content"], messages[3]["content"]) == ("Hm", "Done\n[input_image left out]")


def test_a_tool_loop_in_messages(server):
    asked = {
        "model": "caller",
        "max_tokens": 99,
        "messages": user("Weather?"),
        "tools": [TOOL],
        "thinking": {"type": "adaptive"},
        **PLAIN,
    }
    with server.anthropic.messages.stream(**asked) as stream:
        pieces, streamed = (
            [event.partial_json for event in stream if event.type == "input_json"],
            stream.get_final_message(),
        )
    assert pieces == ['{"ci', 'ty": "Os', 'lo"}']
    for message in (streamed, server.anthropic.messages.create(**asked)):
        thought, words, call = message.content
        assert (thought.thinking, words.text, call.name, call.input) == ("Hmm", "Wait.", "weather", {"city": "Oslo"})
        assert (message.stop_reason, message.usage.output_tokens, bool(thought.signature)) == ("tool_use", 6, True)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}]}
    asked = {
        "model": "words",
        "messages": [*user("Weather?"), {"role": "assistant", "content": message.content}, *user([result])],
        "tools": [TOOL],
    }
    answer = server.anthropic.messages.create(**asked, max_tokens=99)
    assert (answer.content[0].text, answer.stop_reason) == ("It rains.", "end_turn")
    assert (
        server.anthropic.messages.count_tokens(**asked).input_tokens
        == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    )
    anthropic.types.Message.model_validate(answer.to_dict())


def test_messages_that_stop_go_on_or_are_refused(server):
    def create(**given):
        return server.anthropic.messages.create(**{"model": "words", "max_tokens": 99, "messages": user("x"), **given})

    stopped, cut = create(stop_sequences=["no", "ain"]), create(max_tokens=1)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence, cut.stop_reason) == (
        "It r",
        "stop_sequence",
        "ain",
        "max_tokens",
    )
    went_on = create(messages=[*user("x"), {"role": "assistant", "content": "abc"}]).usage
    assert (
        went_on.input_tokens + went_on.cache_read_input_tokens
        == cut.usage.input_tokens + cut.usage.cache_read_input_tokens + 3
    )
    forced = create(
        model="random",
        tools=[{"name": "now", "input_schema": {"type": "object"}}],
        tool_choice={"type": "any"},
        max_tokens=400,
        extra_body={"logit_bias": ONE_CALL},
    )
    assert forced.content[0].name == "now"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 2019 tokens > 1023"):
        create(messages=user("x" * 2000), stream=True)
    assert server.anthropic.messages.count_tokens(model="words", messages=user("x" * 2000)).input_tokens == 2019
    with pytest.raises(anthropic.NotFoundError) as caught:
        create(model="nope")
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")
    with pytest.raises(anthropic.BadRequestError, match="only inline data"):
        create(messages=user([{"type": "image", "source": {}}]))


def test_what_claude_code_sends(server):
    def body(stamp):
        system = [f"x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch={stamp};", "Be brief."]
        return {
            "model": "words", "max_tokens": 32000, "metadata": {"user_id": "u"}, "output_config": {"effort": "high"},
            "context_management": {"edits": []}, "tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}],
            "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
            "messages": [*user([{"type": "text", "text": "Go"}]), {"role": "system", "content": "A reminder"}],
        }  # fmt: skip

    usages = [
        server.http.post("/v1/messages?beta=true", json=body(stamp)).json()["usage"] for stamp in ("a5145", "0f3c1")
    ]
    assert usages[1]["input_tokens"] == 1
    assert Messages.model_validate(body("a5145")).prompt({}, inputs=["text"])["messages"][0]["content"] == "Be brief."


def test_chat_completions_stream_a_call_as_it_is_written(server):
    tools = [{"type": "function", "function": FUNCTION}]
    chunks = server.openai.chat.completions.create(
        model="caller", messages=user("x"), tools=tools, stream=True, **PLAIN
    )
    pieces = [
        (call.function.name, call.function.arguments)
        for chunk in chunks
        for call in chunk.choices[0].delta.tool_calls or ()
    ]
    assert pieces == [("weather", ""), (None, '{"ci'), (None, 'ty": "Os'), (None, 'lo"}')]


def test_only_listed_names_are_pulled(server):
    assert (
        [line.status for line in server.ollama.pull("words:latest", stream=True)][-1]
        == server.ollama.pull("words").status
        == "success"
    )
    assert server.http.post("/api/pull", json={"model": "owner/repo:Q4_0"}).status_code == 404
    assert "no file" in server.http.post("/api/pull", json={"model": "absent", "stream": False}).json()["error"]
