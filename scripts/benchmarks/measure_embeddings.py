"""Embed the same sentences through our server and llama-server, in turns, and compare speed and vectors."""

import itertools
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pydoc_data.topics import topics
from typing import NamedTuple

import click
import httpx
import numpy as np

from edge_smcsd import machine
from edge_smcsd.models import resolve
from edge_smcsd.settings import EMBEDDING_MODEL

SENTENCES = 1000
AT_ONCE = 100
TURNS = 3


class Run(NamedTuple):
    vectors: np.ndarray
    seconds: float


@contextmanager
def serving(*command: object) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        subprocess.Popen([*map(str, command), "--port", str(port)], stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.HTTPError):
                    client.get("/health").raise_for_status()
                    break
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()


def embed(client: httpx.Client, texts: list[str]) -> Run:
    started = time.perf_counter()
    rows = []
    for start in range(0, len(texts), AT_ONCE):
        answer = client.post("/v1/embeddings", json={"input": texts[start : start + AT_ONCE]}).raise_for_status()
        rows += [row["embedding"] for row in answer.json()["data"]]
    return Run(np.array(rows), time.perf_counter() - started)


@click.command(help=__doc__)
@click.argument("peer", type=click.Path(exists=True))
@click.option("-m", "--model", default=EMBEDDING_MODEL)
def main(peer: str, model: str) -> None:
    path = resolve.pair(model, resolve.NO_DRAFT, download=True).target.path
    threads = machine.default_threads()
    found = re.findall(r"[A-Z][a-z][\w ,]{30,200}\.", " ".join(" ".join(topics.values()).split()))
    texts = list(itertools.islice(itertools.cycle(dict.fromkeys(found)), SENTENCES))
    with (
        serving(sys.executable, "-m", "edge_smcsd", "serve", "-m", path) as ours,
        serving(peer, "-m", path, "--embeddings", "-t", threads, "-np", 4, "-c", 2048) as few,
        serving(peer, "-m", path, "--embeddings", "-t", threads, "-np", 16, "-c", 8192) as many,
    ):
        clients = {"ours": ours, "llama-server, 4 slots": few, "llama-server, 16 slots": many}
        turns = [{name: embed(client, texts) for name, client in clients.items()} for _ in range(TURNS)]
    first = turns[0]
    for name in clients:
        seconds = statistics.median(turn[name].seconds for turn in turns)
        cosines = (first[name].vectors * first["ours"].vectors).sum(axis=1)
        print(f"{name}: {seconds:.2f} s; least cosine with ours {cosines.min():.5f}")


if __name__ == "__main__":
    main()
