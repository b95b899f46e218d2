"""Rank the same passages through our server and llama-server, in turns, and hold the scores against a BERT in NumPy."""

import json
import math
import re
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import click
import httpx
import numpy as np
from huggingface_hub import hf_hub_download
from measure_embeddings import serving

from edge_smcsd import machine
from edge_smcsd.models import resolve

REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES = 200
QUERIES = 20  # for the scores, each with the passages around the sentence that it comes from
TURNS = 3
LAYERS = 6
HEADS = 12
CLS = 101
SEP = 102


class Reference:
    """The checkpoint, in float32."""

    def __init__(self) -> None:
        data = Path(hf_hub_download(REPOSITORY, "model.safetensors")).read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        self._tensors = {}
        for name, entry in json.loads(data[8:start]).items():
            if entry.get("dtype") == "F32":
                values = np.frombuffer(data, np.float32, math.prod(entry["shape"]), start + entry["data_offsets"][0])
                self._tensors[name.removeprefix("bert.")] = values.reshape(entry["shape"])

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self._tensors[f"{name}.weight"].T + self._tensors[f"{name}.bias"]

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        normal = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return normal * self._tensors[f"{name}.LayerNorm.weight"] + self._tensors[f"{name}.LayerNorm.bias"]

    def _layer(self, x: np.ndarray, name: str) -> np.ndarray:
        queries, keys, values = (
            self._linear(x, f"{name}.attention.self.{part}").reshape(len(x), HEADS, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        logits = queries @ keys.swapaxes(1, 2) / math.sqrt(keys.shape[-1])
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        attended = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(x.shape)
        x = self._norm(x + self._linear(attended, f"{name}.attention.output.dense"), f"{name}.attention.output")
        hidden = self._linear(x, f"{name}.intermediate.dense")
        gelu = hidden * (1 + np.vectorize(math.erf, "f")(hidden / math.sqrt(2))) / 2
        return self._norm(x + self._linear(gelu, f"{name}.output.dense"), f"{name}.output")

    def score(self, query: list[int], text: list[int]) -> float:
        tokens = [CLS, *query, SEP, *text, SEP]
        types = [0] * (len(query) + 2) + [1] * (len(text) + 1)
        rows = {"word": tokens, "token_type": types, "position": range(len(tokens))}
        x = sum(self._tensors[f"embeddings.{kind}_embeddings.weight"][list(ids)] for kind, ids in rows.items())
        x = self._norm(x, "embeddings")
        for layer in range(LAYERS):
            x = self._layer(x, f"encoder.layer.{layer}")
        return float(self._linear(np.tanh(self._linear(x[0], "pooler.dense")), "classifier")[0])


def scores(client: httpx.Client, query: str, texts: list[str]) -> list[float]:
    results = client.post("/v1/rerank", json={"query": query, "documents": texts}).raise_for_status().json()["results"]
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def seconds(client: httpx.Client, query: str, texts: list[str]) -> float:
    started = time.perf_counter()
    scores(client, query, texts)
    return time.perf_counter() - started


@click.command(help=__doc__)
@click.argument("peer", type=click.Path(exists=True))
@click.option("--types", default="F16,Q8_0", help="Of the weights.")
def main(peer: str, types: str) -> None:
    found = re.findall(r"[A-Z][a-z][\w ,]{30,200}\.", " ".join(" ".join(topics.values()).split()))
    sentences = list(dict.fromkeys(found))
    passages = [" ".join(sentences[start : start + 3]) for start in range(PASSAGES)]
    # So that the scores span the whole range. Errors are largest in its middle.
    places = range(4, PASSAGES, PASSAGES // QUERIES)
    asked = {" ".join(sentences[place].split()[1:7]): passages[place - 4 : place + 1] for place in places}
    with ExitStack() as stack:
        clients = {}
        for kind in types.split(","):
            path = resolve.pair(f"{REPOSITORY}:{kind}", resolve.NO_DRAFT, download=True).target.path
            clients[f"ours, {kind}"] = stack.enter_context(
                serving(sys.executable, "-m", "edge_smcsd", "serve", "-m", path)
            )
            for slots in (4, 16):
                flags = ["--reranking", "-t", machine.default_threads(), "-np", slots, "-c", 512 * slots]
                clients[f"llama-server, {kind}, {slots} slots"] = stack.enter_context(serving(peer, "-m", path, *flags))
        ours = next(iter(clients.values()))

        def tokens(text: str) -> list[int]:
            return list(ours.post("/tokenize", json={"content": text}).json()["tokens"])

        reference = Reference()
        due = np.array([[reference.score(tokens(query), tokens(text)) for text in asked[query]] for query in asked])
        errors = {name: abs([scores(one, *pair) for pair in asked.items()] - due) for name, one in clients.items()}
        query = next(iter(asked))
        turns = [{name: seconds(client, query, passages) for name, client in clients.items()} for _ in range(TURNS)]
        print(f"{sum(len(tokens(text)) for text in passages) / PASSAGES:.0f} tokens a passage")
    for name, error in errors.items():
        median = statistics.median(turn[name] for turn in turns)
        print(f"{name}: {median:.2f} s; errors {error.mean():.3f} on average, {error.max():.3f} at most")


if __name__ == "__main__":
    main()
