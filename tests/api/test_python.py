"""The conveniences of the Python API."""

import asyncio
import json

import pydantic
import pytest
from assistant import CALL, TOOLS, prompt_text
from conftest import user

from edge_smcsd import ContextError, ModelError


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
