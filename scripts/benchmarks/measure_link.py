"""smc against plain with the target on two loopback RPC workers, behind proxies that delay each round trip."""

import contextlib
import queue
import socket
import subprocess
import threading
import time
from collections.abc import Callable

import click

from edge_smcsd import load
from edge_smcsd.evaluate.samples import Request, asking, ours, rate
from edge_smcsd.evaluate.speed import own_prompts, race


def in_background(task: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=task, args=arguments, daemon=True).start()


def relay(source: socket.socket, sink: socket.socket, delay: float) -> None:
    """Delays the bytes without holding up those behind them, as a long wire does."""
    wire: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            for due, data in iter(wire.get, None):
                time.sleep(max(0.0, due - time.perf_counter()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_background(deliver)
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            wire.put((time.perf_counter() + delay, data))
    wire.put(None)


def proxy(port: int, round_trip: float) -> str:
    listener = socket.create_server(("127.0.0.1", 0))

    def accept() -> None:
        while True:
            near, _ = listener.accept()
            far = socket.create_connection(("127.0.0.1", port))
            in_background(relay, near, far, round_trip / 2)
            in_background(relay, far, near, round_trip / 2)

    in_background(accept)
    return f"127.0.0.1:{listener.getsockname()[1]}"


def start_worker(program: str, threads: int, closing: contextlib.ExitStack) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--host", "127.0.0.1", "--port", str(port), "--threads", str(threads)]
    closing.callback(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).kill)
    return port


@click.command(help=__doc__)
@click.argument("worker", type=click.Path(exists=True, executable=True))
@click.option("-m", "--model", default="smollm2", show_default=True)
@click.option("--threads", default=1, show_default=True, help="For each worker, and for the draft.")
@click.option("--prompts", default=3, show_default=True)
@click.option("--max-tokens", default=64, show_default=True)
@click.option("--delays", default="0,2,10", show_default=True, help="Milliseconds a round trip.")
def main(worker: str, model: str, threads: int, prompts: int, max_tokens: int, delays: str) -> None:
    with contextlib.ExitStack() as closing:
        ports = [start_worker(worker, threads, closing) for _ in range(2)]
        time.sleep(1)
        for milliseconds in map(int, delays.split(",")):
            endpoints = [proxy(port, milliseconds / 1e3) for port in ports]
            with load(model, rpc=endpoints, threads=threads, ctx=1024, max_tokens=max_tokens) as llm:
                contenders = {mode: ours(llm, {"mode": mode}) for mode in ("plain", "smc")}
                requests = [Request(asking(text), seed) for seed, text in enumerate(own_prompts()[:prompts])]
                plain, smc = map(rate, race(contenders, requests, lambda *_: None).values())
            print(f"{milliseconds:2} ms: plain {plain:.1f}, smc {smc:.1f} tokens/s, {smc / plain:.2f}x", flush=True)


if __name__ == "__main__":
    main()
