"""The conveniences of the Python API."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest
from assistant import CALL, TOOLS, prompt_text
from conftest import user
from serving import until

from edge_smcsd import ContextError, InputError, ModelError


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
