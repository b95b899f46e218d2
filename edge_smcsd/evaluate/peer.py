"""llama.cpp's own server as a contender, under the same files, threads and sampler."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from ..api.loaded import Info
from ..errors import ModelError
from ..llama.gguf.header import ASSISTANT
from ..settings import Sampling, Settings, pick
from ..system.processes import kill_with_descendants
from .samples import Contender, Request, Sample, asking, rate

START_SECONDS = 600
# Draft length, least probability and sampling. Lengths 3 and 7 fill its four-row kernels.
DRAFT_SETTINGS = [
    ["--spec-draft-n-max", length, "--spec-draft-p-min", least, "--spec-draft-sampling", sampling]
    for length, least, sampling in (
        ("3", "0", "greedy"),
        ("3", "0", "probabilistic"),
        ("3", "0.5", "probabilistic"),
        ("5", "0", "probabilistic"),
        ("7", "0", "probabilistic"),
        ("7", "0.6", "greedy"),
    )
]


def _layers(info: Info) -> int:
    return 999 if info.gpu_layers < 0 else info.gpu_layers


def _draft_options(info: Info) -> dict[str, object]:
    kind = "mtp" if info.head == ASSISTANT else info.head
    options: dict[str, object] = {"--spec-type": f"draft-{kind or 'simple'}"}
    inside_the_target = info.head and info.draft == info.target
    if not inside_the_target:
        options |= {"-md": info.draft, "-ngld": _layers(info)}
    return options | {"-td": info.threads, "-tbd": info.threads}


def _arguments(info: Info, port: int, slots: int, drafting: Sequence[str], flash: bool) -> list[str]:
    options: dict[str, object] = {
        "-m": info.target,
        "--host": "127.0.0.1",
        "--port": port,
        "-c": info.ctx,
        "-np": slots,
        "-ngl": _layers(info),
        "-t": info.threads,
        "-tb": info.threads,
        "-ctk": info.kv_type,
        "-ctv": info.kv_type,
        "--cache-ram": 0,
        "-fa": "auto" if flash else "off",
    }
    if info.adapters:
        options["--lora-scaled"] = ",".join(f"{adapter.path}:{adapter.scale}" for adapter in info.adapters)
    if drafting:
        options |= _draft_options(info)
    return [*(str(word) for option in options.items() for word in option), *drafting]


def _ask(client: httpx.Client, request: dict[str, Any]) -> Sample:
    started = time.perf_counter()
    arrivals = []
    timings = None
    try:
        with client.stream("POST", "/v1/chat/completions", json=request) as response:
            for line in response.raise_for_status().iter_lines():
                event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
                timings = event.get("timings", timings)
                deltas = [choice["delta"] for choice in event.get("choices", ())]
                if any(delta.get("content") or delta.get("reasoning_content") for delta in deltas):
                    arrivals.append(time.perf_counter() - started)
    except httpx.HTTPError as error:
        raise ModelError(f"the peer failed: {str(error).splitlines()[0]}") from None
    if not timings:
        raise ModelError("the peer sent no timings; is it llama-server?")
    return Sample(
        tokens=timings["predicted_n"] - 1,  # its first comes with the prompt's batch, outside the time that it reports
        decode_seconds=timings["predicted_ms"] / 1e3,
        seconds=time.perf_counter() - started,
        arrivals=arrivals,
    )


@contextmanager
def peer(
    program: Path,
    info: Info,
    settings: Settings,
    *,
    slots: int = 1,
    drafting: Sequence[str] = (),
    flash: bool = True,
    more: Sequence[str] = (),
) -> Iterator[Contender]:
    """`more` holds further arguments, such as a fork's own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    sampler = pick(Sampling, settings) | {"max_tokens": settings["max_tokens"], "stream": True}

    def answer(request: Request) -> Sample:
        own = {"messages": request.messages, "seed": request.seed, "cache_prompt": request.cached}
        return _ask(client, sampler | own)

    with (
        tempfile.TemporaryFile() as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client,
    ):
        command = [str(program.absolute()), *_arguments(info, port, slots, drafting, flash), *more]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _healthy(client):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    lines = log.read().decode(errors="replace").strip().splitlines()
                    raise ModelError(f"{program} did not start: {lines[-1] if lines else 'it said nothing'}")
                time.sleep(0.2)
            yield answer
        finally:
            kill_with_descendants(server)
            server.wait()


def _healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health", timeout=2).is_success
    except httpx.HTTPError:
        return False


def best_drafting(program: Path, info: Info, settings: Settings, prompts: Sequence[str]) -> list[str]:
    """Its settings are fixed at start-up, so each try is a new server."""

    def speed(drafting: list[str]) -> float:
        with peer(program, info, settings, drafting=drafting) as answer:
            return rate([answer(Request(asking(text, info.system), seed)) for seed, text in enumerate(prompts)])

    return max(DRAFT_SETTINGS, key=speed)
