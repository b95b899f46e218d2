"""Embeddings, with the real MiniLM and a random decoder that pools."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import systems
from conftest import cli, user
from serving import serving, until

from edge_smcsd import ContextError, InputError, ModelError

TEXTS = ["That is a happy person", "That is a very happy person", "Today is a sunny day", "Ünïcode, [SEP] and 雪", ""]


@pytest.fixture(scope="module")
def minilm(home):
    done = cli("pull", "all-minilm")
    assert done.returncode == 0, done.stderr
    return "all-minilm"


def test_vectors_have_the_published_similarities_however_they_are_batched(minilm, load):
    llm = load(minilm)
    vectors, tokens = llm.embed(TEXTS * 20)
    assert vectors.shape == (100, 384) and tokens == 20 * sum(llm.embed(text).tokens for text in TEXTS)
    assert vectors[1:3] @ vectors[0] == pytest.approx([0.943, 0.257], abs=0.01)  # the example on the model's page
    # On AMX a large batch rounds otherwise than one short text does.
    assert min(llm.embed(text).vectors[0] @ vectors[95 + i] for i, text in enumerate(TEXTS)) > 0.998
    assert llm.embed("[SEP]").tokens > 3
    hello, *as_tokens = llm.embed(["hello", [7592], [101, 7592, 102]]).vectors
    assert min(as_tokens @ hello) > 0.999
    short = llm.embed(TEXTS[0], dimensions=8).vectors[0]
    assert short == pytest.approx(vectors[0, :8] / np.linalg.norm(vectors[0, :8]), abs=0.03)
    assert llm.embed("word " * 9999).tokens == 512
    with pytest.raises(ContextError, match="512 tokens, and input 1"):
        llm.embed(["a", "word " * 511], truncate=False)
    with pytest.raises(InputError, match="embedding model"):
        llm.chat(user("x"))
    llm.close()
    with pytest.raises(ModelError, match="closed"):
        llm.embed("x")


def test_a_decoder_pools_as_its_file_says(gguf, load):
    first, last = (load(gguf(keys={"pooling_type": kind})).embed(["ab", "ac", "ab"]).vectors for kind in (2, 3))
    assert first[0] @ first[1] > 0.999 > last[0] @ last[1] and last[0] @ last[2] > 0.999


def test_embedding_stops_when_its_client_or_the_server_goes(minilm, tmp_path):
    body = {"input": ["word " * 500] * 2000}  # minutes of work
    with ThreadPoolExecutor() as clients, serving(tmp_path, "-m", minilm) as server:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/api/embed", json=body, timeout=httpx.Timeout(60, read=0.5))
        until(lambda: server.metric('refusals_total{status="499"}'))
        last = clients.submit(server.http.post, "/api/embed", json=body)
        until(lambda: server.metric("requests_in_flight"))
    if not systems.WINDOWS:  # where the test can only kill the server
        assert "shutting down" in last.result().json()["error"]
    assert [one["name"] for one in json.loads(cli("list", "--json").stdout) if "all-minilm" in one["name"].lower()] == [
        minilm
    ]


def test_the_command_and_the_routes_agree(minilm, gguf, tmp_path):
    expected = np.array([json.loads(line) for line in cli("embed", stdin="\r\n".join(TEXTS[:3])).stdout.splitlines()])
    with serving(tmp_path, "-m", chat := gguf(script=("Hi",))) as server:
        found = [
            [row.embedding for row in server.openai.embeddings.create(model=minilm, input=TEXTS[:3], **form).data]
            for form in ({}, {"encoding_format": "float"})
        ]
        assert np.allclose([*found, server.ollama.embed(minilm, TEXTS[:3]).embeddings], expected, atol=1e-5)
        raw = np.array(server.ollama.embeddings(minilm, TEXTS[0]).embedding)
        assert raw @ expected[0] > 0.999 * np.linalg.norm(raw) > 1.1
        assert server.ollama.generate(chat.stem, "x").response == "Hi" and len(server.ollama.ps().models) == 2
        assert server.ollama.show(minilm).capabilities == ["embedding"]
        assert server.ollama.embed(minilm, "word " * 999, dimensions=4).prompt_eval_count == 512
        wrong = [
            {"model": chat.stem},
            {"input": "word " * 999},
            {"input": [[1, 99999]]},
            {"input": ["a", None]},
            {"dimensions": 385},
            {"input": []},
        ]
        for given in wrong:
            with pytest.raises(openai.BadRequestError):
                server.openai.embeddings.create(**{"model": minilm, "input": "x", **given})
        with pytest.raises(openai.BadRequestError, match="embedding model"):
            server.openai.chat.completions.create(model=minilm, messages=user("x"))
