"""Reranking, with the real ms-marco-MiniLM and a random decoder that has a template."""

import json

import pytest
import tiny
from conftest import cli
from serving import serving

from edge_smcsd import ContextError, InputError
from edge_smcsd.text.ranking import Template

NAME = "ms-marco-minilm"
QUERY = "How many people live in Berlin?"
# With the scores on the model's page.
TEXTS = {
    "Berlin is well known for its museums.": -4.320078,
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.": 8.607138,
}


@pytest.fixture(scope="module", autouse=True)
def pulled(home):
    done = cli("pull", NAME)
    assert done.returncode == 0, done.stderr


def test_scores_are_the_published_ones_however_they_are_batched(load):
    llm = load(NAME)
    ranked = llm.rerank(QUERY, [*TEXTS] * 12)
    assert [one.index % 2 for one in ranked] == [1] * 12 + [0] * 12
    assert [one.score for one in ranked] == pytest.approx([TEXTS[one.text] for one in ranked], abs=0.05)
    assert llm.rerank(QUERY, []) == [] and llm.rerank("a", ["[SEP]"])[0].tokens > 5
    assert llm.rerank(QUERY, ["word " * 9999])[0].tokens == 512
    with pytest.raises(ContextError, match="text 1 has more"):
        llm.rerank(QUERY, ["a", "word " * 510], truncate=False)
    with pytest.raises(ContextError, match="query leaves no room"):
        llm.rerank("word " * 510, ["a"])
    for wrong in (lambda: llm.rerank(QUERY, "text"), lambda: llm.embed("a"), lambda: llm.chat("a")):
        with pytest.raises(InputError, match=r"list of strings|is a reranker"):
            wrong()


def test_a_template_is_filled_with_text_alone_and_cut_within(gguf, load):
    template = "<|im_start|>Q: {query} D: {document}<|im_end|>?"
    path = gguf(
        architecture="qwen3",
        keys={"pooling_type": 4},
        metadata={"tokenizer.chat_template.rerank": template},
        edit=lambda tensors: tensors | {"cls.output": tensors["output"][20:21]},
    )
    llm = load(path, ctx=64)
    framed = Template(template, llm.vocabulary)(llm.tokenize("{document}"), llm.tokenize("<|im_end|>")).tokens
    assert llm.detokenize(framed) == "<|im_start|>Q: {document} D: <|im_end|><|im_end|>?"
    assert framed.count(tiny.END_OF_TURN) == 1
    assert sorted(one.tokens for one in llm.rerank("q", ["a", "雪" * 99])) == [12, 62]


def test_the_command_and_the_routes_agree(tmp_path):
    worst, best = TEXTS
    rows = json.loads(cli("rerank", "--json", QUERY, stdin=f"{worst}\r\n\r\n{best}\r\n").stdout)
    assert [(row["index"], row["text"]) for row in rows] == [(2, best), (0, worst)]
    top = pytest.approx(TEXTS[best], abs=0.05)
    with serving(tmp_path, "-m", NAME) as server:
        for route in ("/v1/rerank", "/rerank", "/v1/reranking", "/reranking", "/v2/rerank"):
            body = {"query": QUERY, "documents": [worst, {"text": best}], "top_n": 1, "return_documents": True}
            results = server.http.post(route, json=body).json()["results"]
            assert results == [{"index": 1, "relevance_score": top, "document": {"text": best}}]
        assert server.http.post("/rerank", json={"query": QUERY, "texts": [best]}).json() == [
            {"index": 0, "score": top}
        ]
        for wrong in ({"query": None}, {"documents": None}, {"documents": [{}]}, {"rank_fields": ["a"]}):
            assert server.http.post("/rerank", json={"query": "a", "documents": ["b"], **wrong}).status_code == 400
        score, text = cli("rerank", "--server", server.url, "--top-n", 1, QUERY, *TEXTS).stdout.split("\t")
        assert (float(score), text) == (top, best + "\n")
