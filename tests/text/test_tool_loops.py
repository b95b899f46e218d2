"""Agents' conversations through every real template that we name."""

import itertools
import json
import os
import random
import re

import pytest
from assistant import CITY
from conftest import user
from reading import Asked

from edge_smcsd.text.messages import normal_messages, normal_tools
from edge_smcsd.text.tools import formats
from edge_smcsd.text.tools.parse import ToolCall

CHATML = r"<\|im_start\|>assistant\n(<think>\s*(</think>\s*)?)?"
GLM = r"<\|assistant\|>\s*(<think>)?\s*(</think>\s*)?"
GEMMA = r"(<\|turn>model\n|<tool_response\|>)(<\|channel>thought\n(<channel\|>)?)?"
LLAMA = r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n"
MISTRAL = r"(\[/INST\]|\[/TOOL_RESULTS\])(\[THINK\]\s*(\[/THINK\]\s*)?)?"
HARMONY = r"<\|start\|>assistant(<\|channel\|>analysis<\|message\|>(<\|end\|><\|start\|>assistant)?)?"
# How each one's prompt ends in an open turn of the assistant.
OPEN_TURNS = {
    **dict.fromkeys(["Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen3-Coder"], CHATML),
    **dict.fromkeys(["LFM2.5-8B-A1B", "LFM2.5-Instruct", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"], CHATML),
    **dict.fromkeys(["GLM-4.6", "GLM-4.7-Flash"], GLM),
    **dict.fromkeys(["google-gemma-4-31B-it", "small Gemma 4"], GEMMA),
    **dict.fromkeys(["meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct"], LLAMA),
    **dict.fromkeys(["mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"], MISTRAL),
    "mistralai-Ministral-3-14B-Reasoning-2512": MISTRAL,
    "openai-gpt-oss-120b": HARMONY,
    "google-gemma-2-2b-it": r"<start_of_turn>model\n",
}
END_OF_CALLS = re.compile(
    r"\s*(<\|im_end\|>|<\|eot_id\|>|</s>|<\|call\|>|<\|tool_response>|<\|observation\|>|<end_of_turn>)"
)
VALUES = {
    "name": ({"type": "string"}, ["lamp", "it's 3", "true", "two\nlines", "café"]),
    "Area": ({"enum": ["kitchen", "hall way"]}, ["kitchen", "hall way"]),
    "floor": ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, [-1, 12, None]),
    "dimmed": ({"type": ["boolean", "null"]}, [True, False]),
    "level": ({"enum": [1, 2], "default": 1}, [2]),
    "url": ({"type": "string", "pattern": "^https?://"}, ["https://a.example/b"]),
    "tags": ({"type": "array", "items": {"enum": ["a", "b"]}}, [[], ["b", "a"]]),
    "place": ({"$ref": "#/$defs/place"}, [{"z": 1, "a": "x"}, {"a": "y", "z": 2}]),
}
PLACE = {
    "type": "object",
    "properties": {"z": {"type": "integer"}, "a": {"type": "string"}},
    "description": "Somewhere",
}
PARAMETERS = {
    "type": "object",
    "properties": {name: schema for name, (schema, _) in VALUES.items()},
    "required": ["name"],
    "$defs": {"place": PLACE},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("turn_on", "turn")]


@pytest.fixture(scope="module")
def sources(templates):
    """The small Gemmas' template differs in writing no empty block of thought."""
    large = templates["google-gemma-4-31B-it"]
    small = large.replace(r"{{- '<|channel>thought\n<channel|>' -}}", "")
    assert small != large
    return templates | {"small Gemma 4": small}


def random_call(rng):
    names = ["name", *rng.sample(list(VALUES)[1:], rng.randint(0, 4))]
    rng.shuffle(names)
    return ToolCall(rng.choice(["turn_on", "turn"]), {name: rng.choice(VALUES[name][1]) for name in names})


def as_written(asked, calls):
    """By the template itself, where it writes calls and that many."""
    renderer, functions = asked.prompter.renderer, [{"name": one.name, "arguments": one.arguments} for one in calls]
    traits, form = renderer.traits, renderer.traits.call_format
    if form is formats.PLAIN and traits.writes_calls and not traits.writes_several_calls and len(calls) > 1:
        return "; ".join(as_written(asked, [call]) for call in calls)
    calling = {"role": "assistant", "tool_calls": calls}
    text = renderer.render(
        normal_messages([*user("Go."), calling]), normal_tools(TOOLS), {"add_generation_prompt": False}
    )
    text = text[text.rindex("Go.") :]
    start = re.search(r'<tool_call>|<\|tool_call|\[TOOL_CALLS\]|\{"name"| to=', text).start()
    written = END_OF_CALLS.split(text[start:])[0]
    return written if all(function["name"] in written for function in functions) else form.write(functions)


def with_thought(asked, thought, rest):
    """A reply that goes on from its prompt."""
    block = asked.prompter.renderer.traits.block
    is_open = block and asked.text.rstrip().endswith(block.opening)
    if not (thought or is_open):
        return rest
    return ("" if is_open else block.opening) + thought + block.closing + block.resuming + rest


@pytest.mark.parametrize("name", OPEN_TURNS)
def test_a_random_tool_loop(sources, name):
    asked = Asked(sources[name])
    traits = asked.prompter.renderer.traits
    is_harmony = traits.call_format is formats.HARMONY
    for seed in range(6):
        rng, numbers = random.Random(seed), itertools.count()
        think = rng.choice([True, False, None])

        def said(role, numbers=numbers, **fields):
            return {"role": role, "content": f"<{role}{next(numbers)}>", **fields}

        history = [said("system"), said("user")]
        earlier, must_stay = "", ""
        for _ in range(5):
            choice = rng.choice(["auto", "required"])
            asked.ask(history, tools=TOOLS, tool_choice=choice, think=think)
            assert re.search(rf"(?:{OPEN_TURNS[name]})\Z", asked.text), asked.text[-200:]
            sent = [one["content"] for one in history if one["role"] != "assistant"]
            assert re.findall(r"<(?:system|user|tool)\d+>", asked.text) == sent
            assert must_stay in os.path.commonprefix([earlier, asked.text]), (earlier, asked.text)  # noqa: RUF071

            calls = [random_call(rng) for _ in range(1 if is_harmony else rng.randint(1, 3))]
            reasons = traits.reasons(dict.fromkeys(["enable_thinking", "thinking"] * (think is not None), think))
            thought = "Hm" if reasons and think is not False and rng.random() < 0.7 else ""
            written = as_written(asked, calls)
            words = "Let me look." if choice == "auto" and written[0] in "<[" and rng.random() < 0.5 else ""
            reply = with_thought(asked, thought, words + written)
            assert asked.allows(reply), reply
            assert asked.read(reply) == (thought, words, calls), reply

            calls += [random_call(rng)] * (is_harmony and rng.random() < 0.5)  # as another model may have left them
            earlier, must_stay = asked.text, sent[-1]
            history.append({"role": "assistant", "content": words, "thinking": thought, "tool_calls": calls})
            history += [said("tool", tool_call_id=call.id) for call in calls]
            if rng.random() < 0.5:
                history.append(said("system"))
            if rng.random() < 0.3:
                # Templates drop the reasoning of earlier questions, and Mistral's move the tools to the last one.
                must_stay = "" if "Mistral-" in name else [one for one in sent if "user" in one][-1]
                history.append(said("user"))


@pytest.mark.parametrize("name", ["google-gemma-4-31B-it", "small Gemma 4"])
def test_gemma_writes_only_within_its_turns(sources, name):
    calling = {"role": "assistant", "content": "Let me look.", "tool_calls": [ToolCall("turn", {"name": "x"})]}
    result = {"role": "tool", "content": "Done"}
    history = [*user("a"), calling, result, calling | {"content": ""}, result, *user("b"), calling, result]
    text = Asked(sources[name], history, tools=TOOLS).text
    assert re.findall(r"<\|turn>|<turn\|>\n(?=<\|turn>)", text) == ["<|turn>", "<turn|>\n"] * text.count("<turn|>") + [
        "<|turn>"
    ]


def test_a_template_with_a_switch_is_trusted(sources):
    for request in ({"think": False}, {"schema": CITY}, {"tools": TOOLS, "tool_choice": "required"}):
        assert Asked(sources["small Gemma 4"], **request).text.endswith("<turn|>\n<|turn>model\n")
    assert Asked(sources["small Gemma 4"], schema=CITY).allows('{"city": "Oslo"}')
    assert Asked(sources["small Gemma 4"], schema=CITY, think=True).text.endswith("model\n<|channel>thought\n")


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "google-gemma-4-31B-it", "GLM-4.7-Flash"])
@pytest.mark.parametrize("request_", [{}, {"tool_choice": "required"}, {"schema": CITY}])
def test_a_call_ends_the_reasoning(sources, name, request_):
    asked, call = Asked(sources[name], tools=TOOLS, think=True, **request_), ToolCall("turn", {"name": "x"})
    block = asked.prompter.renderer.traits.block
    reply = with_thought(asked, "Hm", "").removesuffix(block.closing) + "\n" + as_written(asked, [call])
    assert asked.allows(reply) and asked.read(reply) == ("Hm", "", [call])
    assert not asked.allows(reply.replace("name", "nome"))


@pytest.mark.parametrize("name", [name for name in OPEN_TURNS if "llama" not in name])
def test_after_a_calls_marker_only_an_offered_name_can_follow(sources, name):
    asked = Asked(sources[name], tools=TOOLS, think=False)
    calls = [ToolCall("turn", {"name": "x"}), ToolCall("turn_on", {"name": "x"})]
    one = as_written(asked, calls[:1])
    assert asked.allows(one) and not any(asked.allows(one.replace("turn", wrong)) for wrong in ("tur", "turns", "read"))
    if "gpt-oss" in name:
        assert not asked.allows("<|channel|>analysis to=container.exec", whole=False)
    elif "Nemo" not in name:
        assert not asked.allows(as_written(asked, calls).replace("turn_on", "turn_off"))


def test_qwens_call_may_lack_its_first_tag(sources):
    asked, call = Asked(sources["Qwen3-Coder"], tools=TOOLS), ToolCall("turn", {"name": "x"})
    reply = as_written(asked, [call]).removeprefix("<tool_call>\n")
    assert (
        asked.allows(reply) and asked.read(reply) == ("", "", [call]) and not asked.allows(reply.replace("name", "n"))
    )


@pytest.mark.parametrize("name", OPEN_TURNS)
def test_beside_a_schema_the_model_may_call_or_answer(sources, name):
    schema = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    asked, call = Asked(sources[name], tools=TOOLS, schema=schema, think=False), ToolCall("turn", {"name": "x"})
    block = asked.prompter.renderer.traits.block
    answer = json.dumps({"name": "turn <function=turn>"})
    for reply, expected in {
        as_written(asked, [call]): ("", "", [call]),
        (block.answering if block else "") + answer: ("", answer, []),
    }.items():
        assert asked.allows(reply) and asked.read(reply) == expected and not asked.misfit(reply)
    assert not asked.allows("It is warm.") and not asked.allows("{}")


@pytest.mark.parametrize("name", ["google-gemma-4-31B-it", "openai-gpt-oss-120b", "Qwen3.5-4B"])
def test_the_model_is_shown_what_a_reference_stands_for(sources, name):
    assert "Somewhere" in Asked(sources[name], tools=TOOLS).text


def test_a_named_tool_is_called_once_and_allowed_tools_narrow_the_choice():
    one, other = (f'{{"name": "{name}", "arguments": {{"name": "x"}}}}' for name in ("turn", "turn_on"))
    assert not Asked(tools=TOOLS, tool_choice="turn").allows(f"{one}; {one}")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    asked = Asked(tools=TOOLS, tool_choice=allowed)
    assert asked.allows(f"{one}; {one}") and not asked.allows(other) and "turn_on" not in asked.text


def test_a_model_that_knows_no_tools_must_answer_once_it_goes_in_circles(sources):
    step = [{"role": "assistant", "tool_calls": [ToolCall("turn", {"name": "x"})]}, {"role": "tool", "content": "On"}]
    for name, steps, may_call in (
        ("google-gemma-2-2b-it", 1, True),
        ("google-gemma-2-2b-it", 2, False),
        ("Qwen-Qwen2.5-7B-Instruct", 2, True),
    ):
        asked = Asked(sources[name], [*user("x"), *step * steps], tools=TOOLS, schema=CITY)
        assert asked.allows("<tool_call>", whole=False) is may_call and asked.allows('{"city": "Oslo"}')


def test_results_without_ids_pair_by_their_tool():
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in "ab"]}
    results = [{"role": "tool", "tool_name": name, "content": name} for name in "ba"]
    assert [(one["name"], one["content"]) for one in normal_messages([calling, *results])[1:]] == [
        ("b", "b"),
        ("a", "a"),
    ]
