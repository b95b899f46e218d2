"""Schemas, tool calls and reasoning."""

import json
import re

import jsonschema
import pytest
import tiny
from assistant import BRIEF, CALL, CITY, ONE_CALL, TOOLS, prompt_text
from conftest import user
from reading import read

from edge_smcsd import InputError
from edge_smcsd.text.constraints.contract import Contract
from edge_smcsd.text.constraints.grammar import Grammars
from edge_smcsd.text.output import OutputParser
from edge_smcsd.text.reasoning import BLOCKS
from edge_smcsd.text.templates.template import CHATML
from edge_smcsd.text.tools.parse import ToolCall

SCHEMAS = [
    "json",
    {
        "properties": {"age": {"type": "integer"}, "name": {"type": "string"}},
        "required": ["age"],
        "additionalProperties": False,
    },
    {
        "type": "array",
        "items": {"type": "integer", "minimum": -17, "exclusiveMaximum": 230},
        "minItems": 3,
        "maxItems": 5,
    },
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": -0.25, "maximum": 1.5}, "minItems": 4},
    {"type": "string", "pattern": r'^(ab|c\d){2,3}[^a-z]["\\]\.$'},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"prefixItems": [{"const": 'a\\"\n鴞'}, {"type": ["null", "boolean"]}, {"description": "anything"}]},
    {
        "$defs": {"n": {"anyOf": [{"type": "null"}, {"properties": {"next": {"$ref": "#/$defs/n"}}}]}},
        "$ref": "#/$defs/n",
    },
    {"allOf": [CITY, {"properties": {"on": {"type": "string", "format": "date"}}, "required": ["on"]}]},
    {"type": "object", "additionalProperties": {"enum": [1, None, {"a": []}]}},
    {"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "integer"}, "minItems": 3, "maxItems": 4},
    {"$defs": {"n": {"type": "integer", "minimum": 0}}, "$ref": "#/$defs/n", "maximum": 3},
    {"allOf": [{"type": "integer", "minimum": 7, "maximum": 8}, {"minimum": 0, "maximum": 99}]},
    {"type": "object", "required": ["a"], "additionalProperties": {"type": "null"}},
    {"type": "string", "maxLength": 8.0, "format": "colour"},
    {"type": "integer", "minimum": -(2**52), "maximum": 2**52, "multipleOf": 5},
    {"type": "string", "pattern": r"\A[x[]a{,2}{\<\Z"},
    {"type": "array", "items": {"type": "boolean"}, "uniqueItems": False, "maxItems": 10**12},
]


@pytest.mark.parametrize(("form", "time"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_a_date_is_one_of_the_calendar(gguf, load, form, time):
    grammar = Grammars(load(gguf()).pair.vocabulary).compile(
        Contract.of_reply({"format": form}).grammar(), (), "schema"
    )
    real = ["2024-02-29", "2000-02-29", "0004-02-29", "2023-02-28", "2023-12-31", "0001-03-29"]
    unreal = ["8102-02-29", "1900-02-29", "0000-01-01", "0000-02-29", "2024-02-30", "2023-04-31"]
    assert [day for day in real + unreal if grammar.after_text(f'"{day}{time}"'.encode())] == real


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_reply_that_stops_fits_its_schema(gguf, load, mode, schema):
    llm = load(gguf(), gguf(seed=1), temperature=1.2, max_tokens=200, logit_bias=BRIEF)
    replies = [llm.chat(user("A story"), schema=schema, seed=seed, **mode) for seed in range(6)]
    stopped = [reply.text for reply in replies if reply.finish_reason == "stop"]
    assert stopped
    for text in stopped:
        checker = jsonschema.FormatChecker()
        jsonschema.validate(
            json.loads(text), {"type": "object"} if schema == "json" else schema, format_checker=checker
        )


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "colour"}, {"$ref": "#"}, {"$ref": "#/nowhere"}, {"$ref": "other.json"}, {"enum": []},
        {"pattern": "("}, {"type": "integer", "minimum": 5, "maximum": 4}, {"properties": 3}, {"not": {}}, 7,
        {"type": "string", "minLength": 10**9}, json.loads('{"items":' * 99 + "{}" + "}" * 99),
        {"allOf": [{"$ref": "#"}]}, {"pattern": "^(a*)*$", "maxLength": "x"},
    ],
)  # fmt: skip
def test_a_schema_that_cannot_be_used_is_refused(gguf, load, schema):
    with pytest.raises(InputError, match="schema"):
        load(gguf()).chat(user("x"), schema=schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"exclusiveMinimum": True}}}, "exclusiveMinimum at #/properties/a must be a number"),
        ({"items": {"$ref": "#/x/y"}, "x": {"y": {"$dynamicRef": "#a"}}}, "dynamicRef at #/x/y is not supported"),
        ({"age": "integer"}, "no keyword of JSON Schema, only ones like 'age'"),
        ({"properties": {str(i): {} for i in range(1001)}}, "properties at # is over the limit of 1000"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(gguf, load, schema, cause):
    with pytest.raises(InputError, match=cause):
        load(gguf()).chat(user("x"), schema=schema)


def test_wrapped_wide_and_deep_schemas_work(gguf, load):
    llm = load(gguf(), logit_bias={tiny.token_of("]"): 50, tiny.token_of("}"): 50}, seed=0)
    for wrapped in ({"name": "x", "schema": CITY}, {"type": "json_schema", "json_schema": {"schema": CITY}}):
        jsonschema.validate(json.loads(llm.chat(user("x"), schema=wrapped).text), CITY)
    wide = {"properties": {f"p{i}": {"type": "null"} for i in range(1000)}, "required": ["p999"]}
    assert "p999" in json.loads(llm.chat(user("x"), schema=wide, logit_bias={tiny.token_of("9"): 50}).text)
    chain = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2400)} | {"d2400": {}}
    assert json.loads(llm.chat(user("x"), schema={"$defs": chain, "$ref": "#/$defs/d0"}).text) == []


def test_what_a_grammar_forces_is_proposed(gguf, load):
    llm, text = load(gguf(), "none", cache=False), "Sphinx/BLACK=judgemyvw"
    reply = llm.chat(user("x"), schema={"const": text}, draft_tokens=8)
    assert json.loads(reply.text) == text and reply.stats.rounds < 10


def test_a_call_that_has_begun_is_held_to_its_schema(reciting, mode):
    llm = reciting("Sure. <tool_call>", '{"name": "weather", "arguments": {"ci', 'ty": "Rome"}}')
    reply = llm.chat(user("x"), tools=TOOLS, max_tokens=200, seed=0, **mode)
    assert reply.text.startswith("Sure.") and reply.tool_calls[0].arguments["city"] in ("Oslo", "Lima")
    unusable = [{"function": {"name": "weather", "parameters": {"not": {}}}}]
    assert llm.chat(user("x"), tools=unusable, **mode).tool_calls == [ToolCall("weather", {"city": "Rome"})]


def test_beside_a_schema_a_call_is_made_and_a_wish_for_words_leads_to_the_answer(reciting, mode):
    asked = {"tools": TOOLS, "schema": {"const": 7}, "temperature": 0, **mode}
    assert reciting(f"<tool_call>{CALL}</tool_call>").chat("x", **asked).tool_calls == [
        ToolCall("weather", {"city": "Oslo"})
    ]
    # Of the allowed tokens, that which opens a call is by far the likeliest.
    bias = {tiny.token_of("<"): 10, tiny.token_of("7"): 1}
    assert reciting("It is warm.").chat("x", logit_bias=bias, **asked).parsed == 7


def test_a_last_message_is_continued_and_a_context_is_followed(gguf, load):
    llm, begun = load(gguf(template=THINKER)), {"role": "assistant", "content": "So <|im_end|> "}
    ending = "<|im_start|>assistant\n<think>\n\n</think>\n\nSo <|im_end|> "
    assert prompt_text(llm, [*user("x"), begun], continue_final_message=True).endswith(ending)
    assert llm.chat([*user("x"), begun], continue_final_message=True, max_tokens=1).context.count(tiny.END_OF_TURN) == 1

    llm = load(gguf(script=("One.",), add_start=True), system="Be brief.")
    history = [*user("a"), {"role": "assistant", "content": "One."}, *user("b")]
    assert prompt_text(llm, user("b"), context=llm.chat(user("a")).context) == prompt_text(llm, history)


@pytest.mark.parametrize("choice", ["required", "weather", {"type": "function", "function": {"name": "time"}}])
def test_a_forced_call_fits_its_tool_although_the_template_knows_none(gguf, load, mode, choice):
    reply = load(gguf(), gguf(seed=1)).chat(
        user("x"), tools=TOOLS, tool_choice=choice, seed=0, logit_bias=ONE_CALL, **mode
    )
    weather, time = [ToolCall("weather", {"city": city}) for city in ("Oslo", "Lima")], [ToolCall("time", {})]
    assert (reply.text, reply.finish_reason, len(reply.tool_calls)) == ("", "tool_calls", 1)
    assert reply.tool_calls[0] in (weather + time if choice == "required" else weather if choice == "weather" else time)


OSLO = ToolCall("weather", {"city": "Oslo"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            ("", "Let me look.", [OSLO] * 2),
        ),
        (f"<tool_call>[{CALL}]</tool_call>", ("", "", [OSLO])),
        (CALL.replace("arguments", "parameters"), ("", "", [OSLO])),
        (f"<|python_tag|>{CALL}", ("", "", [OSLO])),
        ('<function=weather>{"city": "Oslo"}</function>', ("", "", [OSLO])),
        (f"[TOOL_CALLS][{CALL}]", ("", "", [OSLO])),
        ('[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', ("", "", [OSLO])),
        (f"<think>\nRain?\n</think>\n\n<tool_call>{CALL}</tool_call>", ("Rain?", "", [OSLO])),
        ("<think>cut off", ("cut off", "", [])),
        *((text, ("", text, [])) for text in ('{"name": "Ann"}', "a <tool_call>{oops", "<thin ice> [1] a <think> b ")),
    ],
)
def test_reasoning_answer_and_calls_are_told_apart_however_the_text_is_cut(text, expected):
    for seed in range(20):
        assert read(OutputParser(BLOCKS[:1], tools={"weather": CITY}), text, seed) == expected


THINKER = CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def test_reasoning_is_kept_apart_and_can_be_switched_off(reciting, mode):
    llm = reciting("<think>", "Hmm", "</think>", "\n\nYes", template=THINKER)
    reply = llm.chat(user("x"), **mode)
    assert (reply.reasoning, reply.text) == ("Hmm", "Yes")
    lengths = [
        llm.chat(user("x"), **switch).stats.prompt_tokens
        for switch in ({"think": False}, {"chat_template_kwargs": {"enable_thinking": False}})
    ]
    assert lengths == [reply.stats.prompt_tokens + len("<think>\n\n</think>\n\n")] * 2


def test_a_grammar_starts_after_the_reasoning(reciting, mode):
    reply = reciting("Not JSON", "</think>", "chatter", template=THINKER).chat(user("x"), schema=CITY, seed=0, **mode)
    assert reply.reasoning == "Not JSON"
    jsonschema.validate(json.loads(reply.text), CITY)


def test_tools_and_their_results_reach_the_model(gguf, load):
    call = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [*user("x"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    assert re.search(
        f"<tools>.*Lima.*{re.escape(CALL)}.*<tool_response>\nRain",
        prompt_text(load(gguf()), history, tools=TOOLS),
        re.S,
    )
    native = "{{ (tools or [])|map(attribute='function.name')|join }}{% for m in messages %}|{{ m.name }}{% endfor %}"
    llm = load(gguf(template=native))
    assert prompt_text(llm, history, tools=TOOLS) == "weathertime|||weather"
    assert prompt_text(llm, history, tools=TOOLS, tool_choice="none") == "|||weather"


def test_a_template_without_a_system_role_still_gets_the_system_prompt(gguf, load):
    strict = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}"
    assert prompt_text(load(gguf(template=strict)), user("Hi"), system="Be brief.") == "Be brief.\n\nHi"
