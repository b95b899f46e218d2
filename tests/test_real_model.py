"""End to end on SmolLM2-135M, pulled and converted as a user's would be."""

import json

import gguf
import numpy as np
import pytest
from conftest import REAL_MODEL, cli, user

from edge_smcsd.llama.kernels.choose import plugged_in
from edge_smcsd.models import importances

KETTLE = user("Explain how a kettle works.")


@pytest.fixture
def llm(real_model, load):
    return load(real_model, real_model, ctx=512, threads=2)


def test_it_answers_sensibly_and_remembers(llm):
    history = user("What is the capital of France?")
    first = llm.chat(history, temperature=0, max_tokens=30)
    assert "Paris" in first.text
    second = llm.chat(
        [*history, {"role": "assistant", "content": first.text}, *user("And what is the capital of Italy?")],
        temperature=0,
        max_tokens=30,
    )
    assert "Rome" in second.text
    assert second.stats.cached_tokens >= first.stats.prompt_tokens + len(first.tokens) - 1


def test_greedy_text_is_the_same_in_every_mode(llm):
    expected = llm.chat(KETTLE, mode="plain", temperature=0, max_tokens=24).tokens
    for mode in ("exact", "smc"):
        reply = llm.chat(KETTLE, mode=mode, draft_tokens=5, temperature=0, max_tokens=24)
        assert (reply.tokens, reply.stats.rounds <= 6) == (expected, True)


def test_the_context_drafts_a_copy_without_a_draft_model(real_model, load):
    reply = load(real_model, "none", ctx=512).complete(
        "The owl flew over the old red barn.\n" * 4, draft_tokens=8, temperature=0, max_tokens=40
    )
    assert reply.text.startswith("The owl flew") and reply.stats.rounds < 25


def test_a_schema_holds_against_the_prompt(llm):
    schema = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
    reply = llm.chat(user("Tell me a bedtime story."), schema=schema, seed=0, particles=3, draft_tokens=3)
    assert isinstance(json.loads(reply.text)["age"], int)


@pytest.mark.parametrize("options", [{"kernels": "off"}, {"kv_type": "q8_0"}])
def test_other_kernels_and_caches_give_nearly_the_same_law(llm, real_model, load, options):
    other = load(real_model, "none", ctx=512, **options)
    first = [one.chat(KETTLE, temperature=0, max_tokens=1, logprobs=3).logprobs[0].top for one in (llm, other)]
    np.testing.assert_allclose(*([entry.logprob for entry in top] for top in first), atol=0.35)
    assert llm.info.kernels == str(plugged_in())
    assert ("switched off" in other.info.kernels) == ("kernels" in options)


def test_with_the_files_present_nothing_touches_the_network(real_model, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = cli(
        "run",
        "-m",
        REAL_MODEL,
        "--ctx",
        512,
        "--json",
        "--temperature",
        0,
        "--max-tokens",
        20,
        "What is the capital of France?",
    )
    assert "Paris" in json.loads(done.stdout)["text"]


def test_it_was_quantized_by_its_importance_matrix(real_model):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(real_model).tensors}
    matrices = importances.of(REAL_MODEL.partition(":")[0])
    widths = {name: one.shape[0] for name, one in tensors.items() if name.startswith("blk.") and len(one.shape) == 2}
    assert {name: len(values) for name, values in matrices.items()} == widths
    # Plain rounding always gives a block's largest weight the code 0.
    codes = tensors["blk.5.ffn_up.weight"].data.reshape(-1, 18)[:, 2:]
    lowest = np.minimum(codes & 15, codes >> 4).min(axis=1)
    assert (lowest > 0).mean() > 0.02
