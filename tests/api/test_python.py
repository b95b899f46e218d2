"""The conveniences of the Python API."""

import asyncio
import dataclasses
import datetime
import json
from typing import Literal

import numpy as np
import pydantic
import pytest
import tiny
from assistant import CALL, TOOLS, prompt_text
from conftest import user
from serving import until

from edge_smcsd import ContextError, InputError, ModelError
from edge_smcsd.api.functions import Function
from edge_smcsd.text.tools.parse import ToolCall


class Answer(pydantic.BaseModel):
    sure: bool


def test_each_does_what_it_reads_as(reciting):
    llm = reciting("It ", "rains.")
    with llm.chat("Hello") as reply:
        assert f"{reply}" == "It rains." and reply.context == llm.chat(user("Hello")).context

    async def both():
        return [piece async for piece in llm.chat("x")], (await llm.chat("x")).text

    pieces, text = asyncio.run(both())
    assert "".join(pieces) == text == "It rains."


def test_a_schema_may_be_a_model_or_json(gguf, load):
    llm = load(gguf())
    assert isinstance(llm.chat("x", schema=Answer).parsed, Answer)
    assert llm.chat("x", schema=json.dumps({"const": [1]})).parsed == [1]
    with pytest.raises(ModelError, match="cut at its length limit"):
        llm.chat("x", schema=Answer, max_tokens=2).parsed  # noqa: B018


def test_a_schema_may_be_any_type_and_a_failure_gives_its_reason(gguf, load, reciting):
    class Doubter(Answer):
        @pydantic.field_validator("sure")
        @classmethod
        def never(cls, _):
            raise ValueError("nobody knows")

    llm = load(gguf(), seed=0)
    assert llm.chat("x", schema=Literal["yes", "no"]).parsed in ("yes", "no")
    assert llm.chat("x", schema=pydantic.NaiveDatetime).parsed.tzinfo is None
    with pytest.raises(ModelError, match=r"sure: .*nobody knows"):
        llm.chat("x", schema=Doubter).parsed  # noqa: B018
    with pytest.raises(InputError, match="pydantic cannot describe"):
        llm.chat("x", schema=type(llm))
    twice = reciting("[1, 1]").chat("x", schema=set[int])
    assert (twice.text, twice.finish_reason) == ("[1, 1]", "invalid")
    with pytest.raises(ModelError, match="non-unique"):
        twice.parsed  # noqa: B018


def test_a_conversations_reply_stops_when_it_is_left_and_the_history_has_what_was_seen(gguf, load):
    conversation = load(gguf(context=8192)).conversation(mode="plain", top_k=1)

    async def leave_two():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(conversation.chat("a"), 0.01)
        first = conversation._pending.reading.channel
        await asyncio.to_thread(until, lambda: first.done)
        async for piece in (second := conversation.chat("b")):  # noqa: B007
            break
        return first, second, piece, conversation.messages

    first, second, piece, messages = asyncio.run(leave_two())
    assert first.finish_reason == second.finish_reason == "cancelled"
    assert [message["content"] for message in messages[2:]] == ["b", piece]


def test_a_conversation_keeps_its_turns_through_a_tool_loop(reciting):
    llm = reciting(CALL)
    conversation = llm.conversation(tools=TOOLS, system="Be brief.")
    reply = conversation.chat("Weather?")
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Rain"}
    with pytest.raises(ContextError):
        conversation.chat("x" * 2000)
    conversation.chat(result, tool_choice="none")
    assert [message["role"] for message in conversation.messages] == ["user", "assistant", "tool", "assistant"]
    by_hand = [*user("Weather?"), {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}, result]
    assert prompt_text(llm, by_hand) == prompt_text(llm, conversation.messages[:3]) and CALL in prompt_text(
        llm, by_hand
    )


def test_n_gives_replies_that_differ_and_repeat_by_their_seed(gguf, load):
    llm = load(gguf(), max_tokens=8, mode="plain", cache=False)
    texts = [reply.text for reply in llm.chat("x", n=3, seed=1)]
    assert len(set(texts)) == 3 and llm.chat("x", seed=2).text == texts[1] and len(llm.complete("x", n=1)) == 1
    for wrong in (lambda: llm.chat("x", n=0), lambda: llm.chat("x", n=1.5), lambda: llm.conversation(n=2).chat("x")):
        with pytest.raises(InputError, match=r"\bn\b"):
            wrong()


@dataclasses.dataclass
class Place:
    city: Literal["Oslo", "Lima"]


def test_a_conversation_runs_plain_functions_until_the_model_answers(reciting):
    asked = []

    def weather(city: Literal["Oslo", "Lima"], days: int = 1) -> Place:
        """Tell the weather."""
        asked.append((city, days))
        return Place(city)

    llm = reciting(CALL)  # it calls for as long as it may
    assert "Tell the weather." in prompt_text(llm, "x", tools=[weather, TOOLS[1]])
    conversation = llm.conversation(tools=[weather])
    reply = conversation.run("Weather?", max_steps=2)
    assert (asked, reply.finish_reason) == ([("Oslo", 1)] * 2, "stop")
    assert [one["content"] for one in conversation.messages if one["role"] == "tool"] == ['{"city":"Oslo"}'] * 2
    assert isinstance(llm.chat("x", schema=Place).parsed, Place)

    class Station:
        def weather(self, city: str):
            raise OSError(city)

    conversation = llm.conversation(tools=[Station().weather])
    with pytest.raises(OSError, match="Oslo"):
        conversation.run("Weather?")
    assert [one["role"] for one in conversation.messages] == ["user", "assistant", "tool"]
    for tools in ([], TOOLS, [lambda: 1], [weather, weather], [asyncio.sleep]):
        with pytest.raises(InputError, match="function"):
            llm.conversation(tools=tools).run("x")


def test_a_functions_arguments_become_its_types_or_the_model_is_told():
    def travel(to: Place, on: "datetime.date", note="") -> str:
        return f"{to.city} {on.year}"

    function = Function(travel)
    assert function.described["function"]["parameters"]["required"] == ["to", "on"]
    assert function.answer(ToolCall("travel", {"to": {"city": "Lima"}, "on": "2020-01-02"})) == "Lima 2020"
    assert function.answer(ToolCall("travel", {"to": {"city": "Lima"}, "on": "soon"})).startswith("Error: on")


def test_texts_become_tokens_biases_and_scores(gguf, load):
    llm = load(gguf(add_start=True))
    text = "ho 雪<|im_end|>"
    plain, special = llm.tokenize(text), llm.tokenize(text, add_special=True, parse_special=True)
    assert tiny.END_OF_TURN not in plain and (special[0], special[-1]) == (tiny.START, tiny.END_OF_TURN)
    assert llm.detokenize(plain) == llm.detokenize(np.array(special[1:])) == text
    with pytest.raises(InputError, match="this model's tokens"):
        llm.detokenize([10**6])

    assert set(llm.complete("x", logit_bias={"ab": 100}, temperature=2, max_tokens=40, seed=0).text) == {"a", "b"}
    assert llm.complete("x", logit_bias=[["ab", 100], [tiny.token_of("a"), False]], max_tokens=3).text == "bbb"
    for wrong in ({"": 1}, {"-1": 1}, [["42", 1]], {None: 1}):
        with pytest.raises(InputError, match="logit_bias"):
            llm.complete("x", logit_bias=wrong)

    reply = llm.complete("ab", max_tokens=70, logprobs=1, mode="plain", seed=0, logit_bias={0: -99, 2: -99})
    scores = llm.score(reply.context, logprobs=1)
    assert len(scores) == 72 and [one.token for one in scores[2:]] == reply.tokens
    assert [one.logprob for one in scores[2:]] == pytest.approx([one.logprob for one in reply.logprobs], abs=0.02)
    assert llm.score([tiny.START]) == []
